// CTAs that write each other's shared memory. Needs sm_90.
#pragma once

#include "cuda/device/ptx/mbarrier.cuh"

namespace foveal::ptx {

// Every thread of the cluster arrives once, and later waits. This orders no memory.
inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Starts a barrier whose first phase ends when `bytes` have been sent to it. Cheaper than the fenced
// mbarrier_arrive_expect_tx.
inline void mbarrier_init_expect_tx(Mbarrier& barrier, int bytes) {
  mbarrier_init(barrier, 1);
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 8
  mbarrier_arrive_expect_tx(barrier, bytes);  // these know no relaxed arrival
#else
  asm volatile("mbarrier.arrive.expect_tx.relaxed.cta.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(bytes)
               : "memory");
#endif
  fence_mbarrier_init();
}

// Stores 16 bytes in the CTA of that rank in the cluster, and counts them on its barrier. `to` and `barrier` are this
// CTA's own copies.
inline void st_async(int rank, uint4& to, Mbarrier& barrier, uint4 x) {
  asm volatile(
      "{ .reg .u32 to, bar; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 bar, %2, %0;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3,%4,%5,%6}, [bar]; }" ::"r"(rank),
      "r"(shared_address(&to)), "r"(shared_address(&barrier)), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
      : "memory");
}

inline void mbarrier_wait_cluster(Mbarrier& barrier) {
  for (u32 done = 0; !done;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(shared_address(&barrier))
        : "memory");
  }
}

}  // namespace foveal::ptx
