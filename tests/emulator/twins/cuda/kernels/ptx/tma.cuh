// The host twin of src/cuda/kernels/ptx/tma.cuh.
#pragma once

#include "cuda/kernels/ptx/mbarrier.cuh"
#include "cuda/kernels/tensor_map.h"

namespace foveal::ptx {

void prefetch(const cuda::TensorMap& map);
void load_box(u32 to, const cuda::TensorMap& map, const int (&at)[4], Barrier& barrier);

}  // namespace foveal::ptx
