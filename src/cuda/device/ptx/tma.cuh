// The tensor memory accelerator (TMA).
#pragma once

#include "cuda/device/ptx/mbarrier.cuh"
#include "cuda/device/tensor_map.h"

namespace foveal::ptx {

inline void prefetch_tensormap(const cuda::TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box whose corner is `at`, and counts all its bytes on the barrier. Elements whose coordinates lie outside
// the map's sizes arrive as zeros. Addresses wrap around at 2^64. `to` is a multiple of 1024.
inline void tma_load(u32 to, const cuda::TensorMap& map, const int (&at)[4], Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(to), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(shared_address(&barrier))
      : "memory");
}

// Copies `bytes` as they lie, and counts them on the barrier. Both addresses and `bytes` are multiples of 16.
inline void cp_async_bulk(u32 to, const void* from, int bytes, Mbarrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// Shows this thread's stores to shared memory to TMA and to wgmma. A barrier must follow.
inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The reverse of tma_load: elements outside the map are dropped, and no coordinate is negative. All 32 lanes call it.
inline void tma_store_elected(bool wanted, const cuda::TensorMap& map, const int (&at)[4], u32 from) {
  asm volatile(
      "{ .reg .pred p, q; setp.ne.u32 q, %0, 0; elect.sync _|p, ~0; and.pred p, p, q;"
      " @p cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%6];"
      " cp.async.bulk.commit_group; }"
      :
      : "r"(u32(wanted)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(from)
      : "memory");
}

// Waits until the warp's stores have read their boxes, which must happen before the CTA ends. All 32 lanes call it.
inline void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  syncwarp();
}

}  // namespace foveal::ptx
