// The variants and the parameters of the decode kernel.
//
// A *row* is a query token and one head of a KV head's group. A CTA serves a *row block*: one KV head, and some of its
// rows, which with a key list are of one token. A *warp group* is one warp, or four that each take a quarter of the
// channels of a wide head. A *tile* is kDecodeTileKeys keys with their values, and a *step* is one tile for each warp
// group.
#pragma once

#include "cuda/device/counters.h"
#include "cuda/device/long_sums.h"
#include "cuda/device/row_map.h"
#include "rules/cache_format.h"

namespace foveal::cuda {

constexpr int kDecodeTileKeys = 16;
constexpr int kDecodeTileRows = 8;
constexpr int kNvfp4UnitChannels = 64;  // whose scales are one word

struct DecodeVariant {
  static constexpr const char* kFamily = "decode";

  rules::Features features;
  int dim, v_dim;
  bool has_q_offsets, has_q_lengths, has_kv_offsets, has_kv_lengths, has_cache_lengths, has_left_padding;
  bool partial_rope;     // RoPE leaves some channels as they are
  bool scattered;        // the keys of a tile need not be adjacent
  bool cheap_addresses;  // every stride fits 32 unsigned bits, and pages hold a power of two
  int row_tiles;
  int new_tiles;  // that hold the tokens to append
  int warps, group_warps, stages;
  int splits;         // CTAs that take a sequence's steps in turn; 1 means stream-K over the whole batch instead
  bool clustered;     // those CTAs are a cluster
  bool pdl;           // as in Launch
  bool has_clusters;  // the GPU has clusters
  bool long_sums;     // a split may have more than segment_steps

  FOVEAL_FIELDS(features, dim, v_dim, has_q_offsets, has_q_lengths, has_kv_offsets, has_kv_lengths, has_cache_lengths,
                has_left_padding, partial_rope, scattered, cheap_addresses, row_tiles, new_tiles, warps, group_warps,
                stages, splits, clustered, pdl, has_clusters, long_sums)
  bool operator==(const DecodeVariant&) const = default;

  constexpr int threads() const { return 32 * warps; }
  constexpr int warp_groups() const { return warps / group_warps; }
  constexpr int cluster() const { return clustered ? splits : 1; }
  constexpr int rows() const { return kDecodeTileRows * row_tiles; }
  constexpr int step_keys() const { return kDecodeTileKeys * warp_groups(); }
  constexpr int segment_steps() const {
    return longest_sum(features.element) / (features.element == rules::Element::kFloat32 ? kDecodeTileKeys : 1);
  }
  constexpr int stream_k_sequences() const { return 2 * threads(); }

  constexpr rules::CacheFormat cache() const { return rules::CacheFormat::of(features); }
  constexpr bool has_nvfp4() const { return features.stored == rules::Element::kNvfp4; }
  constexpr bool has_records() const { return cache().has_blocks() && !has_nvfp4(); }
  constexpr bool shifts_keys() const { return features.shift && features.rope != rules::RopeStyle::kNone; }

  // Where a key ends inside a cache line, the next head's key may be the rest of it. The CTAs of the two heads
  // then keep in step as a cluster, so that memory delivers that line once. They would only hold each other up if their
  // tiles differed in cost, as hidden and scattered ones do.
  constexpr bool may_pair_heads() const {
    const bool shares_lines = cache().row_bytes(dim) % 128 != 0;
    const bool even_tiles = !scattered && !features.patterned() && features.mask == rules::Element::kNone;
    return has_clusters && splits == 1 && shares_lines && even_tiles;
  }

  // Of a row in shared memory, and of one row's partial result.
  static constexpr int row_bytes(int channels, rules::Element element) {
    return round_up(channels * rules::bytes_of(element), 128);
  }
  constexpr int partial_bytes() const { return 4 * v_dim + 16; }
  constexpr int nvfp4_units() const { return (dim + (features.latent ? 0 : v_dim)) / kNvfp4UnitChannels; }
  constexpr int tile_bytes() const {
    const rules::Element stored = cache().element;
    if (has_records()) return kDecodeTileKeys * (round_up(cache().row_bytes(dim), 128) + 16);
    if (has_nvfp4()) return kDecodeTileKeys * (round_up(32 * nvfp4_units(), 128) + round_up(4 * nvfp4_units(), 8));
    return kDecodeTileKeys * (row_bytes(dim, stored) + (features.latent ? 0 : row_bytes(v_dim, stored)));
  }

  // Quantised keys cannot be rotated in place, nor records multiplied, so each warp group has this much room for a
  // 16-bit copy.
  constexpr int spare_tiles() const {
    return has_records() || (cache().quantized() && shifts_keys())
               ? ceil_div(kDecodeTileKeys * row_bytes(dim, features.element), tile_bytes())
               : 0;
  }
  constexpr int tiles() const { return warp_groups() * (stages + spare_tiles()) + new_tiles; }

  // The kernel checks that its Shared fits.
  constexpr int shared_bytes() const {
    const int operands = tiles() * tile_bytes() + rows() * row_bytes(dim, features.element);
    const int partials = warp_groups() * kDecodeTileRows + (clustered ? round_up(rows(), splits) : 1);
    const int plan = splits > 1 ? 0 : 8 * stream_k_sequences();
    const int new_rows = has_nvfp4() ? new_tiles * kDecodeTileKeys * 2 * kNvfp4UnitChannels * nvfp4_units() : 0;
    return operands + partials * partial_bytes() + plan + new_rows + 256;
  }
};

// Visits the strides that DecodeVariant::cheap_addresses speaks of.
template <class Visit>
FOVEAL_INLINE void for_each_stride(rules::Problem& p, Visit visit) {
  const auto each = [&](auto&... strides) { (visit(strides), ...); };
  const auto views = [&](auto&... view) { (each(view.batch, view.token, view.head, view.channel), ...); };
  views(p.q, p.k, p.v, p.k_blocks, p.v_blocks, p.new_k, p.new_v, p.out, p.lse, p.mask);
  each(p.q_offsets.stride, p.kv_offsets.stride, p.q_lengths.stride, p.cache_lengths.stride, p.left_padding.stride);
  each(p.page_table.sequence_stride, p.page_table.entry_stride);
}

// The grid is (splits, row blocks, sequences), or with stream-K (CTAs, row blocks, chunks of the batch).
struct DecodeParams {
  Range q_lens;
  int tokens;        // the most that a sequence in q_lens can have
  int row_blocks;    // per KV head
  int token_blocks;  // with a key list: the row blocks of one token
  Divisor by_group, by_row_blocks, by_token_blocks;
  int chunk;            // sequences that stream-K divides together
  int first_sequence;   // with features.invariant, which may take several launches
  bool beside_prefill;  // the next kernel is a prefill that does not wait for this one
  bool pairs_heads;     // the CTAs of two KV heads are a cluster
  Counters* counters;
  char* partials;  // [CTA, 2, rows]: a CTA shares at most its first and its last sequence with others
  rules::Problem problem;
};

}  // namespace foveal::cuda
