#include "cuda/kernels/portable/plan.h"

#include <climits>
#include <cmath>

#include "core/errors.h"
#include "cuda/alignment.h"
#include "cuda/kernels/quantize/plan.h"
#include "cuda/prefill_passes.h"
#include "rules/key_list.h"

namespace foveal::cuda {
namespace {

constexpr int kWarpsPerSm = 8;  // with 255 registers a thread

// In order of preference. The first two read each fragment of K and V once for 32 rows; the last few are for heads so
// wide that little else fits.
constexpr PortableTiling kTilings[] = {
    {.warps = 4, .blocks = 2, .keys = 64, .stages = 2}, {.warps = 4, .blocks = 2, .keys = 32, .stages = 2},
    {.warps = 8, .blocks = 1, .keys = 64, .stages = 2}, {.warps = 4, .blocks = 1, .keys = 64, .stages = 2},
    {.warps = 8, .blocks = 1, .keys = 32, .stages = 2}, {.warps = 4, .blocks = 1, .keys = 32, .stages = 2},
    {.warps = 4, .blocks = 1, .keys = 16, .stages = 2}, {.warps = 2, .blocks = 1, .keys = 16, .stages = 2},
    {.warps = 1, .blocks = 1, .keys = 16, .stages = 2}, {.warps = 1, .blocks = 1, .keys = 16, .stages = 1},
    {.warps = 4, .blocks = 1, .keys = 32, .stages = 1}, {.warps = 2, .blocks = 1, .keys = 32, .stages = 1}};

// A product in 8 bits takes 32 keys at once, so that only there do wide heads need one stage of that many.
bool suits_operands(const PortableVariant& variant) {
  const PortableTiling& tiling = variant.tiling;
  if (variant.quantized()) return tiling.keys >= 32;
  if (tiling.stages == 1 && tiling.keys > 16) return false;
  return variant.features.element != rules::Element::kFloat32 || (tiling.blocks == 1 && tiling.keys <= 32);
}

// How many CTAs an SM's shared memory holds, up to as many as its registers do.
int resident_ctas(const PortableVariant& variant, const GpuInfo& gpu) {
  int ctas = kWarpsPerSm / variant.tiling.warps;
  while (ctas > 0 && variant.shared_bytes() > gpu.shared_bytes_each(ctas)) --ctas;
  return ctas;
}

// With few tokens, the heads of a group fill a block of rows better.
bool packs_heads(const rules::Problem& p, int tokens) {
  const bool may_share = p.features.listed() ? p.list.heads >= p.group : rules::has_same_masks_for_all_heads(p);
  return may_share && i64{tokens} * ceil_div(p.group, 64) < i64{p.group} * ceil_div(tokens, 64);
}

bool has_aligned_inputs(const rules::Problem& p) {
  return has_aligned_rows(p.q, p.dim, p.features.element) && has_aligned_keys_and_values(p);
}

PortableGrid grid_of(const rules::Problem& p, const PortableVariant& variant, TokenTiles token_tiles, int tokens,
                     const GpuInfo& gpu) {
  const int head_tiles = ceil_div(p.group, variant.tile_heads());
  const i64 tiles_each = max(token_tiles.count(tokens), 1);
  const i64 tiles_in_all = token_tiles.first_packed<i64>(p.q_rows, p.batch);
  const bool spans_batch = p.q_offsets && tiles_in_all < tiles_each * p.batch;
  const i64 tiles = spans_batch ? tiles_in_all : tiles_each;
  const i64 per_kv_head = i64{head_tiles} * variant.slices();
  const i64 columns = per_kv_head * p.kv_heads * (spans_batch ? 1 : p.batch);
  if (columns > INT_MAX / tiles) {
    core::refuse("q has ", columns, " x ", tiles, " tiles of rows, and a GPU takes fewer than 2^31. Split the batch.");
  }

  // CTAs that run together should share keys, so a section is one KV head. But where tiles grow along the diagonal it
  // is a few waves, so that long tiles start early and the short ones even out the end.
  constexpr int kWaves = 3;
  const bool uneven = p.features.right_bound && !p.features.left_bound;
  const i64 wanted = uneven ? ceil_div<i64>(kWaves * gpu.sms * variant.ctas_per_sm, tiles) : 1;
  return {.tiles = static_cast<int>(tiles),
          .columns = static_cast<int>(columns),
          .section_columns = static_cast<int>(min(round_up(wanted, per_kv_head), columns)),
          .head_tiles = head_tiles,
          .spans_batch = spans_batch};
}

PortableVariant choose_variant(const rules::Problem& p, int tokens, const Target& target) {
  const GpuInfo& gpu = target.gpu;
  const Arithmetic arithmetic = Arithmetic::of(p.features, target);
  const bool quantized = arithmetic.codes != rules::Element::kNone;
  PortableVariant variant{.features = p.features,
                          .dim = p.dim,
                          .v_dim = p.v_dim,
                          .tiling = {},
                          .ctas_per_sm = 0,
                          .rows_are_heads = !quantized && packs_heads(p, tokens),
                          .aligned_inputs = quantized || has_aligned_inputs(p),
                          .aligned_output = has_aligned_output(p),
                          .codes = arithmetic.codes,
                          .values = arithmetic.values,
                          .long_sums = false};
  const int most_keys = p.features.listed() ? rules::most_places(p) : p.max_kv_len;
  variant.long_sums = variant.values != rules::Element::kE4M3 && most_keys > variant.segment_keys();
  const int rows = variant.rows_are_heads ? p.group : tokens;
  const int reserve = gpu.arch >= 100 ? 8 : 0;  // registers; the same code needs a few more from sm_100 on
  const int lookups = p.features.relative != rules::Element::kNone ? 40 : 0;  // registers of a second block's bias
  // These GPUs upcast the operands of an E4M3 mma.sync to float16, in registers that neither a second block nor a long
  // tile of a wide head leaves room for.
  const bool upcasts = quantized && gpu.arch >= 90 && gpu.arch < 120;
  PortableVariant best = variant;
  for (const PortableTiling& tiling : kTilings) {
    variant.tiling = tiling;
    variant.ctas_per_sm = resident_ctas(variant, gpu);
    const int spare = reserve + (tiling.blocks - 1) * lookups;
    if (variant.ctas_per_sm == 0 || variant.accumulators() + spare > variant.most_accumulators()) continue;
    if (!suits_operands(variant) || (tiling.rows() > 64 && rows <= 64)) continue;
    if (upcasts && (tiling.blocks > 1 || (tiling.keys > 32 && variant.slice_channels() > 192))) continue;
    if (variant.ctas_per_sm * tiling.warps > best.ctas_per_sm * best.tiling.warps) best = variant;
  }
  return best;
}

// A few queries with long lists would leave most SMs idle. A warp merges its splits one by one, each in about the time
// of a key tile, so the best count is the root of the tiles'.
int splits_of(const rules::Problem& p, const PortableVariant& variant, int ctas, const GpuInfo& gpu) {
  constexpr int kMostSplits = 32;
  if (!p.features.listed() || p.features.invariant) return 1;
  const int room = min(gpu.sms * variant.ctas_per_sm, Counters::kArrivals / (variant.tiling.rows() / 16));
  const double tiles = double(p.list.width) * p.list.keys / variant.tiling.keys;
  return clamp(min(room / ctas, static_cast<int>(std::sqrt(tiles))), 1, kMostSplits);
}

std::size_t bound(const rules::Problem& p, const Target& target) {
  constexpr int kMostRowsPerSm = 32 * kWarpsPerSm;
  const int channels = min(p.v_dim, PortableVariant::kMostSliceChannels);
  return passes_bound(p, target, false) +
         (p.features.listed() ? split_kv_bytes(target.gpu.sms, kMostRowsPerSm, channels) : 0);
}

void add_steps(Plan& plan, const rules::Problem& problem, const Target& target, Range q_lens) {
  plan.add(plan_portable(add_passes(plan, problem, target, q_lens, false), target, q_lens));
}

}  // namespace

const Family kPortableFamily{.name = "portable",
                             .takes_all_or_none = true,
                             .claim = [](const rules::Problem&, const Target&) { return Claim{}; },
                             .add_steps = add_steps,
                             .workspace_bound = bound};

PortableStep plan_portable(const rules::Problem& problem, const Target& target, Range q_lens) {
  const int tokens = min(problem.max_q_len, q_lens.end - 1);
  PortableStep step;
  // A batch-invariant call gets the tiles of a long sequence, whatever its lengths.
  const int planned = problem.features.invariant ? kMaxTokens : tokens;
  const bool listed = problem.features.listed();
  step.variant = choose_variant(problem, listed ? min(planned, problem.list.rows) : planned, target);
  const int tile_tokens = step.variant.tile_tokens();
  step.token_tiles =
      TokenTiles::of(tile_tokens, listed && problem.list.rows < tokens ? problem.list.rows : tile_tokens);
  step.q_lens = q_lens;
  step.summary = plan_mask_summary(problem, tile_tokens, step.variant.tiling.keys);
  step.grid = grid_of(problem, step.variant, step.token_tiles, tokens, target.gpu);
  step.grid.splits = splits_of(problem, step.variant, step.grid.ctas(), target.gpu);
  const int split_ctas = step.grid.splits > 1 ? step.grid.ctas() : 0;
  step.workspace_bytes = step.summary.workspace_bytes +
                         split_kv_bytes(split_ctas, step.variant.tiling.rows(), step.variant.slice_channels());
  return step;
}

void PortableStep::run(Runtime& runtime) const {
  const rules::Problem& problem = runtime.prepared;
  const PortableParams params{.problem = problem,
                              .q_lens = q_lens,
                              .grid = grid,
                              .summary = summary.run(runtime),
                              .quantized = runtime.quantized,
                              .token_tiles = token_tiles,
                              .counters = runtime.counters,
                              .partials = runtime.workspace + summary.workspace_bytes};
  const Launch launch{.grid = {static_cast<u32>(grid.ctas()), 1, 1},
                      .threads = variant.tiling.threads(),
                      .shared_bytes = variant.shared_bytes()};
  runtime.launch(variant, launch, &params);
}

std::string PortableStep::describe() const {
  std::string line = core::join("portable: ", grid.ctas(), " CTAs of ", variant.tiling.warps, " warps, tiles of ",
                                variant.tiling.rows(), variant.rows_are_heads ? " heads by " : " queries by ",
                                variant.tiling.keys, " keys");
  if (variant.features.listed()) line += " of a key list, with products in q's dtype";
  if (grid.splits > 1) line += core::join(", each list split over ", grid.splits, " CTAs");
  if (variant.slices() > 1) line += core::join(", V in ", variant.slices(), " slices");
  if (!variant.aligned_inputs) line += ", slow loads (rows of q, k or v are not aligned to 16 bytes)";
  if (variant.dequantizes()) line += ", dequantised in shared memory";
  if (variant.quantized()) {
    line += core::join("; ", variant.codes == rules::Element::kInt8 ? "INT8" : "FP8", " QK, ",
                       variant.values == rules::Element::kE4M3 ? "FP8" : "float16", " PV");
  }
  return line;
}

}  // namespace foveal::cuda
