// One warp's state over its tiles of one sequence, and the main loop's body.
#pragma once

#include "cuda/device/carry.cuh"
#include "cuda/device/score_steps.cuh"
#include "cuda/kernels/decode/coverage.cuh"
#include "cuda/kernels/decode/position_shift.cuh"
#include "cuda/kernels/decode/records.cuh"
#include "cuda/kernels/decode/row_rules.cuh"

namespace foveal::cuda::decode {

template <class T>
using TileCarry = Carry<4 * T::kValueBlocks>;

template <class T>
class WarpAttention {
 public:
  FOVEAL_INLINE WarpAttention(const RowBlock<T>& block, const rules::Sequence& s)
      : block_(block), p_(block.p), s_(s), rules_(block, s) {
    const rules::Band band = rules::Band::of(p_, s);
    FOVEAL_UNROLL
    for (int n = 0; n < T::kRowTiles; ++n) {
      FOVEAL_UNROLL
      for (int r = 0; r < 2; ++r) {
        const Query query = block.query(kTileRows * n + Layout::row(r));
        Row& row = rows_[n][r];
        row.seen = band.seen_by(T::kFeatures, p_, query.token);
        if (query.token >= s.q_len) row.seen.end = 0;
        if (T::kMasked) row.mask = rules::mask_entry(p_, s.index, query.head, query.token, 0);
      }
    }
  }

  // The tile holds `keys`, as far as they go. Unless it `needs_mask`, the pattern hides none of them. With a key
  // list they are places, and `listed` has a bit for each that holds a key.
  FOVEAL_INLINE void attend_to_tile(Shared<T>& shared, Tile<T>& tile, Range keys, bool needs_mask, u32 listed = 0) {
    if constexpr (T::kRecords) upcast_records<T>(shared.upcast_keys_of(tile), tile);
    if constexpr (T::kShiftsKeys && T::k8BitCache) upcast_keys<T>(shared.upcast_keys_of(tile), tile.k);
    if constexpr (T::kShiftsKeys) rotate_keys(block_, s_, shared.upcast_keys_of(tile), keys.begin);
    Scores<T> biases, s;
    find_biases(biases, keys, needs_mask, listed);  // first, so that the loads overlap the GEMM

    // S = Q K^T
    gemm_qk(s, shared, tile);
    add_biases(s, biases);

    // P = softmax(S)
    online_softmax(softmax_, s, o_, rules::scale_log2(T::kFeatures, p_));

    // O += P V
    if constexpr (T::kRecords) {
      gemm_pv<T>(o_, s, reinterpret_cast<const LatentTile<T>&>(shared.upcast_keys_of(tile)));
    } else {
      gemm_pv<T>(o_, s, tile);
    }
  }

  // Only a tile's barriers. compute-sanitizer finds false races between groups that have passed unequal numbers of
  // them.
  FOVEAL_INLINE static void skip_tile() {
    constexpr int kBarriers = T::kGroupWarps == 1 ? 0 : 1 + T::kRecords + T::kShiftsKeys * (1 + T::k8BitCache);
    for (int i = 0; i < kBarriers; ++i) sync_warp_group<T>();
  }

  // Every row's result becomes NaN, through any merge.
  void poison_with_nan() {
    FOVEAL_UNROLL
    for (auto& softmax : softmax_) softmax.poison_with_nan();
  }

  FOVEAL_INLINE void end_segment(TileCarry<T> (&carries)[T::kRowTiles], bool is_first, bool is_last) {
    FOVEAL_UNROLL
    for (int n = 0; n < T::kRowTiles; ++n) {
      carries[n].end_segment(T::kFeatures, p_, softmax_[n], o_[n], is_first, is_last);
    }
  }

  FOVEAL_INLINE void save(int row_tile, PartialRow<T> (&to)[kTileRows]) const {
    FOVEAL_UNROLL
    for (int n = 0; n < T::kRowTiles; ++n) {  // registers have no index that varies
      if (n == row_tile) save_row(n, 0, to[Layout::row(0)]), save_row(n, 1, to[Layout::row(1)]);
    }
  }

 private:
  struct Row {
    Range seen{};
    const char* mask = nullptr;
  };

  // The score steps on a tile of zeros. The band goes with the dense mask, whose loads it guards.
  FOVEAL_INLINE void find_biases(Scores<T>& biases, Range keys, bool needs_mask, u32 listed) const {
    const auto start = [&](auto bias_of) {
      FOVEAL_UNROLL
      for (int n = 0; n < T::kRowTiles; ++n) {
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Row& row = rows_[n][Layout::row_of(i)];
          const int key = keys.begin + lane_key(i);
          const bool shown = T::kListed ? listed >> lane_key(i) & 1 : key < keys.end && row.seen.contains(key);
          biases[n][i] = shown ? bias_of(row, key) : -kInfinity;
        }
      }
    };
    const auto mask_entry = [&](const Row& row, int key) {
      return bias_at<T>(row.mask + u32(s_.index_of(T::kFeatures, key)) * p_.mask.channel);
    };
    const auto hide = [&] {
      if (needs_mask) rules_.hide(biases, keys.begin);
    };
    if (!T::kMasked) start([](const Row&, int) { return 0.0F; });
    apply_score_steps<T>(
        true, NoStep{}, [&] { start(mask_entry); }, [&] { rules_.add_bias(biases, keys.begin); }, hide);
  }

  FOVEAL_INLINE void add_biases(Scores<T>& s, const Scores<T>& biases) const {
    FOVEAL_UNROLL
    for (int n = 0; n < T::kRowTiles; ++n) {
      to_logits<T>(s[n], p_);
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        s[n][i] = biases[n][i] == -kInfinity               ? -kInfinity
                  : T::kFloatMask || T::kFeatures.biased() ? s[n][i] + biases[n][i]
                                                           : s[n][i];
      }
    }
  }

  FOVEAL_INLINE void save_row(int n, int r, PartialRow<T>& to) const {
    const float sum = reduce_row<Layout>(softmax_[n].row_sum[r], Sum{});
    FOVEAL_UNROLL
    for (int half = 0; half < 2 * T::kValueBlocks; ++half) {
      const int first = 16 * (half / 2 * T::kGroupWarps + warp_in_group<T>()), i = half % 2 * 2 + r;
      if (first + half % 2 * 8 < T::kValueDim) {
        reinterpret_cast<float*>(to.o)[lane_channel<T>(first, i)] = o_[n][half / 2 * 4 + i];
      }
    }
    if (lane_key(0) == 0 && warp_in_group<T>() == 0) to.totals = {softmax_[n].row_max[r], sum, 0, 0};
  }

  const RowBlock<T>& block_;
  const rules::Problem& p_;
  const rules::Sequence& s_;
  RowRules<T> rules_;
  Row rows_[T::kRowTiles][2];
  Softmax<Layout, false> softmax_[T::kRowTiles];
  Outputs<T> o_ = {};
};

}  // namespace foveal::cuda::decode
