// The host twin of src/cuda/kernels/ptx/tma.cuh.
#pragma once

#include "cuda/kernels/ptx/mbarrier.cuh"
#include "cuda/kernels/tensor_map.h"

namespace foveal::ptx {

void prefetch(const cuda::TensorMap& map);
void load_box(u32 to, const cuda::TensorMap& map, const int (&at)[4], Barrier& barrier);
void load_bytes(u32 to, const void* from, int bytes, Barrier& barrier);

void publish_shared();
void store_box_once_per_warp(bool wanted, const cuda::TensorMap& map, const int (&at)[4], u32 from);
void wait_until_boxes_are_read();

}  // namespace foveal::ptx
