// A driver with one GPU, which runs nothing. Like the real one, it loads and launches only in a context.
#include <cuda.h>

#include <cstring>
#include <mutex>
#include <set>
#include <string>

#include "stubs.h"

namespace {

char primary_context;
thread_local CUcontext current = nullptr;

template <class T>
CUresult give(T* place, T value) {
  *place = value;
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

StubDriver stub;

CUresult cuDriverGetVersion(int* version) {
  return stub.version ? give(version, stub.version) : CUDA_ERROR_STUB_LIBRARY;
}
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** name) { return give(name, "CUDA_ERROR"); }
CUresult cuGetErrorString(CUresult status, const char** text) {
  return give(text, status == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "some error");
}

CUresult cuDeviceGetCount(int* count) { return give(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::strncpy(name, "Stub", size);
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, stub.arch / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return give(value, stub.arch % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, 132);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return give(value, 227 << 10);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return give(value, 50 << 20);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}
CUresult cuPointerGetAttributes(unsigned, CUpointer_attribute*, void**, CUdeviceptr) {
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return give(context, reinterpret_cast<CUcontext>(&primary_context));
}
CUresult cuCtxGetId(CUcontext, unsigned long long* id) { return give(id, 1ULL); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current); }
CUresult cuCtxPushCurrent(CUcontext context) { return give(&current, context); }
CUresult cuCtxPopCurrent(CUcontext*) { return give(&current, CUcontext{}); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule*, const void* image) {
  static std::mutex mutex;
  static std::set<std::string> images;
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (stub.load_status) return static_cast<CUresult>(stub.load_status);
  const std::lock_guard lock(mutex);
  ++(images.emplace(static_cast<const char*>(image)).second ? stub.modules : stub.repeated_modules);
  return CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char*) {
  return give(kernel, reinterpret_cast<CUfunction>(&stub));
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) { return give(value, 0); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
                                const cuuint64_t*, const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig*, CUfunction kernel, void**, void**) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (!kernel) return CUDA_ERROR_INVALID_HANDLE;
  if (stub.launch_status) return static_cast<CUresult>(stub.launch_status);
  stub.launches.fetch_add(1, std::memory_order_relaxed);  // any stronger order would hide races from the sanitizer
  return CUDA_SUCCESS;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
