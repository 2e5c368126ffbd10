#include "cuda/runtime/driver.h"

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

std::optional<Version> installed_driver_version() try {
  return version_of(open_driver());
} catch (const std::runtime_error&) {
  return std::nullopt;  // kernels can still be compiled ahead, and a call says what is wrong
}

void* allocate_zeros(std::size_t bytes) {
  const Driver& api = driver();
  const RelaxedCaptureScope capture;
  CUdeviceptr address = 0;
  api.check(api.allocate(&address, bytes), "allocate counters");
  CUstream stream = nullptr;
  CUresult status = api.create_stream(&stream, CU_STREAM_NON_BLOCKING);
  if (status == CUDA_SUCCESS) status = api.set_bytes(address, 0, bytes, stream);
  if (status == CUDA_SUCCESS) status = api.wait_for_stream(stream);
  if (stream) api.destroy_stream(stream);
  if (status != CUDA_SUCCESS) api.free(address);
  api.check(status, "clear counters");
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

std::optional<Capture> capture_of(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  Capture capture{};
  driver().check(driver().capture_info(stream, &status, &capture.id, &capture.graph, nullptr, nullptr),
                 "tell whether the stream is being captured");
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? std::optional(capture) : std::nullopt;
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
