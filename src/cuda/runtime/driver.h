// The part of the CUDA driver that Foveal calls. It is opened on first use, so the library loads on any machine.
#pragma once

#include <cuda.h>

#include <optional>

#include "cuda/runtime/symbols.h"

// cuda.h 13 declares only a later version, which drivers before 12.3 lack.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t* id, CUgraph*,
                                              const CUgraphNode** dependencies, size_t* count);

namespace foveal::cuda {

struct Driver {
  Driver();

  // Throws std::runtime_error, which says that the driver could not do `what`.
  void check(CUresult status, const char* what) const;

  void* library;
  Version version;  // of CUDA. It is checked first, since an old driver lacks some of these functions.
  FOVEAL_IMPORT(init, cuInit);
  FOVEAL_IMPORT(error_name, cuGetErrorName);
  FOVEAL_IMPORT(error_string, cuGetErrorString);

  FOVEAL_IMPORT(device_count, cuDeviceGetCount);
  FOVEAL_IMPORT(get_device, cuDeviceGet);
  FOVEAL_IMPORT(device_name, cuDeviceGetName);
  FOVEAL_IMPORT(device_attribute, cuDeviceGetAttribute);
  FOVEAL_IMPORT(pointer_attributes, cuPointerGetAttributes);

  FOVEAL_IMPORT(retain_primary_context, cuDevicePrimaryCtxRetain);
  FOVEAL_IMPORT(context_id, cuCtxGetId);
  FOVEAL_IMPORT(context_device, cuCtxGetDevice);
  FOVEAL_IMPORT(current_context, cuCtxGetCurrent);
  FOVEAL_IMPORT(push_context, cuCtxPushCurrent);
  FOVEAL_IMPORT(pop_context, cuCtxPopCurrent);
  FOVEAL_IMPORT(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);

  FOVEAL_IMPORT(allocate, cuMemAlloc);
  FOVEAL_IMPORT(free, cuMemFree);
  FOVEAL_IMPORT(set_bytes, cuMemsetD8Async);
  FOVEAL_IMPORT(create_stream, cuStreamCreate);
  FOVEAL_IMPORT(wait_for_stream, cuStreamSynchronize);
  FOVEAL_IMPORT(destroy_stream, cuStreamDestroy);
  FOVEAL_IMPORT(stream_id, cuStreamGetId);

  FOVEAL_IMPORT(capture_info, cuStreamGetCaptureInfo_v2);
  FOVEAL_IMPORT(create_user_object, cuUserObjectCreate);
  FOVEAL_IMPORT(give_to_graph, cuGraphRetainUserObject);

  // Null before CUDA 12.4, which has no green contexts.
  FOVEAL_IMPORT_IF_PRESENT(green_context_of, cuStreamGetGreenCtx);
  FOVEAL_IMPORT_IF_PRESENT(from_green_context, cuCtxFromGreenCtx);
  FOVEAL_IMPORT_IF_PRESENT(context_resource, cuCtxGetDevResource);

  FOVEAL_IMPORT(active_clusters, cuOccupancyMaxActiveClusters);
  FOVEAL_IMPORT(load_module, cuModuleLoadData);
  FOVEAL_IMPORT(get_function, cuModuleGetFunction);
  FOVEAL_IMPORT(function_attribute, cuFuncGetAttribute);
  FOVEAL_IMPORT(set_function_attribute, cuFuncSetAttribute);
  FOVEAL_IMPORT(encode_tensor_map, cuTensorMapEncodeTiled);
  FOVEAL_IMPORT(launch, cuLaunchKernelEx);

  int devices = 0;
};

const Driver& driver();

// The driver's version of CUDA, if there is a driver. This does not start it, so the process may still fork.
std::optional<Version> installed_driver_version();

// Zeroed device memory in the current context. It is ready for every stream, and joins no capture.
void* allocate_zeros(std::size_t bytes);

struct Capture {
  cuuint64_t id;
  CUgraph graph;
};
std::optional<Capture> capture_of(CUstream stream);

// Makes a context current, and then restores the caller's.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_ = false;
};

// Lets this thread make calls that a graph capture, its own or another thread's, would otherwise forbid.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope();
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope();

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace foveal::cuda
