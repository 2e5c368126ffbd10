// The host side of the kernel that transforms, appends and stages tokens before a prefill.
#pragma once

#include <optional>

#include "cuda/kernels/prepare/variant.h"
#include "cuda/plan.h"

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

struct PrepareStep final : Step {
  std::optional<PrepareLaunch> stored{}, given{};  // for the tokens of the cache, and then for those of the call
  Range q_lens{};
  bool appends = false, staging = false;
  int staged_history = 0;  // as in rules::CacheRules
  std::optional<CopyLayout> q{}, k{}, v{};

  bool empty() const { return !stored && !given; }

  // The problem that is left for the prefill. A null workspace serves for planning.
  rules::Problem result(const rules::Problem& problem, char* workspace) const;

  void run(Runtime& runtime) const override;
  std::string describe() const override;
  std::vector<KernelSource> kernels() const override;
};

// Whether the prefill kernels are unable to read the keys where they lie.
bool needs_staging(const rules::Problem& problem);

// The size of a cache's staged copy, short of the padding of its rows. It may be too large for an integer.
double staged_cache_bytes(const rules::Problem& problem);

// Whether decode can transform rows in slices of kWidePairs pairs, as far as head sizes, tables and weights decide.
bool has_wide_slices(const rules::Problem& problem);

// The step writes no output row, and leaves faulty sequences to the attention kernel. Any problem may be staged.
PrepareStep plan_prepare(const rules::Problem& problem, const Target& target, Range q_lens, bool staging);

// The new keys and values alone, which is the whole of write_cache.
PrepareStep plan_append(const rules::Problem& problem, Range q_lens);

}  // namespace foveal::cuda
