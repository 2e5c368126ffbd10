#include "plugin/memory.h"

#include "cuda/driver.h"
#include "foveal/foveal.h"

namespace foveal::trt {
namespace {

using cuda::driver;
using cuda::find_symbol;

struct MemoryDriver {
  void* library = driver().library;
  FOVEAL_IMPORT(copy, cuMemcpyDtoDAsync);
};

const MemoryDriver& memory() {
  static const MemoryDriver api;
  return api;
}

CUdeviceptr address_of(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

// A thread that has not called CUDA's runtime has none, and would get the first GPU's.
CUcontext context_in_use() {
  CUcontext context = nullptr;
  driver().check(driver().current_context(&context), "tell the current context");
  if (!context) driver().check(driver().retain_primary_context(&context, 0), "open the GPU");
  return context;
}

Device current_gpu() {
  const cuda::ContextScope context(context_in_use());
  CUdevice device = 0;
  driver().check(driver().context_device(&device), "tell the current GPU");
  return Device::cuda(device);
}

}  // namespace

void copy_on_stream(void* to, const void* from, std::size_t bytes, void* stream) {
  const cuda::ContextScope context(context_in_use());
  driver().check(memory().copy(address_of(to), address_of(from), bytes, static_cast<CUstream>(stream)), "copy a cache");
}

StateBuffer::StateBuffer() : device_(current_gpu()) {
  const cuda::ContextScope context(context_in_use());
  data_ = cuda::allocate_zeros(kStateBytes);
}

StateBuffer::~StateBuffer() { driver().free(address_of(data_)); }

}  // namespace foveal::trt
