// One warp's online softmax over its tiles of one sequence. products.cuh says which keys and rows a lane holds.
#pragma once

#include "cuda/device/carry.cuh"
#include "cuda/kernels/decode/coverage.cuh"
#include "cuda/kernels/decode/position_shift.cuh"
#include "cuda/kernels/decode/row_rules.cuh"

namespace foveal::cuda::decoding {

// The weight of a score, measured from a reference.
inline float weight_of(const rules::Problem& p, float score, float row_max) {
  return ptx::ex2((score - row_max) * rules::scale_log2(kFeatures, p));
}

using TileCarry = Carry<4 * kValueBlocks, 1>;

class WarpAttention {
 public:
  FOVEAL_INLINE WarpAttention(const RowBlock& block, const rules::Sequence& s)
      : block_(block), p_(block.p), s_(s), rules_(block, s) {
    const rules::Band band = rules::Band::of(p_, s);
    FOVEAL_UNROLL
    for (int n = 0; n < kRowTiles; ++n) {
      FOVEAL_UNROLL
      for (int r = 0; r < 2; ++r) {
        const Query query = block.query(kTileRows * n + lane_row(r));
        Row& row = rows_[n][r];
        row.seen = band.seen_by(kFeatures, p_, query.token);
        if (query.token >= s.q_len) row.seen.end = 0;
        if (kMasked) row.mask = rules::mask_entry(p_, s.index, query.head, query.token, 0);
      }
    }
  }

  // The tile holds `keys`, as far as they go. Unless it is `mixed`, the pattern hides none of them.
  FOVEAL_INLINE void attend(Shared& shared, Tile& tile, Range keys, bool needs_mask) {
    if constexpr (kShiftsKeys && k8BitCache) upcast_keys(shared.upcast_keys_of(tile), tile.k);
    if constexpr (kShiftsKeys) rotate_keys(block_, s_, shared.upcast_keys_of(tile), keys.begin);
    Scores scores;
    score(scores, shared, tile, keys, needs_mask);
    if (ptx::vote_any(overtakes_reference(scores))) raise_reference(scores);
    FOVEAL_UNROLL
    for (int n = 0; n < kRowTiles; ++n) {
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        scores[n][i] = weight_of(p_, scores[n][i], softmax_[n].row_max[i % 2]);
        softmax_[n].row_sum[i % 2] += scores[n][i];
      }
    }
    add_values(sums_, scores, tile.v);
  }

  // Makes every row's result NaN, whatever it is merged with.
  void poison_with_nan() {
    FOVEAL_UNROLL
    for (Softmax& softmax : softmax_) softmax.poison_with_nan();
  }

  FOVEAL_INLINE void end_segment(TileCarry (&carries)[kRowTiles], bool is_first, bool is_last) {
    FOVEAL_UNROLL
    for (int n = 0; n < kRowTiles; ++n) {
      carries[n].end_segment(kFeatures, p_, softmax_[n], sums_[n], is_first, is_last);
    }
  }

  FOVEAL_INLINE void save(int row_tile, PartialRow (&to)[kTileRows]) const {
    FOVEAL_UNROLL
    for (int n = 0; n < kRowTiles; ++n) {  // registers have no index that varies
      if (n == row_tile) save_row(n, 0, to[lane_row(0)]), save_row(n, 1, to[lane_row(1)]);
    }
  }

 private:
  struct Row {
    Range seen{};
    const char* mask = nullptr;
  };

  FOVEAL_INLINE void score(Scores& scores, Shared& shared, Tile& tile, Range keys, bool needs_mask) const {
    Scores biases;  // their loads overlap the product
    FOVEAL_UNROLL
    for (int n = 0; n < kRowTiles; ++n) {
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Row& row = rows_[n][i % 2];
        const int key = keys.begin + lane_key(i);
        const bool seen = key < keys.end && row.seen.contains(key);
        const u32 index = s_.index_of(kFeatures, key);
        biases[n][i] = !seen ? -kInfinity : kMasked ? bias_at(row.mask + index * p_.mask.channel) : 0;
      }
    }
    if (kFeatures.patterned() && needs_mask) rules_.hide(biases, keys.begin);
    if constexpr (kFeatures.biased()) rules_.add_bias(biases, keys.begin);
    multiply_keys(scores, shared, tile);
    FOVEAL_UNROLL
    for (int n = 0; n < kRowTiles; ++n) {
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        float& x = scores[n][i];
        if (kFeatures.logits) x = rules::logit<Math<kType>>(kFeatures, p_, x);
        x = biases[n][i] == -kInfinity ? -kInfinity : kFloatMask || kFeatures.biased() ? x + biases[n][i] : x;
      }
    }
  }

  FOVEAL_INLINE bool overtakes_reference(const Scores& scores) const {
    float lead = 0;
    FOVEAL_UNROLL
    for (int n = 0; n < kRowTiles; ++n) {
      FOVEAL_UNROLL
      for (int r = 0; r < 2; ++r) {
        lead = ptx::fmax(lead, ptx::fmax(scores[n][r], scores[n][r + 2]) - softmax_[n].row_max[r]);
      }
    }
    return is_too_far(lead);
  }

  bool is_too_far(float lead) const { return lead * rules::scale_log2(kFeatures, p_) > Softmax::kLag; }

  FOVEAL_INLINE void raise_reference(const Scores& scores) {
    FOVEAL_UNROLL
    for (int n = 0; n < kRowTiles; ++n) {
      FOVEAL_UNROLL
      for (int r = 0; r < 2; ++r) {
        float& row_max = softmax_[n].row_max[r];
        float top = ptx::fmax(row_max, ptx::fmax(scores[n][r], scores[n][r + 2]));
        FOVEAL_UNROLL
        for (int other = 4; other < 32; other *= 2) top = ptx::fmax(top, ptx::shfl_xor(top, other));
        if (kFeatures.invariant && !is_too_far(top - row_max)) top = row_max;  // whatever other rows do
        const float shrink = weight_of(p_, row_max, top);
        row_max = top;
        softmax_[n].row_sum[r] *= shrink;
        FOVEAL_UNROLL
        for (int i = r; i < 4 * kValueBlocks; i += 2) sums_[n][i] *= shrink;
      }
    }
  }

  FOVEAL_INLINE void save_row(int n, int r, PartialRow& to) const {
    float sum = softmax_[n].row_sum[r];
    FOVEAL_UNROLL
    for (int other = 4; other < 32; other *= 2) sum += ptx::shfl_xor(sum, other);
    FOVEAL_UNROLL
    for (int half = 0; half < 2 * kValueBlocks; ++half) {
      const int first = 16 * (half / 2 * kGroupWarps + warp_in_group()), i = half % 2 * 2 + r;
      if (first + half % 2 * 8 < kValueDim) {
        reinterpret_cast<float*>(to.values)[first + lane_channel(i)] = sums_[n][half / 2 * 4 + i];
      }
    }
    if (lane_key(0) == 0 && warp_in_group() == 0) to.totals = {softmax_[n].row_max[r], sum, 0, 0};
  }

  const RowBlock& block_;
  const rules::Problem& p_;
  const rules::Sequence& s_;
  RowRules rules_;
  Row rows_[kRowTiles][2];
  Softmax softmax_[kRowTiles];
  Sums sums_ = {};
};

}  // namespace foveal::cuda::decoding
