// The host twin of src/cuda/device/ptx/mbarrier.cuh.
#pragma once

#include "cuda/device/ptx/thread.cuh"

namespace foveal::ptx {

using Mbarrier = u64;

void mbarrier_init(Mbarrier& barrier, int arrivals);
void fence_mbarrier_init();

void mbarrier_arrive_expect_tx(Mbarrier& barrier, int bytes);
inline void mbarrier_arrive(Mbarrier& barrier) { mbarrier_arrive_expect_tx(barrier, 0); }
void mbarrier_arrive_elected(Mbarrier& barrier, bool wanted = true);

void mbarrier_wait(Mbarrier& barrier, int parity);

}  // namespace foveal::ptx
