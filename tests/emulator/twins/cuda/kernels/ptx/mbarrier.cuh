// The host twin of src/cuda/kernels/ptx/mbarrier.cuh.
#pragma once

#include "cuda/kernels/ptx/thread.cuh"

namespace foveal::ptx {

using Barrier = u64;

void init_barrier(Barrier& barrier, int arrivals);
void publish_barriers();

void arrive_expecting(Barrier& barrier, int bytes);
inline void arrive(Barrier& barrier) { arrive_expecting(barrier, 0); }
void arrive_once_per_warp(Barrier& barrier, bool wanted = true);

void wait(Barrier& barrier, int parity);

}  // namespace foveal::ptx
