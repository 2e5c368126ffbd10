// Barriers in shared memory that count arrivals and bytes. Needs sm_90.
#pragma once

#include "cuda/device/ptx/thread.cuh"

namespace foveal::ptx {

using Mbarrier = u64;

inline void mbarrier_init(Mbarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}
// Shows new barriers to TMA and to the cluster. A CTA or cluster barrier must follow.
inline void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

inline void mbarrier_arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}
// All 32 lanes call it. Predicated: a divergent branch among wgmma's warps costs them all their uniform registers.
inline void mbarrier_arrive_elected(Mbarrier& barrier, bool wanted = true) {
  asm volatile(
      "{ .reg .pred p, q; setp.ne.u32 q, %1, 0; elect.sync _|p, ~0; and.pred p, p, q;"
      " @p mbarrier.arrive.shared.b64 _, [%0]; }"
      :
      : "r"(shared_address(&barrier)), "r"(u32(wanted))
      : "memory");
}
inline void mbarrier_arrive_expect_tx(Mbarrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// Waits until the phase of this parity is over. On a new barrier, parity 1 is.
inline void mbarrier_wait(Mbarrier& barrier, int parity) {
  for (u32 done = 0; !done;) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(&barrier)), "r"(parity)
                 : "memory");
  }
}

}  // namespace foveal::ptx
