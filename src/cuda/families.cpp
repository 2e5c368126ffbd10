#include "cuda/families.h"

#include <algorithm>
#include <array>

#include "cuda/kernels/decode/plan.h"
#include "cuda/kernels/hopper/plan.h"
#include "cuda/kernels/portable/plan.h"
#include "cuda/kernels/prefixes/plan.h"

namespace foveal::cuda {
namespace {

// Each family takes what it claims of the sequences that those before it leave. The last one takes any.
constexpr std::array kFamilies{&kDecodeFamily, &kHopperFamily, &kPortableFamily};

using Shares = std::array<Range, kFamilies.size()>;

Shares divide(const rules::Problem& problem, const Target& target, std::vector<Plan::Omission>& omissions) {
  Shares shares{};
  omissions.reserve(kFamilies.size() + 1);
  const auto whole = std::ranges::find_if(kFamilies, [&](const Family* family) {
    return family->takes_whole_call && family->takes_whole_call(problem, target);
  });
  const auto passed_over = whole == kFamilies.end() ? 0 : whole - kFamilies.begin();
  for (int i = 0, first = 0; i < std::ssize(kFamilies); ++i) {
    const Claim claim = first > problem.max_q_len || i < passed_over
                            ? Claim::none("a faster kernel takes every sequence")
                            : kFamilies[i]->claim(problem, target);
    if (claim.refusal) omissions.push_back({kFamilies[i]->name, claim.refusal});
    shares[i] = {first, claim.q_len_end};
    first = max(first, claim.q_len_end);
  }
  return shares;
}

}  // namespace

Plan plan_call(const rules::Problem& problem, const Target& target) {
  Plan plan;
  if (problem.prefixes.data) {
    const char* why = sharing_unsupported(problem, target);
    why ? plan.omissions.push_back({"prefixes", why}) : plan.steps.push_back(plan_sharing(problem, target));
    if (!why) return plan;
  }
  const Shares shares = divide(problem, target, plan.omissions);
  for (int i = kFamilies.size() - 1; i >= 0; --i) {
    if (!shares[i].empty()) kFamilies[i]->add_steps(plan, problem, target, shares[i]);
  }
  return plan;
}

std::vector<KernelSource> kernels_of(const rules::Problem& problem, const Target& target) {
  Plan plan = plan_call(problem, target);
  std::vector<KernelSource> kernels = plan.kernels();
  const auto add_candidates = [&](const Family& family, const rules::Problem& part) {
    if (!family.candidates) return;
    for (KernelSource& source : family.candidates(part, target)) kernels.push_back(std::move(source));
  };
  rules::Problem own = problem;
  if (problem.prefixes.data) {
    kernels.push_back(source_of(kPrefixSearch));  // which no plan launches
    if (!sharing_unsupported(problem, target)) {
      const core::DividedCall call = divide_call(problem, target);
      if (!call.shared.features.borrows_pages) add_candidates(kHopperFamily, call.shared);
      own = call.own;
    }
  }
  const Shares shares = divide(own, target, plan.omissions);
  for (std::size_t i = 0; i < kFamilies.size(); ++i) {
    if (!shares[i].empty()) add_candidates(*kFamilies[i], own);
  }
  return kernels;
}

std::size_t workspace_bound(const rules::Problem& largest, const Target& target) {
  std::size_t together = 0, alternatives = 0;
  for (const Family* family : kFamilies) {
    const std::size_t bytes = family->workspace_bound(largest, target);
    family->takes_all_or_none ? alternatives = max(alternatives, bytes) : together += bytes;
  }
  return together + alternatives + sharing_bound(largest, target);
}

}  // namespace foveal::cuda
