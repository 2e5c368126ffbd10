// The host side of the kernel that applies RoPE and appends to the cache, before a prefill.
#pragma once

#include "cuda/family.h"
#include "cuda/kernels/prepare.h"

namespace foveal::cuda {

struct PreparePlan {
  PrepareVariant variant;
  Launch launch;
  Range q_lens;
  Range operands;
  std::size_t workspace_bytes;  // holds the rotated q until the prefill has run
};

bool needs_prepare(const rules::Problem& problem);

// Whether rows can be transformed in slices of kWidePairs pairs, as far as head sizes, tables and weights decide.
bool has_wide_slices(const rules::Problem& problem);

// It writes no output row, and leaves faulty sequences to the launch that takes them.
PreparePlan plan_prepare(const rules::Problem& problem, const Target& target, Range q_lens);
void run(const PreparePlan& plan, const rules::Problem& problem, const Runtime& runtime);

// What is left for the prefill: a rotated q lies at the start of the workspace, contiguous. The new tokens and the RoPE
// feature stay, since they decide which sequences have a fault. A null workspace serves for planning.
rules::Problem prepared(const PreparePlan& plan, const rules::Problem& problem, char* workspace);
inline rules::Problem prepared(const PreparePlan& plan, const rules::Problem& problem, const Runtime& runtime) {
  return prepared(plan, problem, runtime.workspace);
}

std::string describe(const PreparePlan& plan);
KernelSource source_of(const PrepareVariant& variant);

}  // namespace foveal::cuda
