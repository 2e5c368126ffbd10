// Hopper's copy engine.
#pragma once

#include "cuda/kernels/ptx/mbarrier.cuh"
#include "cuda/kernels/tensor_map.h"

namespace foveal::ptx {

inline void prefetch(const cuda::TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Copies the box whose corner is `at`, and counts all its bytes on the barrier. Elements whose coordinates lie outside
// the map's sizes arrive as zeros. Addresses wrap around at 2^64. `to` is a multiple of 1024.
inline void load_box(u32 to, const cuda::TensorMap& map, const int (&at)[4], Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(to), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(shared_address(&barrier))
      : "memory");
}

}  // namespace foveal::ptx
