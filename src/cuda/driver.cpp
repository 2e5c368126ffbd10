#include "cuda/driver.h"

namespace foveal::cuda {
namespace {

constexpr const char* kAdvice = "To use a GPU, install NVIDIA's driver 525 or later, for CUDA 12 or 13.";

void* open_driver() {
  if (void* library = dlopen("libcuda.so.1", RTLD_LAZY)) return library;
  throw std::runtime_error(std::string("no NVIDIA driver was found (") + dlerror() + "). " + kAdvice);
}

Version version_of(void* library) {
  FOVEAL_IMPORT(get_version, cuDriverGetVersion);
  int number = 0;
  if (get_version(&number) != CUDA_SUCCESS) {
    throw std::runtime_error(path_of(get_version) + " is no working driver; it may be a toolkit's stub. " + kAdvice);
  }
  const Version version{number / 1000, number % 1000 / 10};
  if (version.major < 12) throw std::runtime_error("the NVIDIA driver is for CUDA " + version.text() + ". " + kAdvice);
  return version;
}

}  // namespace

Driver::Driver() : library(open_driver()), version(version_of(library)) {
  check(init(0), "start");
  check(device_count(&devices), "count the GPUs");
}

void Driver::check(CUresult status, const char* what) const {
  if (status == CUDA_SUCCESS) return;
  std::string message = std::string("the CUDA driver could not ") + what + ": ";
  const char *name = nullptr, *text = nullptr;
  if (error_name(status, &name) == CUDA_SUCCESS && error_string(status, &text) == CUDA_SUCCESS) {
    throw std::runtime_error(message + text + " (" + name + ")");
  }
  throw std::runtime_error(message + "error " + std::to_string(status));
}

const Driver& driver() {
  static const Driver api;
  return api;
}

ContextScope::ContextScope(CUcontext context) {
  CUcontext current = nullptr;
  driver().check(driver().current_context(&current), "tell the current context");
  if (current == context) return;
  driver().check(driver().push_context(context), "enter the tensors' context");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().pop_context(&popped);
}

RelaxedCaptureScope::RelaxedCaptureScope() {
  driver().check(driver().exchange_capture_mode(&mode_), "change the capture mode");
}

RelaxedCaptureScope::~RelaxedCaptureScope() { driver().exchange_capture_mode(&mode_); }

}  // namespace foveal::cuda
