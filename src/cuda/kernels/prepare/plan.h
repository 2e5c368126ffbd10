// The host side of the kernel that transforms, appends and stages tokens before a prefill.
#pragma once

#include <optional>

#include "cuda/family.h"
#include "cuda/kernels/prepare/variant.h"

namespace foveal::cuda {

struct PrepareLaunch {
  PrepareVariant variant;
  Launch launch;
  Range operands;
};

// Where a copy lies in the workspace.
struct CopyLayout {
  std::size_t offset;
  rules::View strides;
};

struct PreparePlan {
  std::optional<PrepareLaunch> stored{}, given{};  // for the tokens of the cache, and then for those of the call
  Range q_lens{};
  bool appends = false, staging = false;
  int staged_history = 0;  // as in rules::CacheRules
  std::optional<CopyLayout> q{}, k{}, v{};
  std::size_t workspace_bytes = 0;  // a multiple of 16, which holds the copies until the prefill has run

  bool empty() const { return !stored && !given; }
};

// Whether the prefill kernels are unable to read the keys where they lie.
bool needs_staging(const rules::Problem& problem);

// The size of a cache's staged copy, short of the padding of its rows. It may be too large for an integer.
double staged_cache_bytes(const rules::Problem& problem);

// Whether rows can be transformed in slices of kWidePairs pairs, as far as head sizes, tables and weights decide.
bool has_wide_slices(const rules::Problem& problem);

// It writes no output row, and leaves faulty sequences to the launch that takes them. Any problem may be staged.
PreparePlan plan_prepare(const rules::Problem& problem, const Target& target, Range q_lens, bool staging);
void run(const PreparePlan& plan, const rules::Problem& problem, const Runtime& runtime);

// What is left for the prefill. The new tokens and some features stay, since they decide which sequences have a fault.
// A null workspace serves for planning.
rules::Problem prepared(const PreparePlan& plan, const rules::Problem& problem, char* workspace);

std::string describe(const PreparePlan& plan);
KernelSource source_of(const PrepareVariant& variant);

}  // namespace foveal::cuda
