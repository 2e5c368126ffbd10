#include "cuda/kernels/hopper/packed.h"

#include "cuda/alignment.h"
#include "rules/key_list.h"

namespace foveal::cuda {
namespace {

// Heads share a tile only if they share their keys. A block of queries in 8 bits has one head.
int packed_heads(const rules::Problem& p) {
  return p.features.listed() && (p.list.heads < p.group || p.features.products != rules::Element::kNone) ? 1 : p.group;
}

double most_row_tiles(const rules::Problem& p, int tile_rows) {
  const double lists = p.features.listed() ? most_tokens(p) / p.list.rows : 0;
  const int columns = p.heads / packed_heads(p);
  return most_tokens(p) * p.heads / tile_rows + (p.batch + lists) * columns;
}

const char* list_unsupported(const rules::Problem& p) {
  const rules::Features& f = p.features;
  const bool has_one_row =
      (p.mask.token == 0 || min(p.list.rows, p.max_q_len) == 1) && (p.mask.head == 0 || packed_heads(p) == 1);
  if (f.patterned() || f.biased() || (f.mask != rules::Element::kNone && !has_one_row))
    return "it takes a key list with no pattern and no bias, and with a mask only if the queries of a list share its "
           "row";
  const bool has_band = f.list == rules::ListOf::kKeys && (f.left_bound || f.right_bound);
  return has_band && min(p.list.rows, p.max_q_len) > 1 ? "queries that share a key list must have one band" : nullptr;
}

const char* format_unsupported(const rules::Problem& p) {
  const rules::Features& f = p.features;
  if (f.stored == rules::Element::kNvfp4) return "it reads NVFP4 only from a copy, of at most 512 MiB";
  if (rules::CacheFormat::of(f).has_blocks()) {
    const bool suits = f.element == rules::Element::kBFloat16 && has_aligned_bytes(p.k, 16);
    return suits ? nullptr : "it reads records only for bfloat16 queries, and aligned to 16 bytes";
  }
  return has_aligned_keys_and_values(p) ? nullptr : "rows must be contiguous and aligned to 16 bytes";
}

}  // namespace

double most_tokens(const rules::Problem& p) {
  const double each = double(p.batch) * p.max_q_len;
  return p.q_offsets ? min<double>(p.q_rows, each) : each;
}

i64 rows_of_a_list(const rules::Problem& p) { return i64{min(p.list.rows, p.max_q_len)} * packed_heads(p); }

int most_visited_keys(const rules::Problem& p) { return p.features.listed() ? rules::most_places(p) : p.max_kv_len; }

const char* packing_unsupported(const rules::Problem& p, bool gathers) {
  const rules::Features& f = p.features;
  if (has_masks(f) || (f.products != rules::Element::kNone && (gathers || !f.listed())) || f.invariant) {
    return "with a mask, a pattern, 8-bit products or batch_invariant it needs head sizes up to 256, no key list, and "
           "aligned 16-bit keys in pages of a multiple of 8";
  }
  if (const char* why = f.listed() ? list_unsupported(p) : nullptr) return why;
  if (const char* why = gathers ? format_unsupported(p) : nullptr) return why;
  if (max(p.dim, p.v_dim) > kMostWarpgroupChannels) {
    if (p.v_dim > 2 * kMostWarpgroupChannels) return "it takes values of up to 512 channels";
    if (f.biased()) return "it takes a bias only with head sizes up to 256";
    if (most_visited_keys(p) > 16 * longest_sum(f.element)) return "it cuts no long row of a wide head into segments";
  }
  if (p.batch > kMostPlannedSequences) return "it packs the rows of up to 1,024 sequences";

  // A Divisor finds a row's token, and a StepPlan counts in 32 bits.
  const double rows = (p.max_q_len + 256.0) * packed_heads(p);
  const double steps = most_row_tiles(p, kWarpgroupRows) * (most_visited_keys(p) / 32.0 + kMostPlannedSplits);
  return rows * packed_heads(p) < 1 << 30 && steps < 1 << 30 ? nullptr : "it counts its tiles in 32 bits";
}

PackedRows packed_rows_of(const rules::Problem& p, const HopperVariant& variant, const GpuInfo& gpu) {
  const int heads = packed_heads(p), list_rows = p.features.listed() ? static_cast<int>(rows_of_a_list(p)) : 1;
  const bool has_window = p.features.right_bound && !p.features.prefix && !p.features.listed();
  const i64 window = i64{rules::most_earlier_keys(p)} + p.reach_right + ceil_div(variant.rows(), heads);
  const int most_keys = max(static_cast<int>(min<i64>(most_visited_keys(p), has_window ? window : kMaxTokens)), 1);

  const int most_splits = min(ceil_div(most_keys, variant.keys), kMostPlannedSplits);
  const int rows_per_sm = variant.wide() ? 192 : 384;  // which is within split_kv_bytes of the family's bound
  const double partial_rows = min<double>(most_tokens(p) * p.heads * most_splits, gpu.sms * rows_per_sm);
  return {.heads = heads,
          .columns = p.heads / heads,
          .by_heads = Divisor::of(heads),
          .list_rows = list_rows,
          .list_tiles = ceil_div(list_rows, variant.rows()),
          .most_keys = most_keys,
          .partial_rows = most_splits > 2 ? static_cast<int>(partial_rows) : 0};
}

int packed_ctas(const rules::Problem& p, const HopperVariant& variant, const GpuInfo& gpu) {
  const double pieces = most_row_tiles(p, variant.rows()) * ceil_div(most_visited_keys(p) + 1, variant.keys);
  return static_cast<int>(clamp<double>(pieces, 1, gpu.sms * variant.ctas_per_sm()));
}

}  // namespace foveal::cuda
