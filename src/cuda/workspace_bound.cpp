// Each term grows with every size, and covers one use of the workspace whatever the planner chooses.
#include "cuda/workspace_bound.h"

#include "cuda/plan.h"

namespace foveal::cuda {
namespace {

using rules::Element;
using rules::Problem;

// A CTA whose keys are cut keeps two partial results: a float for each channel of each row, and the row's statistics.
i64 partial_bytes(i64 ctas, int rows, int v_dim) { return ctas * 2 * rows * (4 * round_up(v_dim, 32) + 32); }

// Each group of sequences that is balanced together has at most a CTA for each SM, and each CTA a counter.
i64 decode_bytes(const Problem& p, const GpuInfo& gpu) {
  constexpr int kMostRows = 4 * kDecodeTileRows, kFewestBalanced = 31;
  const i64 groups = p.features.invariant ? Counters::kArrivals : ceil_div(p.batch, kFewestBalanced);
  return partial_bytes(min<i64>(groups * gpu.sms, Counters::kArrivals), kMostRows, p.v_dim);
}

i64 hopper_bytes(const Problem& p, const Target& target) {
  constexpr int kMostRows = 4 * kWarpgroupRows, kMostChannels = 256;
  if (!target.wgmma || p.features.element == Element::kFloat32) return 0;
  return partial_bytes(target.gpu.sms, kMostRows, min(p.v_dim, kMostChannels));
}

// A byte for each of the smallest tiles, of which a call that runs has fewer than 2^31. Tiles of one token are taken
// only where a group's heads fill more rows than the tokens.
i64 summary_bytes(const Problem& p) {
  constexpr int kSmallestTile = 16, kLargeGroup = 32;
  const MaskSummaryGrid whole = plan_mask_summary(p, kMaxTokens, kMaxTokens).grid;
  const int stacked = p.group <= kLargeGroup ? min(whole.rows, p.group) : whole.rows;
  const double q_tiles = max(ceil_div(whole.rows, kSmallestTile), stacked);
  const double tiles = q_tiles * ceil_div(whole.keys, kSmallestTile) * static_cast<double>(whole.tiles);
  return round_up<i64>(static_cast<i64>(min(tiles, 0x1p31)), 16);
}

// A small batch cuts its statistics into more parts, until there are a few for each SM.
i64 quantize_bytes(const Problem& p, const Target& target) {
  if (p.features.products == Element::kNone) return 0;
  constexpr int kMostPartsPerSm = 4;
  const QuantizePlan plan = plan_quantize(p, target, kEveryLength);
  return plan.workspace_bytes + sizeof(float) * plan.variant.part_pitch() * kMostPartsPerSm * target.gpu.sms;
}

i64 prefill_bytes(const Problem& p, const Target& target, bool staging) {
  const PreparePlan prepare = plan_prepare(p, target, kEveryLength, staging);
  const Problem rest = prepared(prepare, p, nullptr);
  return prepare.workspace_bytes + quantize_bytes(rest, target) + summary_bytes(rest) + hopper_bytes(rest, target);
}

}  // namespace

std::size_t workspace_bound(const Problem& largest, const Target& target) {
  const rules::Features& f = largest.features;
  i64 prefill = prefill_bytes(largest, target, false);
  if (needs_staging(largest) || f.sink_tokens || f.invariant) {
    prefill = max(prefill, prefill_bytes(largest, target, true));
  } else if (f.stored != Element::kNone && target.wgmma) {
    prefill += static_cast<i64>(min(staged_cache_bytes(largest), kMostDequantizedBytes));
  }
  return decode_bytes(largest, target.gpu) + prefill;
}

}  // namespace foveal::cuda
