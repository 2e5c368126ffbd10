// The host twin of src/cuda/device/ptx/tma.cuh.
#pragma once

#include "cuda/device/ptx/mbarrier.cuh"
#include "cuda/device/tensor_map.h"

namespace foveal::ptx {

void prefetch_tensormap(const cuda::TensorMap& map);
void tma_load(u32 to, const cuda::TensorMap& map, const int (&at)[4], Mbarrier& barrier);
void cp_async_bulk(u32 to, const void* from, int bytes, Mbarrier& barrier);

void fence_proxy_async();
void tma_store_elected(bool wanted, const cuda::TensorMap& map, const int (&at)[4], u32 from);
void tma_store_wait_read();

}  // namespace foveal::ptx
