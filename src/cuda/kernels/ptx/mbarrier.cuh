// Barriers in shared memory that count arrivals and bytes. Needs sm_90.
#pragma once

#include "cuda/kernels/ptx/thread.cuh"

namespace foveal::ptx {

using Barrier = u64;

inline void init_barrier(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}
// Shows new barriers to the copy engine and to the cluster. A CTA or cluster barrier must follow.
inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

inline void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}
// All 32 lanes call it. Predicated: a divergent branch among wgmma's warps costs them all their uniform registers.
inline void arrive_once_per_warp(Barrier& barrier, bool wanted = true) {
  asm volatile(
      "{ .reg .pred p, q; setp.ne.u32 q, %1, 0; elect.sync _|p, ~0; and.pred p, p, q;"
      " @p mbarrier.arrive.shared.b64 _, [%0]; }"
      :
      : "r"(shared_address(&barrier)), "r"(u32(wanted))
      : "memory");
}
inline void arrive_expecting(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// Waits until the phase of this parity is over. On a new barrier, parity 1 is.
inline void wait(Barrier& barrier, int parity) {
  for (u32 done = 0; !done;) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(&barrier)), "r"(parity)
                 : "memory");
  }
}

}  // namespace foveal::ptx
