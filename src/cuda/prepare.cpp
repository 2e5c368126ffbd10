#include "cuda/prepare.h"

#include <cstdint>

namespace foveal::cuda {
namespace {

bool rotates(const rules::Problem& p) { return p.features.rope != rules::RopeStyle::kNone; }

i64 token_rows(const rules::Problem& p) { return i64{p.q_rows} * (p.q_offsets ? 1 : p.batch); }

i64 token_bytes(const rules::Problem& p) { return i64{p.heads} * p.dim * rules::bytes_of(p.features.element); }

rules::View rotated_q(const rules::Problem& p, char* workspace) {
  const i64 bytes = rules::bytes_of(p.features.element);
  return {.data = workspace,
          .batch = p.q_offsets ? 0 : p.q_rows * token_bytes(p),
          .token = token_bytes(p),
          .head = p.dim * bytes,
          .channel = bytes};
}

bool has_aligned_operands(const rules::Problem& p) {
  const auto aligned = [&](const rules::View& view, int channels) {
    return has_aligned_rows(view, channels, p.features.element);
  };
  if (rotates(p) && !aligned(p.q, p.dim)) return false;
  return !p.new_k.data ||
         (aligned(p.new_k, p.dim) && aligned(p.k, p.dim) && aligned(p.new_v, p.v_dim) && aligned(p.v, p.v_dim));
}

}  // namespace

bool needs_prepare(const rules::Problem& problem) { return rotates(problem) || problem.new_k.data != nullptr; }

bool has_wide_slices(const rules::Problem& p) {
  constexpr int kChannels = 2 * kWidePairs;
  const rules::InputRules& inputs = p.inputs;
  const auto bias_fits = [&](const rules::View& bias) { return has_aligned_rows(bias, 0, p.features.element); };
  const auto norm_fits = [](const rules::View& norm) { return has_aligned_rows(norm, 0, rules::Element::kFloat32); };
  return (p.dim | p.v_dim | p.rope_dim | p.rope.first_channel) % kChannels == 0 &&
         (reinterpret_cast<std::uintptr_t>(p.rope_table) | p.rope.table_stride * sizeof(float)) % 16 == 0 &&
         bias_fits(inputs.q_bias) && bias_fits(inputs.k_bias) && bias_fits(inputs.v_bias) && norm_fits(inputs.q_norm) &&
         norm_fits(inputs.k_norm);
}

PreparePlan plan_prepare(const rules::Problem& p, const Target& /*target*/, Range q_lens) {
  const rules::Features& f = p.features;
  const Range operands{rotates(p) ? kQueries : kKeys, (p.new_k.data ? kValues : kQueries) + 1};
  const i64 ctas = ceil_div<i64>(token_rows(p), kPrepareWarps);
  return {
      .variant = {.features = {.element = f.element, .ragged = f.ragged, .paged = f.paged, .rope = f.rope},
                  .pairs = has_wide_slices(p) && has_aligned_operands(p) ? kWidePairs : 1},
      .launch = {.grid = {static_cast<u32>(ctas), static_cast<u32>(operands.size()), 1}, .threads = 32 * kPrepareWarps},
      .q_lens = q_lens,
      .operands = operands,
      .workspace_bytes = static_cast<std::size_t>(rotates(p) ? token_rows(p) * token_bytes(p) : 0)};
}

void run(const PreparePlan& plan, const rules::Problem& problem, const Runtime& runtime) {
  const PrepareParams params{.problem = problem,
                             .q_lens = plan.q_lens,
                             .rotated_q = rotated_q(problem, runtime.workspace),
                             .state = runtime.state,
                             .first_operand = plan.operands.begin};
  runtime.gpu.launch(kernel_of(runtime.gpu, plan.variant), plan.launch, &params, runtime.stream);
}

rules::Problem prepared(const PreparePlan& plan, const rules::Problem& problem, char* workspace) {
  rules::Problem rest = problem;
  if (plan.operands.contains(kQueries)) {
    rest.q = rotated_q(problem, workspace);
    rest.features.rope = rules::RopeStyle::kNeox;  // the style no longer matters, so both share one variant
  }
  return rest;
}

std::string describe(const PreparePlan& plan) {
  const bool rope = plan.operands.contains(kQueries), append = plan.operands.contains(kKeys);
  return std::string("prepare: ") + (rope ? "RoPE" : "") + (rope && append ? " and " : "") + (append ? "append" : "") +
         (plan.variant.pairs > 1 ? ", with vector accesses" : ", an element at a time");
}

KernelSource source_of(const PrepareVariant& variant) {
  return variant_source("prepare", "PrepareVariant", {{"features", variant.features}, {"pairs", variant.pairs}});
}

}  // namespace foveal::cuda
