// The host twin of src/cuda/device/ptx/cluster.cuh.
#pragma once

#include "cuda/device/ptx/mbarrier.cuh"

namespace foveal::ptx {

void cluster_arrive();
void cluster_wait();

inline void mbarrier_init_expect_tx(Mbarrier& barrier, int bytes) {
  mbarrier_init(barrier, 1);
  mbarrier_arrive_expect_tx(barrier, bytes);
}
void st_async(int rank, uint4& to, Mbarrier& barrier, uint4 x);
inline void mbarrier_wait_cluster(Mbarrier& barrier) { mbarrier_wait(barrier, 0); }

}  // namespace foveal::ptx
