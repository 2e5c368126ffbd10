#include "cuda/plan.h"

#include "core/errors.h"

namespace foveal::cuda {
namespace {

// The q_lens that go to decode. A cached batch of unequal lengths is shared, since a server mixes prompts with
// single tokens. Any other is worth only one launch, unless a sequence's family must follow from its own length.
Range decode_share(const rules::Problem& problem, const Target& target) {
  const int tokens = decode_tokens(problem, target);
  if (problem.max_q_len <= tokens) return {0, problem.max_q_len + 1};
  const bool unequal = problem.q_offsets || problem.q_lengths;
  const bool shared = unequal && (problem.features.invariant || (problem.cache_lengths && problem.batch > 1));
  return {0, shared ? tokens + 1 : 0};
}

// The two prefill kernels round differently. So in an invariant call, a layout of the keys that would keep Hopper's
// from running is staged away. So is an 8-bit cache, for Hopper's speed, unless loose bounds make the copy large; and
// since they do, an invariant call leaves it to the portable kernel.
bool should_stage(const rules::Problem& problem, const Target& target) {
  if (needs_staging(problem)) return true;
  const rules::Features& f = problem.features;
  const bool reads_codes = f.stored != rules::Element::kNone;
  if (reads_codes ? f.invariant || staged_cache_bytes(problem) > kMostDequantizedBytes : !f.invariant) return false;
  rules::Problem alone = problem;
  alone.batch = 1;
  const auto suits_hopper = [&](bool staging) {
    return !hopper_unsupported(prepared(plan_prepare(alone, target, kEveryLength, staging), alone, nullptr), target);
  };
  return !suits_hopper(false) && suits_hopper(true);
}

rules::Problem with_native_products(rules::Problem problem) {
  problem.features.products = rules::Element::kNone;
  return problem;
}

void plan_prefill(Plan& plan, const rules::Problem& given, const Target& target, Range q_lens) {
  const PreparePlan prepare = plan_prepare(given, target, q_lens, should_stage(given, target));
  if (!prepare.empty()) plan.prepare = prepare;
  const rules::Problem problem = plan.prepare ? prepared(prepare, given, nullptr) : given;
  std::size_t& bytes = plan.workspace_bytes;
  bytes += prepare.workspace_bytes;
  if (problem.features.products != rules::Element::kNone) {
    bytes += plan.quantize.emplace(plan_quantize(problem, target, q_lens)).workspace_bytes;
  }
  plan.why_not_hopper = hopper_unsupported(problem, target);
  if (plan.why_not_hopper) {
    bytes += plan.portable.emplace(plan_portable(problem, target, q_lens)).workspace_bytes;
  } else {
    bytes += plan.hopper.emplace(plan_hopper(problem, target, q_lens)).workspace_bytes;
  }
}

// Decode is bound by memory and prefill by the tensor cores, so they share the GPU well. Hopper's kernel then follows
// decode's launch at once, and its CTAs start wherever an SM is free.
bool can_run_side_by_side(const Plan& plan) {
  return plan.hopper && plan.hopper->variant.dynamic() && !plan.hopper->variant.masked() && !plan.quantize;
}

void run_prefill(const Plan& plan, const rules::Problem& problem, const Runtime& runtime) {
  const Quantized quantized = plan.quantize ? run(*plan.quantize, problem, runtime) : Quantized{};
  const Runtime rest = runtime.after(plan.quantize ? plan.quantize->workspace_bytes : 0);
  if (plan.hopper) run(*plan.hopper, problem, rest, quantized);
  if (plan.portable) run(*plan.portable, problem, rest, quantized);
}

}  // namespace

Plan plan_call(const rules::Problem& problem, const Target& target) {
  Plan plan;
  const rules::Problem native = with_native_products(problem);  // decode is bound by memory
  plan.why_not_decode =
      problem.features.input == rules::Element::kNone ? decode_unsupported(native, target) : "q, k and v are E4M3";
  const Range decoded = plan.why_not_decode ? Range{0, 0} : decode_share(native, target);
  if (decoded.empty() && !plan.why_not_decode) plan.why_not_decode = "the sequences have too many queries";
  const bool prefills = !decoded.contains(problem.max_q_len);
  if (problem.features.products != rules::Element::kNone) {
    plan.why_not_quantized = prefills ? quantize_unsupported(problem) : "with few queries 16-bit products are faster";
  }
  if (prefills) plan_prefill(plan, plan.why_not_quantized ? native : problem, target, {decoded.end, kEveryLength.end});
  if (!decoded.empty()) {
    const bool side_by_side = can_run_side_by_side(plan);
    if (side_by_side) plan.hopper->beside_decode = true;
    plan.workspace_bytes += plan.decode.emplace(plan_decode(native, target, decoded, side_by_side)).workspace_bytes;
  }
  return plan;
}

void run(const Plan& plan, const rules::Problem& given, const Runtime& runtime) {
  const rules::Problem native = with_native_products(given);
  const rules::Problem& problem = plan.quantize ? given : native;
  const Runtime rest = runtime.after(plan.decode ? plan.decode->workspace_bytes : 0);
  if (plan.prepare) run(*plan.prepare, problem, rest);
  if (plan.decode) run(*plan.decode, native, runtime);
  if (!plan.prepare) return run_prefill(plan, problem, rest);
  run_prefill(plan, prepared(*plan.prepare, problem, rest.workspace), rest.after(plan.prepare->workspace_bytes));
}

std::string describe(const Plan& plan) {
  std::string text;
  if (plan.prepare) text += describe(*plan.prepare) + '\n';
  if (plan.decode) text += describe(*plan.decode) + '\n';
  if (plan.quantize) text += describe(*plan.quantize) + '\n';
  if (plan.hopper) text += describe(*plan.hopper) + '\n';
  if (plan.portable) text += describe(*plan.portable) + '\n';

  if (plan.why_not_decode) text += core::join("not decode: ", plan.why_not_decode, '\n');
  if (plan.why_not_quantized) text += core::join("no 8-bit products: ", plan.why_not_quantized, '\n');
  if (plan.why_not_hopper) text += core::join("not hopper: ", plan.why_not_hopper, '\n');
  if (plan.hopper) text += "not portable: hopper is faster\n";
  if (!plan.hopper && !plan.portable) text += "not hopper or portable: every sequence has few queries\n";
  return text;
}

}  // namespace foveal::cuda
