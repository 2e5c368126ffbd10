#include "cuda/plan.h"

#include "core/errors.h"

namespace foveal::cuda {
namespace {

// The q_lens that go to decode. A cached batch of unequal lengths is shared, since a server mixes prompts with
// single tokens; any other is worth only one launch.
Range decode_share(const rules::Problem& problem, const Target& target) {
  const int tokens = decode_tokens(problem, target);
  if (problem.max_q_len <= tokens) return {0, problem.max_q_len + 1};
  const bool mixed = problem.cache_lengths && (problem.q_offsets || problem.q_lengths) && problem.batch > 1;
  return {0, mixed ? tokens + 1 : 0};
}

void plan_prefill(Plan& plan, rules::Problem problem, const Target& target, Range q_lens) {
  std::size_t bytes = 0;
  if (needs_prepare(problem)) {
    plan.prepare = plan_prepare(problem, target, q_lens);
    problem = prepared(*plan.prepare, problem, nullptr);
    bytes = round_up<std::size_t>(plan.prepare->workspace_bytes, 16);
  }
  plan.why_not_hopper = hopper_obstacle(problem, target);
  if (plan.why_not_hopper) {
    bytes += plan.portable.emplace(plan_portable(problem, target, q_lens)).workspace_bytes;
  } else {
    bytes += plan.hopper.emplace(plan_hopper(problem, target, q_lens)).workspace_bytes;
  }
  plan.workspace_bytes = max(plan.workspace_bytes, bytes);  // decode has finished with it by then
}

void run_prefill(const Plan& plan, const rules::Problem& problem, const Runtime& runtime) {
  if (plan.hopper) run(*plan.hopper, problem, runtime);
  if (plan.portable) run(*plan.portable, problem, runtime);
}

}  // namespace

Plan plan_call(const rules::Problem& problem, const Target& target) {
  Plan plan;
  plan.why_not_decode = decode_obstacle(problem, target);
  const Range decoded = plan.why_not_decode ? Range{0, 0} : decode_share(problem, target);
  if (!decoded.empty()) {
    plan.workspace_bytes = plan.decode.emplace(plan_decode(problem, target, decoded)).workspace_bytes;
  } else if (!plan.why_not_decode) {
    plan.why_not_decode = "the sequences have too many queries";
  }
  if (!decoded.contains(problem.max_q_len)) plan_prefill(plan, problem, target, {decoded.end, kEveryLength.end});
  return plan;
}

void run(const Plan& plan, const rules::Problem& problem, const Runtime& runtime) {
  if (plan.decode) run(*plan.decode, problem, runtime);
  if (!plan.prepare) return run_prefill(plan, problem, runtime);
  run(*plan.prepare, problem, runtime);
  run_prefill(plan, prepared(*plan.prepare, problem, runtime), runtime.after(plan.prepare->workspace_bytes));
}

std::string describe(const Plan& plan) {
  std::string text;
  if (plan.decode) text += describe(*plan.decode) + '\n';
  if (plan.prepare) text += describe(*plan.prepare) + '\n';
  if (plan.hopper) text += describe(*plan.hopper) + '\n';
  if (plan.portable) text += describe(*plan.portable) + '\n';

  if (plan.why_not_decode) text += core::join("not decode: ", plan.why_not_decode, '\n');
  if (plan.why_not_hopper) text += core::join("not hopper: ", plan.why_not_hopper, '\n');
  if (plan.hopper) text += "not portable: hopper is faster\n";
  if (!plan.hopper && !plan.portable) text += "not hopper or portable: every sequence has few queries\n";
  return text;
}

}  // namespace foveal::cuda
