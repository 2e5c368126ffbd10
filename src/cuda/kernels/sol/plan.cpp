#include "cuda/kernels/sol/plan.h"

#include "core/sol_workspace.h"
#include "cuda/alignment.h"
#include "cuda/limits.h"

namespace foveal::cuda {

SolStep plan_sol(const rules::Problem& p) {
  const rules::Element element = p.features.element;
  const bool aligned = has_aligned_rows(p.q, p.dim, element) && has_aligned_rows(p.k, p.dim, element) &&
                       has_aligned_rows(p.v, p.v_dim, element);
  const int run = aligned ? 4 : 1;
  const auto pass = [&](SolPass kind, int items, int heads) {
    using namespace rules;
    const Features& f = p.features;
    const auto features = Features::of<TypeFeatures, LengthFeatures, MaskFeatures>(f, f, f);
    const int warps = checked_count(double(max(items, 1)) * heads * p.batch, "blocks of tokens");
    return SolStep::Pass{
        {features, kind, p.dim, run}, max(items, 1), heads, int(ceil_div<i64>(warps, SolVariant::kWarps))};
  };
  SolStep step;
  step.passes = {pass(SolPass::kPool, p.list.width, p.kv_heads), pass(SolPass::kMoments, p.dim, p.kv_heads),
                 pass(SolPass::kRoute, ceil_div(rules::sol_blocks(p.max_q_len), SolVariant::kWarpBlocks), p.heads)};
  check_workspace(core::sol_workspace_bytes(p));
  step.workspace_bytes = static_cast<std::size_t>(core::sol_workspace_bytes(p));
  return step;
}

void SolStep::run(Runtime& runtime) const {
  core::place_sol_workspace(runtime.prepared, runtime.workspace);
  for (const auto& [variant, items, heads, ctas] : passes) {
    const SolParams params{.problem = runtime.prepared, .items = items, .heads = heads};
    runtime.launch(variant,
                   {.grid = {static_cast<u32>(ctas), 1, 1},
                    .threads = 32 * SolVariant::kWarps,
                    .shared_bytes = variant.shared_bytes()},
                   &params);
  }
}

std::string SolStep::describe() const { return "sol: pools blocks of 64 keys, and lists those that stay exact"; }

std::vector<KernelSource> SolStep::kernels() const {
  return {source_of(passes[0].variant), source_of(passes[1].variant), source_of(passes[2].variant)};
}

}  // namespace foveal::cuda
