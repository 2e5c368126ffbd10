// The host side of find_prefixes, and of a call that shares runs of pages.
#pragma once

#include "core/shared_runs.h"
#include "cuda/families.h"
#include "cuda/kernels/prefixes/variant.h"

namespace foveal::cuda {

// The whole of such a call: the gather, attention to the runs, attention to each sequence's own keys, and the merge.
struct SharingStep final : Step {
  Plan shared, own;
  PrefixVariant gather{}, merge{};
  int part_tokens = 0;  // as in rules::RunWorkspace

  void run(Runtime& runtime) const override;
  std::string describe() const override;
  std::vector<KernelSource> kernels() const override;
};

// The call's two problems, as far as plans need them.
core::DividedCall divide_call(const rules::Problem& problem, const Target& target);

const char* sharing_unsupported(const rules::Problem& problem, const Target& target);
std::unique_ptr<SharingStep> plan_sharing(const rules::Problem& problem, const Target& target);

// What sharing adds to the workspace bound of the call with no `prefixes`.
std::size_t sharing_bound(const rules::Problem& largest, const Target& target);

constexpr PrefixVariant kPrefixSearch{PrefixPass::kSearch, rules::Element::kNone, false};
void run_prefix_search(const rules::PrefixProblem& problem, Gpu& gpu, void* stream);

}  // namespace foveal::cuda
