// A driver with one GPU, which runs nothing. Like the real one, it loads and launches only in a context.
#include <cuda.h>

#include <cstring>
#include <mutex>
#include <set>
#include <span>
#include <string>

#include "stubs.h"

namespace {

char primary_context, green_context;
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
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return give(id, reinterpret_cast<unsigned long long>(context));
}
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, 0); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current); }
CUresult cuCtxPushCurrent(CUcontext context) { return give(&current, context); }
CUresult cuCtxPopCurrent(CUcontext*) { return give(&current, CUcontext{}); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }

CUresult cuStreamGetGreenCtx(CUstream, CUgreenCtx* green) {
  return give(green, reinterpret_cast<CUgreenCtx>(stub.green_sms ? &green_context : nullptr));
}
CUresult cuCtxFromGreenCtx(CUcontext* context, CUgreenCtx green) {
  return give(context, reinterpret_cast<CUcontext>(green));
}
CUresult cuCtxGetDevResource(CUcontext, CUdevResource* share, CUdevResourceType) {
  return give(&share->sm.smCount, unsigned(stub.green_sms));
}
CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction, const CUlaunchConfig* config) {
  const auto size = int(config->attrs->value.clusterDim.x);
  return give(count, size <= stub.largest_cluster ? 128 / size : 0);
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t) {
  if (stub.allocate_status) return static_cast<CUresult>(stub.allocate_status);
  return give(address, StubDriver::kFirstAllocation + (CUdeviceptr(stub.allocations++) << 24));
}
CUresult cuMemFree(CUdeviceptr) { return CUDA_SUCCESS; }
CUresult cuMemsetD8Async(CUdeviceptr, unsigned char, size_t, CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream*, unsigned) { return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return give(id, reinterpret_cast<unsigned long long>(stream));
}
// NOLINTNEXTLINE(readability-identifier-naming)
CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph*,
                                   const CUgraphNode**, size_t*) {
  *id = stub.capture;
  return give(status, stub.capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuUserObjectCreate(CUuserObject*, void* argument, CUhostFn destroy, unsigned, unsigned) {
  stub.user_objects.emplace_back(destroy, argument);
  return CUDA_SUCCESS;
}
CUresult cuGraphRetainUserObject(CUgraph, CUuserObject, unsigned, unsigned) { return CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule*, const void* image) {
  static std::mutex mutex;
  static std::set<std::string> images;
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (stub.load_status) return static_cast<CUresult>(stub.load_status);
  if (std::string_view(static_cast<const char*>(image)).starts_with(".version"))
    return CUDA_SUCCESS;  // only asked about
  if (stub.records) stub.image = static_cast<const char*>(image);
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
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** arguments, void**) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (!kernel) return CUDA_ERROR_INVALID_HANDLE;
  if (stub.launch_status) return static_cast<CUresult>(stub.launch_status);
  bool pdl = false;
  int cluster = 1;
  for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    pdl |= attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      cluster = int(attribute.value.clusterDim.x * attribute.value.clusterDim.y);
  }
  if (cluster > stub.largest_cluster) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  if (pdl && stub.capture && stub.version < 12030) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (stub.records) {
    stub.pdl = pdl;
    stub.cluster = cluster;
    stub.ctas = int(config->gridDimX * config->gridDimY * config->gridDimZ);
    stub.params.assign(static_cast<const char*>(*arguments), 256);
  }
  stub.launches.fetch_add(1, std::memory_order_relaxed);  // any stronger order would hide races from the sanitizer
  return CUDA_SUCCESS;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
