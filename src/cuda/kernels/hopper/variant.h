// What the host and the GPU both know of the Hopper prefill kernel.
#pragma once

#include "cuda/device/counters.h"
#include "cuda/device/long_sums.h"
#include "cuda/device/quantized_operands.h"
#include "cuda/device/tensor_map.h"
#include "cuda/kernels/mask_summary/variant.h"

namespace foveal::cuda {

// Tiles lie in shared memory as panels of 64 channels. The copy engine fills those past the head size with zeros.
constexpr int kPanelChannels = 64, kPanelRowBytes = 128;
constexpr int kWarpgroupRows = 64;  // the queries of one warpgroup
constexpr int kOutputBoxRows = 16;

struct HopperVariant {
  static constexpr const char* kFamily = "hopper";

  rules::Features features;
  int dim, v_dim;  // rounded up to what wgmma can multiply
  int warpgroups;  // warpgroups of consumers
  int keys;        // in a tile
  int q_slots;     // tiles of Q in shared memory. With two, a piece starts under the end of the last.
  int stages;      // tiles of K in shared memory, and as many of V
  int out_panels;  // of the output in shared memory, on their way to the copy engine. With none, threads store it.
  int overlap;     // eighths of a tile's exponentials that run under P V. With none, products take turns with them.
  bool long_sums;  // a piece may have more than segment_tiles

  FOVEAL_FIELDS(features, dim, v_dim, warpgroups, keys, q_slots, stages, out_panels, overlap, long_sums)
  bool operator==(const HopperVariant&) const = default;

  constexpr bool quantized() const { return features.products != rules::Element::kNone; }
  constexpr bool masked() const { return has_masks(features); }
  // The host cannot tell how long each item takes, or they do not pair up, so CTAs draw them from a queue.
  constexpr bool dynamic() const { return features.ragged || features.chunked || masked(); }
  // Several CTAs may share the keys of an item. Masks hide how many there are, and four warpgroups lack the registers
  // to merge ragged ones.
  constexpr bool splits() const { return !masked() && !features.invariant && !(features.ragged && warpgroups == 4); }
  // A tile of keys is copied in several boxes.
  constexpr bool boxed() const { return (features.paged || features.invariant) && !quantized(); }
  // A sequence may end where its tensor does not, so a box may have to be cut short.
  constexpr bool cuts() const { return features.ragged || features.staged; }
  // Causal ALiBi favours the last keys, so a row that starts with those keeps its reference.
  constexpr bool backwards() const { return features.alibi && features.right_bound && !masked(); }
  // Weights are made in float32, so a row can try to keep its first reference. A bias would often defeat that.
  constexpr bool fixed_max() const {
    const bool any_bias = (features.mask != rules::Element::kNone && features.mask != rules::Element::kBool) ||
                          (features.relative != rules::Element::kNone && !features.buckets);
    return !quantized() && !any_bias && (!features.alibi || backwards());
  }

  constexpr int rows() const { return kWarpgroupRows * warpgroups; }
  constexpr int consumers() const { return 128 * warpgroups; }
  constexpr int threads() const { return consumers() + 128; }
  constexpr int k_panels() const { return ceil_div(dim, kPanelChannels); }
  constexpr int v_panels() const { return ceil_div(v_dim, kPanelChannels); }
  constexpr int segment_tiles() const { return ceil_div(16 * longest_sum(features.element), keys); }
  constexpr int partial_words() const { return v_dim / 8 + 1; }  // float4s that hold a thread's unfinished rows

  // In shared memory: one warpgroup's Q, and a stage of K and of V. In 8 bits, scales follow Q and K, and ones follow
  // V.
  constexpr QuantizedSizes sizes() const { return {dim, v_dim}; }
  constexpr int q_bytes() const {
    return quantized() ? round_up(sizes().query_bytes(), 1024) : k_panels() * kWarpgroupRows * kPanelRowBytes;
  }
  constexpr int k_bytes() const {
    return quantized() ? round_up(sizes().key_bytes(), 1024) : k_panels() * keys * kPanelRowBytes;
  }
  constexpr int v_bytes() const { return (quantized() ? v_dim + 8 : v_panels() * keys) * kPanelRowBytes; }

  constexpr int shared_bytes() const {
    const int tiles = q_slots * warpgroups * q_bytes() + stages * (k_bytes() + v_bytes()) + (quantized() ? 5120 : 0);
    const int per_row = out_panels * kPanelRowBytes + staged_mask_pitch(features.mask, keys);
    return tiles + rows() * per_row + 1024;  // the rest: pieces and barriers
  }

  // The tiles of a sequence start this many rows before its first, so that under a causal mask the one that is not full
  // is the cheapest. A mask's summary needs them in their places.
  constexpr int idle_rows(int q_len) const {
    return features.right_bound && !masked() ? (round_up(q_len, rows()) - q_len) / kWarpgroupRows * kWarpgroupRows : 0;
  }
};

// An item is one tile of one head's queries. These are the tiles of keys that it visits.
struct KeyTiles {
  rules::Band band;  // cut to the keys that the item sees
  int first_key;
  int count;  // at least 1
};

// `box_keys` is the number of keys in one copy, which lie in one page.
FOVEAL_INLINE KeyTiles key_tiles_of(const HopperVariant& variant, const rules::Problem& p, const rules::Sequence& s,
                                    int first_row, int box_keys) {
  const rules::Band band = rules::Band::of(p, s);
  const Range keys =
      band.seen_by_any(variant.features, p, {max(first_row, 0), min(first_row + variant.rows(), s.q_len)});
  if (keys.empty()) return {{{0, 0}, band.diagonal}, 0, 1};

  // Tiles line up with those of masks, and boxes with pages. But a box can be cut short at only one end, so keys that
  // all lie in one box start it.
  const int grain = variant.masked() || variant.features.invariant || variant.quantized() ? variant.keys
                    : variant.boxed()                                                     ? box_keys
                                                                                          : 1;
  const bool in_one_box = grain > 1 && !variant.quantized() && keys.begin / box_keys == (keys.end - 1) / box_keys;
  const int first_key = in_one_box ? keys.begin : keys.begin / grain * grain;
  return {
      {keys, band.diagonal, band.padding, band.prefix_end}, first_key, ceil_div(keys.end - first_key, variant.keys)};
}

// How work is shared out when the host knows its length. A step is one key tile of one item. A job is one item, or the
// n-th from each end, and has at most job_steps steps. The steps of the first split_jobs jobs are cut into one run of
// run_steps per CTA. The other jobs are dealt out whole, in waves that go back and forth over the CTAs.
struct Schedule {
  static constexpr int kSplitKeys = 512;  // that a cut must save, to pay for its partial result

  int q_tiles, items;  // per head, and in all
  int section_heads;   // Items run over (section, query tile from the last, head of the section).
  int jobs, job_steps, split_jobs, run_steps;
  int item_ctas = 1;  // A queue has no jobs. With few items it gives each this many CTAs, and splits it if it is long.

  constexpr bool splits() const { return split_jobs > 0 || item_ctas > 1; }
};

// The two ways in which the copy engine knows a tensor.
struct TensorMaps {
  static constexpr int kNearStrideBits = 4, kFarStrideBits = 34, kDigitBits = 30;

  TensorMap whole;  // (channel, token, head, batch or page)
  // (channel, row, near, far), in variants that cut. The last two are the digits of a 64-bit distance from the tensor's
  // start, so a box may begin anywhere. `row` is only as long as a box, so a copy can choose where zeros take the place
  // of what lies beyond a sequence. A kernel that uses this map for every box is 6 to 10% slower.
  TensorMap cut;
};

struct HopperParams {
  TensorMaps q, k, v, out;

  rules::Problem problem;
  Range q_lens;
  int box_keys;
  Schedule schedule;
  int cached_keys;  // how many keys of one head, with their values, should share L2
  MaskSummary summary;
  Quantized quantized;
  int first_channel;  // of the output that this launch computes
  char* partials;     // float4 [CTA, 2, partial_words, consumers], if jobs are split
  Counters* counters;
  bool beside_previous;  // the kernel before is a decode, which has waited for all others
};

}  // namespace foveal::cuda
