#include "cuda/mask_summary.h"

namespace foveal::cuda {

MaskSummaryPlan plan_mask_summary(const rules::Problem& problem, int tile_rows, int tile_keys) {
  if (problem.features.mask == rules::Element::kNone) return {};
  const rules::View& mask = problem.mask;
  const int sequences = mask.batch ? problem.batch : 1, heads = mask.head ? problem.heads : 1;
  const int rows = mask.token ? problem.max_q_len : 1;
  const int q_tiles = ceil_div(rows, tile_rows), key_tiles = ceil_div(problem.max_kv_len, tile_keys);
  const i64 tiles = i64{sequences} * heads * q_tiles * key_tiles;
  return {.variant = {.mask = problem.features.mask},
          .params = {.mask = mask,
                     .covers = nullptr,
                     .aligned = has_aligned_rows(mask, 0, problem.features.mask),
                     .rows = rows,
                     .keys = problem.max_kv_len,
                     .tile_rows = tile_rows,
                     .tile_keys = tile_keys,
                     .heads = heads,
                     .q_tiles = q_tiles,
                     .key_tiles = key_tiles,
                     .tiles = tiles},
          .workspace_bytes = static_cast<std::size_t>(round_up<i64>(tiles, 16))};
}

MaskSummary run(const MaskSummaryPlan& plan, const rules::Problem& problem, const Runtime& runtime) {
  if (plan.params.tiles == 0) return {};
  MaskSummaryParams params = plan.params;
  params.covers = reinterpret_cast<u8*>(runtime.workspace);
  const auto ctas = static_cast<u32>(ceil_div<i64>(params.tiles, MaskSummaryVariant::kThreads / 32));
  runtime.gpu.launch(kernel_of(runtime.gpu, plan.variant),
                     {.grid = {ctas, 1, 1}, .threads = MaskSummaryVariant::kThreads}, &params, runtime.stream);

  const i64 per_head = i64{params.q_tiles} * params.key_tiles;
  return {.covers = params.covers,
          .sequence_stride = problem.mask.batch ? per_head * params.heads : 0,
          .head_stride = problem.mask.head ? per_head : 0,
          .row_stride = problem.mask.token ? params.key_tiles : 0,
          .aligned = params.aligned};
}

KernelSource source_of(const MaskSummaryVariant& variant) {
  return variant_source("mask_summary", "MaskSummaryVariant", {{"mask", variant.mask}});
}

}  // namespace foveal::cuda
