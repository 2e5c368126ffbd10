// What a warp keeps for its rows from one tile of keys to the next.
#pragma once

#include "cuda/device/carry.cuh"
#include "cuda/device/dense_mask.cuh"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/key_source.cuh"
#include "cuda/device/score_steps.cuh"
#include "cuda/device/split_kv.cuh"
#include "cuda/kernels/portable/gemm_8_bit.cuh"

namespace foveal::cuda::portable {

template <class T>
using BlockMask = StagedMask<T::kVariant.staged_mask(), T::kTileKeys>;
template <class T>
using BlockCarry = Carry<T::kChannels / 2>;

template <class T>
class WarpRows {
 public:
  // `masks` has one for each block of the CTA.
  FOVEAL_INLINE WarpRows(const Params& params, const WorkTile<T>& work, BlockMask<T>* masks)
      : params_(params),
        p_(params.problem),
        work_(work),
        first_row_(ptx::warp_uniform(ptx::thread() / 32) * T::kBlocks * MmaLayout::kRows),
        masks_(masks + (T::kHasDenseMask ? first_row_ / MmaLayout::kRows : 0)),
        band_(rules::Band::of(p_, work.sequence)) {
    const Range tokens{first_token(0), min(first_token(T::kBlocks - 1) + MmaLayout::kRows, work.tokens.end)};
    seen_ = first_row_ < work.rows() ? band_.seen_by_any(T::kFeatures, p_, tokens) : Range{0, 0};
    unmasked_ = band_.seen_by_all(T::kFeatures, p_, tokens);
    if (T::kVariant.rows_are_heads) band_.keys = unmasked_;
  }

  FOVEAL_INLINE int first_row() const { return first_row_; }

  FOVEAL_INLINE bool has_rows() const { return first_row_ < work_.rows(); }

  // Under a dense mask a warp takes every tile, since it fetches the next one's mask on the way.
  FOVEAL_INLINE bool sees(KeyTile tile) const {
    return T::kHasDenseMask || (tile.index * T::kTileKeys < seen_.end && (tile.index + 1) * T::kTileKeys > seen_.begin);
  }

  FOVEAL_INLINE void request_mask(KeyTile tile) {
    if (!tile.needs_mask) return;
    FOVEAL_NO_UNROLL
    for (int block = 0; block < T::kBlocks; ++block) {
      const rules::Sequence& s = work_.sequence;
      MaskRows rows = MaskRows::of(T::kFeatures, s, work_.heads.begin, first_token(block), s.keys.end);
      rows.q_len = work_.tokens.end;  // so that packed heads all read their token's row
      masks_[block].request(p_, rows, tile.index * T::kTileKeys, params_.summary.aligned);
    }
  }

  FOVEAL_INLINE void apply_scores(Scores<T>& s, KeyTile tile) const {
    const int first_key = tile.index * T::kTileKeys;
    const auto logits = [&](int block) { to_logits<T>(s[block], p_); };
    const auto add_dense_mask = [&](int block) { masks_[block].apply(s[block]); };
    const auto add_bias = [&](int block) {
      const auto of = [&](int row) {
        const Query query = row_map(block).at(MmaLayout::row(row));
        return rules::RowBias<Math<T::kType>>(
            T::kFeatures, p_, work_.sequence,
            T::kPacking == Packing::kHeads ? min(query.head, work_.heads.end - 1) : query.head, query.token);
      };
      const ThreadBias<T::kType> bias(of(0), of(1));
      bias.add_to(s[block], first_key, bias.linear({first_key, first_key + T::kTileKeys}));
    };
    const auto hide = [&](int block) {
      hide_by_pattern(s[block], first_key, [&](int row, int key) {
        return work_.pattern(p_).shown_from(row_map(block).at(row).token, key);
      });
    };
    apply_score_steps<T>(tile.needs_mask, on_blocks(logits), on_blocks(add_dense_mask), on_blocks(add_bias),
                         on_blocks(hide));

    if (unmasked_.covers({first_key, first_key + T::kTileKeys})) return;
    // Rows that share a token share its range of keys, which then stands for the band.
    constexpr rules::Features kBandFeatures =
        T::kVariant.rows_are_heads ? rules::Features::of(rules::LengthFeatures{.ragged = true}) : T::kFeatures;
    FOVEAL_UNROLL
    for (int block = 0; block < T::kBlocks; ++block) {
      hide_outside_band(s[block], kBandFeatures, p_, band_, unmasked_, row_map(block), first_key);
    }
  }

  // The same for a tile of a key list, whose column c is keys[c].
  FOVEAL_INLINE void apply_listed_scores(Scores<T>& s, const int* keys) const {
    FOVEAL_UNROLL
    for (int block = 0; block < T::kBlocks; ++block) {
      const auto of = [&](int row) {
        const Query query = row_map(block).at(MmaLayout::row(row));
        return rules::ListedRow<Math<T::kType>>(T::kFeatures, p_, work_.sequence, min(query.head, work_.heads.end - 1),
                                                min(query.token, work_.tokens.end - 1));
      };
      to_logits<T>(s[block], p_);
      const rules::ListedRow<Math<T::kType>> rows[2] = {of(0), of(1)};
      apply_listed_rows<T>(s[block], keys, rows);
    }
  }

  // P = softmax(S), and O += P V.
  FOVEAL_INLINE void softmax_and_pv(Scores<T>& s, const VTile<T>& v) {
    const float scale_log2 = rules::scale_log2(T::kFeatures, p_);
    if constexpr (T::kVariant.values == Element::kE4M3) {
      E4m3Probabilities<T> p[T::kBlocks];
      FOVEAL_UNROLL
      for (int block = 0; block < T::kBlocks; ++block)
        p[block] = E4m3Probabilities<T>::of(s[block], softmax_[block], o_[block], scale_log2);
      gemm_pv_e4m3(o_, p, v);
    } else {
      online_softmax(softmax_, s, o_, scale_log2);
      T::kQuantized ? gemm_pv_float16<T>(o_, s, v) : gemm_pv<T>(o_, s, v, p_);
    }
  }

  FOVEAL_INLINE void end_segment(BlockCarry<T> (&carries)[T::kBlocks], bool is_first, bool is_last) {
    FOVEAL_UNROLL
    for (int block = 0; block < T::kBlocks; ++block) {
      carries[block].end_segment(T::kFeatures, p_, softmax_[block], o_[block], is_first, is_last);
    }
  }

  FOVEAL_INLINE void epilogue(bool faulty) {
    FOVEAL_UNROLL
    for (int block = 0; block < T::kBlocks; ++block) {
      const int row = first_row_ + MmaLayout::kRows * block;
      if (row >= work_.rows()) break;
      if (splits_of<T>(params_.grid) > 1 && !merge_splits(block, faulty)) continue;
      softmax_[block].reduce_row_sum();
      if (T::kQuantized) {
        const float* scales = params_.quantized.value_scales(p_, work_.sequence.index, work_.kv_head);
        scale_columns(o_[block], scales + work_.channels.begin);
      }
      Destination<T::kPacking> to{.sequence = work_.sequence.index,
                                  .map = row_map(block),
                                  .rows = {0, work_.rows() - row},
                                  .channels = work_.channels,
                                  .faulty = faulty};
      to.map.origin.token += work_.sequence.q_start;
      store_rows<T, T::kVariant.aligned_output>(p_, to, softmax_[block], o_[block]);
    }
  }

 private:
  // Returns whether the block now has the result of all the splits.
  FOVEAL_INLINE bool merge_splits(int block, bool faulty) {
    Accumulator<T> rows{softmax_[block]};
    if (faulty) rows.softmax.poison_with_nan();
    FOVEAL_UNROLL
    for (int i = 0; i < Accumulator<T>::kCount; ++i) rows.o[i] = o_[block][i];
    const int splits = params_.grid.splits, first_cta = quotient(ptx::cta(), splits) * splits;
    const SplitKv<T, Params> split_kv(params_, first_row_ / MmaLayout::kRows + block);
    const bool is_whole = split_kv.merge(rows, first_cta, first_cta + splits - 1);
    softmax_[block] = rows.softmax;
    FOVEAL_UNROLL
    for (int i = 0; i < Accumulator<T>::kCount; ++i) o_[block][i] = rows.o[i];
    return is_whole;
  }

  FOVEAL_INLINE RowMap<T::kPacking> row_map(int block) const {
    return work_.row_map(first_row_ + MmaLayout::kRows * block);
  }
  FOVEAL_INLINE int first_token(int block) const { return row_map(block).at(0).token; }

  // The step for every block.
  template <class Step>
  FOVEAL_INLINE static auto on_blocks(Step step) {
    return [step] {
      FOVEAL_UNROLL
      for (int block = 0; block < T::kBlocks; ++block) step(block);
    };
  }

  const Params& params_;
  const rules::Problem& p_;
  const WorkTile<T>& work_;
  int first_row_;  // among the CTA's
  BlockMask<T>* masks_;
  rules::Band band_;
  Range seen_, unmasked_;  // the keys that some row sees, and that all do
  MmaSoftmax softmax_[T::kBlocks];
  Output<T> o_ = {};
};

}  // namespace foveal::cuda::portable
