// A GPU, and which of its capabilities beyond sm_80 a call may use. Planners ask for a capability, never for a model.
#pragma once

#include "cuda/runtime/gpu.h"

namespace foveal::cuda {

struct Target {
  const GpuInfo& gpu;
  bool fp8 = false;         // E4M3 on tensor cores
  bool tma = false;         // the tensor memory accelerator
  bool wgmma = false;       // asynchronous warpgroup MMA
  bool pdl = false;         // programmatic dependent launch
  int largest_cluster = 1;  // of CTAs

  // The backend cuda-portable keeps FP8, since its results would change otherwise.
  static Target portable(const GpuInfo& gpu) { return {.gpu = gpu, .fp8 = gpu.arch >= 89}; }
  static Target of(const GpuInfo& gpu) {
    if (gpu.arch < 90) return portable(gpu);
    return {gpu, true, true, gpu.arch == 90, true, gpu.largest_cluster};
  }
};

}  // namespace foveal::cuda
