#include "plugin/memory.h"

#include "cuda/driver.h"
#include "foveal/foveal.h"

namespace foveal::trt {
namespace {

using cuda::driver;
using cuda::find_symbol;

struct MemoryDriver {
  void* library = driver().library;
  FOVEAL_IMPORT(context_device, cuCtxGetDevice);
  FOVEAL_IMPORT(allocate, cuMemAlloc);
  FOVEAL_IMPORT(free, cuMemFree);
  FOVEAL_IMPORT(set_bytes, cuMemsetD8Async);
  FOVEAL_IMPORT(copy, cuMemcpyDtoDAsync);
  FOVEAL_IMPORT(create_stream, cuStreamCreate);
  FOVEAL_IMPORT(wait_for_stream, cuStreamSynchronize);
  FOVEAL_IMPORT(destroy_stream, cuStreamDestroy);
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
  driver().check(memory().context_device(&device), "tell the current GPU");
  return Device::cuda(device);
}

}  // namespace

void copy_on_stream(void* to, const void* from, std::size_t bytes, void* stream) {
  const cuda::ContextScope context(context_in_use());
  driver().check(memory().copy(address_of(to), address_of(from), bytes, static_cast<CUstream>(stream)), "copy a cache");
}

// It is cleared on a stream of its own, which neither waits for others nor joins a capture.
StateBuffer::StateBuffer() : device_(current_gpu()) {
  const cuda::ContextScope context(context_in_use());
  const cuda::RelaxedCaptureScope capture;
  CUdeviceptr address = 0;
  driver().check(memory().allocate(&address, kStateBytes), "allocate a plugin's state");
  CUstream stream = nullptr;
  CUresult status = memory().create_stream(&stream, CU_STREAM_NON_BLOCKING);
  if (status == CUDA_SUCCESS) status = memory().set_bytes(address, 0, kStateBytes, stream);
  if (status == CUDA_SUCCESS) status = memory().wait_for_stream(stream);
  if (stream) memory().destroy_stream(stream);
  if (status != CUDA_SUCCESS) memory().free(address);
  driver().check(status, "clear a plugin's state");
  data_ = reinterpret_cast<void*>(address);
}

StateBuffer::~StateBuffer() { memory().free(address_of(data_)); }

}  // namespace foveal::trt
