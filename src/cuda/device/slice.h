// How a row of q, k or v is cut among threads, for the host and the GPU.
#pragma once

#include "rules/basics.h"

namespace foveal::cuda {

enum Operand : int { kQ, kK, kV };

constexpr int kWidePairs = 4;  // the RoPE pairs in a thread's slice of an aligned row

// The adjacent lanes that add up the norm of a row of this many slices.
FOVEAL_INLINE constexpr int norm_lanes(int slices) {
  return slices > 16 ? 32 : slices > 8 ? 16 : slices > 4 ? 8 : slices > 2 ? 4 : slices;
}

}  // namespace foveal::cuda
