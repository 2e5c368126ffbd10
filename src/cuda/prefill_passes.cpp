#include "cuda/prefill_passes.h"

#include "cuda/kernels/mask_summary/plan.h"
#include "cuda/kernels/prepare/plan.h"
#include "cuda/kernels/quantize/plan.h"
#include "cuda/kernels/sol/plan.h"

namespace foveal::cuda {
namespace {

using rules::Element;
using rules::Problem;

// `plan` may be null.
Problem plan_passes(Plan* plan, const Problem& given, const Target& target, Range q_lens, bool staging) {
  const PrepareStep prepare = plan_prepare(given, target, q_lens, staging || needs_staging(given));
  Problem problem = prepare.empty() ? given : prepare.result(given, nullptr);
  if (plan && !prepare.empty()) plan->add(prepare);
  if (plan && problem.features.list == rules::ListOf::kSol) plan->add(plan_sol(problem));
  if (problem.features.products == Element::kNone) {
    if (plan && problem.list_products != Element::kNone)
      plan->omissions.push_back(
          {"8-bit products",
           "with a key list they need sm_90, blocks of 64, values of up to 128 channels, and no cache"});
    return problem;
  }

  if (const char* why = quantize_unsupported(given, target)) {
    problem.features.products = Element::kNone;
    if (plan) plan->omissions.push_back({"8-bit products", why});
  } else if (plan) {
    plan->add(plan_quantize(problem, target, q_lens));
  }
  return problem;
}

}  // namespace

Problem after_passes(const Problem& problem, const Target& target, bool staging) {
  return plan_passes(nullptr, problem, target, kEveryLength, staging);
}

Problem add_passes(Plan& plan, const Problem& problem, const Target& target, Range q_lens, bool staging) {
  return plan_passes(&plan, problem, target, q_lens, staging);
}

std::size_t passes_bound(const Problem& largest, const Target& target, bool may_stage) {
  const auto bound = [&](bool staging) {
    const PrepareStep prepare = plan_prepare(largest, target, kEveryLength, staging);
    Problem rest = prepare.result(largest, nullptr);
    if (target.wgmma && !rest.cache_lengths && rest.list_products != Element::kNone)
      rest.features.products = rest.list_products;
    const std::size_t sol = rest.features.list == rules::ListOf::kSol ? plan_sol(rest).workspace_bytes : 0;
    return prepare.workspace_bytes + sol + quantize_bound(rest, target) + mask_summary_bound(rest);
  };
  // With sink tokens, the sizes decide whether a call needs_staging.
  return max(bound(false), may_stage || needs_staging(largest) || largest.features.sink_tokens ? bound(true) : 0);
}

}  // namespace foveal::cuda
