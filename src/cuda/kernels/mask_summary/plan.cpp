#include "cuda/kernels/mask_summary/plan.h"

#include "cuda/alignment.h"
#include "cuda/limits.h"

namespace foveal::cuda {

MaskSummaryPlan plan_mask_summary(const rules::Problem& problem, int tile_rows, int tile_keys) {
  const rules::Features& f = problem.features;
  const rules::View &mask = problem.mask, &bits = problem.pattern.bits;
  MaskSummaryPlan plan{.variant = {.mask = f.mask, .bits = f.bits}};
  plan.summary.aligned = has_aligned_rows(mask, 0, f.mask);
  if (!has_summary(f)) return plan;

  const bool fragments = f.bits == rules::BitLayout::kFragments;
  const bool by_sequence = mask.batch || bits.batch || fragments, by_head = mask.head || bits.head;
  const bool by_row = mask.token || bits.token || fragments;
  const int heads = by_head ? problem.heads : 1, rows = by_row ? problem.max_q_len : 1;
  const int q_tiles = ceil_div(rows, tile_rows), key_tiles = ceil_div(problem.max_kv_len, tile_keys);
  const i64 per_head = i64{q_tiles} * key_tiles;
  const i64 tiles = checked_count(double(per_head) * heads * (by_sequence ? problem.batch : 1), "tiles of its mask");
  plan.grid = {.rows = rows,
               .keys = problem.max_kv_len,
               .tile_rows = tile_rows,
               .tile_keys = tile_keys,
               .heads = heads,
               .q_tiles = q_tiles,
               .key_tiles = key_tiles,
               .tiles = tiles};
  plan.summary.sequence_stride = by_sequence ? per_head * heads : 0;
  plan.summary.head_stride = by_head ? per_head : 0;
  plan.summary.row_stride = by_row ? key_tiles : 0;
  plan.workspace_bytes = static_cast<std::size_t>(round_up<i64>(tiles, 16));
  return plan;
}

// A byte for each of the smallest tiles, of which a call that runs has fewer than 2^31. Tiles of one token are taken
// only where a group's heads fill more rows than the tokens.
std::size_t mask_summary_bound(const rules::Problem& p) {
  constexpr int kSmallestTile = 16, kLargeGroup = 32;
  const MaskSummaryGrid whole = plan_mask_summary(p, kMaxTokens, kMaxTokens).grid;
  const int packed = p.group <= kLargeGroup ? min(whole.rows, p.group) : whole.rows;
  const double q_tiles = max(ceil_div(whole.rows, kSmallestTile), packed);
  const double tiles = q_tiles * ceil_div(whole.keys, kSmallestTile) * static_cast<double>(whole.tiles);
  return round_up<std::size_t>(static_cast<std::size_t>(min(tiles, 0x1p31)), 16);
}

MaskSummary MaskSummaryPlan::run(const Runtime& runtime) const {
  if (grid.tiles == 0) return summary;
  MaskSummaryParams params{.problem = runtime.prepared, .grid = grid, .summary = summary};
  params.summary.coverages = reinterpret_cast<u8*>(runtime.workspace);
  const auto ctas = static_cast<u32>(ceil_div<i64>(grid.tiles, MaskSummaryVariant::kThreads / 32));
  runtime.launch(variant, {.grid = {ctas, 1, 1}, .threads = MaskSummaryVariant::kThreads}, &params);
  return params.summary;
}

std::vector<KernelSource> MaskSummaryPlan::kernels_before(const KernelSource& prefill) const {
  if (grid.tiles == 0) return {prefill};
  return {source_of(variant), prefill};
}

}  // namespace foveal::cuda
