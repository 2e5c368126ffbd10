// What the host and the prepare kernel agree on.
#pragma once

#include "cuda/kernels/slice.h"
#include "cuda/kernels/state.h"
#include "rules/problem.h"

namespace foveal::cuda {

constexpr int kPrepareWarps = 4;

struct PrepareVariant {
  rules::Features features;  // only those that lengths, addresses and RoPE depend on
  int pairs;                 // in a thread's slice of a row: kWidePairs, or 1 for any layout

  bool operator==(const PrepareVariant&) const = default;
};

// The grid is (token rows of q over kPrepareWarps, operands).
struct PrepareParams {
  rules::Problem problem;
  Range q_lens;
  rules::View rotated_q;
  State* state;
  int first_operand;
};

}  // namespace foveal::cuda
