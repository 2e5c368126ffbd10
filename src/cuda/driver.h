// The part of the CUDA driver that Foveal calls. It is opened on first use, so the library loads on any machine.
#pragma once

#include <cuda.h>

#include "cuda/symbols.h"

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
  FOVEAL_IMPORT(current_context, cuCtxGetCurrent);
  FOVEAL_IMPORT(push_context, cuCtxPushCurrent);
  FOVEAL_IMPORT(pop_context, cuCtxPopCurrent);
  FOVEAL_IMPORT(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);

  FOVEAL_IMPORT(load_module, cuModuleLoadData);
  FOVEAL_IMPORT(get_function, cuModuleGetFunction);
  FOVEAL_IMPORT(function_attribute, cuFuncGetAttribute);
  FOVEAL_IMPORT(set_function_attribute, cuFuncSetAttribute);
  FOVEAL_IMPORT(encode_tensor_map, cuTensorMapEncodeTiled);
  FOVEAL_IMPORT(launch, cuLaunchKernelEx);

  int devices = 0;
};

const Driver& driver();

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
