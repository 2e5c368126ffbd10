// The host twin of src/cuda/kernels/ptx/cluster.cuh.
#pragma once

#include "cuda/kernels/ptx/mbarrier.cuh"

namespace foveal::ptx {

void cluster_arrive();
void cluster_wait();

inline void open_inbox(Barrier& barrier, int bytes) {
  init_barrier(barrier, 1);
  arrive_expecting(barrier, bytes);
}
void send(int rank, uint4& to, Barrier& barrier, uint4 x);
inline void wait_for_inbox(Barrier& barrier) { wait(barrier, 0); }

}  // namespace foveal::ptx
