// The variants of the Hopper prefill kernel.
#pragma once

#include "cuda/device/long_sums.h"
#include "cuda/device/persistent.h"
#include "rules/cache_format.h"

namespace foveal::cuda {

constexpr int kMostWarpgroupChannels = 256;  // of O

struct HopperVariant {
  static constexpr const char* kFamily = "hopper";

  rules::Features features;
  int dim, v_dim;  // rounded up to what wgmma can multiply
  int warpgroups;  // of consumers
  int keys;        // in a tile
  int q_slots;     // tiles of Q in shared memory. With two, a work tile's first Q K^T overlaps the epilogue before.
  int stages;      // tiles of K in shared memory, and as many of V
  int out_panels;  // of the output in shared memory, for TMA stores. With none, threads store the output.
  int overlap;     // eighths of a tile's exponentials that run under P V. With none, the two alternate.
  bool long_sums;  // a work tile may have more than segment_tiles
  bool packed;     // rows are (token, head) pairs, and a StepPlan divides the work
  bool gathers;    // K and V come row by row, rather than by TMA. Implies `packed`.
  // A list's mask has one row for a whole tile, so the loaders apply it, and `features` has no mask.
  rules::Element key_mask;

  FOVEAL_FIELDS(features, dim, v_dim, warpgroups, keys, q_slots, stages, out_panels, overlap, long_sums, packed,
                gathers, key_mask)
  bool operator==(const HopperVariant&) const = default;

  constexpr bool quantized() const { return features.products != rules::Element::kNone; }
  // O takes two warpgroups, and a third computes the scores. Implies `packed`.
  constexpr bool wide() const { return max(dim, v_dim) > kMostWarpgroupChannels; }
  // V is read from K's stage.
  constexpr bool shares_tiles() const { return wide() && features.latent; }
  // Three loader warps could not upcast a latent's codes as fast as they are multiplied, so the eight warps of O do.
  constexpr bool consumers_upcast() const { return shares_tiles() && features.stored != rules::Element::kNone; }
  // The codes of an 8-bit cache are multiplied as they are. K's scale joins the score, and V's the output.
  constexpr bool folds_scales() const {
    return gathers && rules::CacheFormat::of(features).scales == rules::CacheFormat::Scales::kPerHead;
  }
  constexpr bool masked() const { return has_masks(features); }
  // The host cannot tell how long each item takes, or items do not pair up, so CTAs take them from an atomic counter.
  constexpr bool dynamic() const { return features.ragged || features.chunked || masked() || packed; }
  // A Schedule may have split-KV. With masks the number of tiles is unknown, and four warpgroups lack the registers to
  // merge ragged items.
  constexpr bool splits() const {
    return !packed && !masked() && !features.invariant && !(features.ragged && warpgroups == 4);
  }
  // A tile of keys takes several TMA boxes.
  constexpr bool boxed() const {
    return (features.paged || features.invariant || features.listed()) && !quantized() && !gathers;
  }
  // A sequence may end before its tensor does, or a list before its tile, so a box may have to be clipped.
  constexpr bool clips() const { return features.ragged || features.staged || features.listed(); }
  // Causal ALiBi favours the last keys, so a row that starts with those keeps its row max.
  constexpr bool backwards() const { return features.alibi && features.right_bound && !masked(); }
  // P is computed in float32, so a row can try to keep the row max of its first tile. A bias would often defeat that.
  constexpr bool fixed_max() const {
    const auto adds = [](rules::Element mask) {
      return mask != rules::Element::kNone && mask != rules::Element::kBool;
    };
    const bool any_bias =
        adds(features.mask) || adds(key_mask) || (features.relative != rules::Element::kNone && !features.buckets);
    return !quantized() && !wide() && !any_bias && (!features.alibi || backwards());
  }

  constexpr int row_groups() const { return wide() ? 1 : warpgroups; }
  constexpr int rows() const { return kWarpgroupRows * row_groups(); }
  constexpr int consumers() const { return 128 * warpgroups; }
  // A gathering warp is bound by the latency of its own instructions, so more of them are faster, registers permitting.
  constexpr int producer_warpgroups() const { return gathers && !wide() && v_dim <= 128 ? 2 : 1; }
  // One warpgroup leaves the tensor cores idle during its exponentials, so two such CTAs share an SM.
  constexpr int ctas_per_sm() const { return warpgroups == 1 ? 2 : 1; }
  constexpr int threads() const { return consumers() + 128 * producer_warpgroups(); }
  constexpr int k_panels() const { return ceil_div(dim, kPanelChannels); }
  constexpr int v_panels() const { return ceil_div(v_dim, kPanelChannels); }
  // A listed key's term is read after its stage has been released, except by the scores of a wide head.
  constexpr int term_laps() const { return wide() ? 1 : 2; }
  constexpr int segment_tiles() const { return ceil_div(16 * longest_sum(features.element), keys); }
  constexpr int partial_words() const { return v_dim / 8 + 1; }  // float4s of a thread's partial result

  // In shared memory: one warpgroup's Q, and a stage of K and of V. In 8 bits, scales follow Q and K, and 8 channels of
  // ones follow V.
  constexpr QuantizedSizes sizes() const { return {dim, v_dim}; }
  constexpr int q_bytes() const {
    return quantized() ? round_up(sizes().query_bytes(), 1024) : k_panels() * kWarpgroupRows * kPanelRowBytes;
  }
  constexpr int k_bytes() const {
    return quantized() ? round_up(sizes().key_bytes(), 1024)
                       : max(k_panels(), shares_tiles() ? v_panels() : 0) * keys * kPanelRowBytes;
  }
  constexpr int v_bytes() const {
    return shares_tiles() ? 0 : (quantized() ? v_dim + 8 : v_panels() * keys) * kPanelRowBytes;
  }

  constexpr int shared_bytes() const {
    const int tiles = q_slots * row_groups() * q_bytes() + stages * (k_bytes() + v_bytes()) + (quantized() ? 5120 : 0);
    const int per_row = out_panels * kPanelRowBytes + staged_mask_pitch(features.mask, keys);
    const int terms = features.listed() ? 4 * term_laps() * stages * keys : 0, handoff = wide() ? 128 * keys + 272 : 0;
    const int block_scales = rules::CacheFormat::of(features).has_blocks() ? 16 * stages * keys : 0;
    const int pipeline_and_plan = packed ? 2240 : 1024;
    return tiles + rows() * per_row + terms + block_scales + handoff + pipeline_and_plan;
  }

  // A sequence's tiles of queries start before its first row, so that under a causal mask the tile that is not full is
  // the cheapest. A mask's summary needs them at multiples of their size.
  FOVEAL_INLINE constexpr int first_row(int q_len, int q_tile) const {
    const int idle = (round_up(q_len, rows()) - q_len) / kWarpgroupRows * kWarpgroupRows;
    return q_tile * rows() - (features.right_bound && !masked() ? idle : 0);
  }

  FOVEAL_INLINE constexpr Range tokens_from(int first_row, int q_len) const {
    return {max(first_row, 0), min(first_row + rows(), q_len)};
  }

  FOVEAL_INLINE KeyTiles key_tiles(const rules::Problem& p, const rules::Sequence& s, Range tokens,
                                   int box_keys) const {
    const rules::Band band = rules::Band::of(p, s);
    const Range seen = band.seen_by_any(features, p, tokens);
    if (seen.empty()) return {{{0, 0}, band.diagonal}, 0, 1};

    // Tiles line up with those of masks, and boxes with pages. But a box can be clipped at only one end, so keys that
    // all lie in one box start that box.
    const int grain = masked() || features.invariant || quantized() ? keys : boxed() ? box_keys : 1;
    const bool in_one_box = grain > 1 && !quantized() && seen.begin / box_keys == (seen.end - 1) / box_keys;
    const int first_key = in_one_box ? seen.begin : seen.begin / grain * grain;
    return {{seen, band.diagonal, band.padding, band.prefix_end}, first_key, ceil_div(seen.end - first_key, keys)};
  }
};

}  // namespace foveal::cuda
