// What a warp keeps for its rows from one tile of keys to the next.
#pragma once

#include "cuda/device/carry.cuh"
#include "cuda/device/dense_mask.cuh"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/key_source.cuh"
#include "cuda/device/score_steps.cuh"
#include "cuda/kernels/portable/gemm_8_bit.cuh"

namespace foveal::cuda {

constexpr bool kHasDenseMask = kFeatures.mask != Element::kNone;
using BlockMask = StagedMask<kFeatures.mask, kKeys>;
using BlockCarry = Carry<kChannels / 2>;

class WarpRows {
 public:
  // `masks` has one for each block of the CTA.
  FOVEAL_INLINE WarpRows(const PortableParams& params, const Work& work, BlockMask* masks)
      : params_(params),
        p_(params.problem),
        work_(work),
        first_row_(ptx::warp_uniform(ptx::thread() / 32) * kBlocks * kWarpRows),
        masks_(masks + (kHasDenseMask ? first_row_ / kWarpRows : 0)),
        band_(rules::Band::of(p_, work.sequence)) {
    const Range tokens{first_token(0), min(first_token(kBlocks - 1) + kWarpRows, work.tokens.end)};
    seen_ = first_row_ < work.rows() ? band_.seen_by_any(kFeatures, p_, tokens) : Range{0, 0};
    clear_ = band_.seen_by_all(kFeatures, p_, tokens);
    if (kVariant.rows_are_heads) band_.keys = clear_;
  }

  FOVEAL_INLINE int first_row() const { return first_row_; }

  // Under a dense mask a warp takes every tile, since it fetches the next one's mask on the way.
  FOVEAL_INLINE bool sees(KeyTile tile) const {
    return kHasDenseMask || (tile.index * kKeys < seen_.end && (tile.index + 1) * kKeys > seen_.begin);
  }

  FOVEAL_INLINE void request_mask(KeyTile tile) {
    if (!tile.needs_mask) return;
    FOVEAL_NO_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const rules::Sequence& s = work_.sequence;
      MaskRows rows = MaskRows::of(kFeatures, s, work_.heads.begin, first_token(block), s.keys.end);
      rows.q_len = work_.tokens.end;  // so that stacked heads all read their token's row
      masks_[block].request(p_, rows, tile.index * kKeys, params_.summary.aligned);
    }
  }

  // From q . k to what the softmax takes.
  FOVEAL_INLINE void apply_rules(Scores& scores, KeyTile tile) const {
    if (kHasDenseMask && tile.needs_mask) {
      FOVEAL_UNROLL
      for (int block = 0; block < kBlocks; ++block) masks_[block].apply<kElement>(scores[block], kFeatures, p_);
    } else {
      FOVEAL_UNROLL
      for (int block = 0; block < kBlocks; ++block) to_logits<kElement>(scores[block], kFeatures, p_);
    }

    const int first_key = tile.index * kKeys;
    if constexpr (kFeatures.biased()) {
      FOVEAL_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        const auto of = [&](int row) -> ThreadBias<kElement>::RowBias {
          return {kFeatures, p_, work_.sequence, head_of(block, row), token_of(block, row)};
        };
        const ThreadBias<kElement> bias(of(thread_row()), of(thread_row() + 8));
        bias.add_to(scores[block], first_key, bias.lines({first_key, first_key + kKeys}));
      }
    }
    if (kFeatures.patterned() && tile.needs_mask) {
      FOVEAL_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        hide_by_pattern(scores[block], first_key,
                        [&](int row, int key) { return work_.pattern(p_).shown_from(token_of(block, row), key); });
      }
    }

    if (clear_.covers({first_key, first_key + kKeys})) return;
    // Rows that share a token share its range of keys, which then stands for the band.
    constexpr rules::Features kBandFeatures =
        kVariant.rows_are_heads ? rules::Features::of(rules::LengthFeatures{.ragged = true}) : kFeatures;
    FOVEAL_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      hide_outside_band(scores[block], kBandFeatures, p_, band_, clear_, first_token(block), first_key);
    }
  }

  // Adds a tile to the softmax and to the output.
  FOVEAL_INLINE void attend(Scores& scores, const VTile& values) {
    if constexpr (kVariant.values == Element::kE4M3) {
      const float scale_log2 = rules::scale_log2(kFeatures, p_);
      CodedWeights weights[kBlocks];
      FOVEAL_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        weights[block] = CodedWeights::of(scores[block], softmax_[block], output_[block], scale_log2);
      }
      add_e4m3_values(output_, weights, values);
    } else {
      weigh(scores);
      kQuantized ? add_float16_values(output_, scores, values) : add_values(output_, scores, values, p_);
    }
  }

  FOVEAL_INLINE void end_segment(BlockCarry (&carries)[kBlocks], bool is_first, bool is_last) {
    FOVEAL_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      carries[block].end_segment(kFeatures, p_, softmax_[block], output_[block], is_first, is_last);
    }
  }

  FOVEAL_INLINE void store(bool faulty) {
    FOVEAL_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const int row = first_row_ + kWarpRows * block;
      if (row >= work_.rows()) break;
      softmax_[block].reduce_row_sum();
      if (kQuantized) {
        const float* scales = params_.quantized.value_scales(p_, work_.sequence.index, work_.kv_head);
        scale_columns(output_[block], scales + work_.channels.begin);
      }
      const Destination to{.sequence = work_.sequence.index,
                           .head = work_.heads.begin + (kVariant.rows_are_heads ? row : 0),
                           .first_token = work_.sequence.q_start + first_token(block),
                           .rows = {0, work_.rows() - row},
                           .channels = work_.channels,
                           .faulty = faulty,
                           .rows_are_heads = kVariant.rows_are_heads};
      store_rows<kFeatures, kVariant.aligned_output>(p_, to, softmax_[block], output_[block]);
    }
  }

 private:
  FOVEAL_INLINE int first_token(int block) const {
    return work_.tokens.begin + (kVariant.rows_are_heads ? 0 : first_row_ + kWarpRows * block);
  }

  // Of one of a block's 16 rows.
  FOVEAL_INLINE int token_of(int block, int row) const {
    return first_token(block) + (kVariant.rows_are_heads ? 0 : row);
  }
  FOVEAL_INLINE int head_of(int block, int row) const {
    if (!kVariant.rows_are_heads) return work_.heads.begin;
    return min(work_.heads.begin + first_row_ + kWarpRows * block + row, work_.heads.end - 1);
  }

  // From scores to weights. Most tiles move no reference, and pay one vote to find that out.
  FOVEAL_INLINE void weigh(Scores& scores) {
    const float scale_log2 = rules::scale_log2(kFeatures, p_);
    bool behind = false;
    FOVEAL_UNROLL
    for (int block = 0; block < kBlocks; ++block) behind |= is_behind(softmax_[block], scores[block], scale_log2);
    if (ptx::vote_any(behind)) {
      FOVEAL_UNROLL
      for (int block = 0; block < kBlocks; ++block)
        softmax_[block].update_row_max(scores[block], scale_log2).apply_to(output_[block]);
    }
    FOVEAL_UNROLL
    for (int block = 0; block < kBlocks; ++block) softmax_[block].weigh<0, kKeys / 2>(scores[block], scale_log2);
  }

  // Whether Softmax::follow would have work to do for this thread's scores.
  FOVEAL_INLINE static bool is_behind(const Softmax& softmax, const float (&scores)[kKeys / 2], float scale_log2) {
    float best[2] = {scores[0], scores[2]};
    FOVEAL_UNROLL
    for (int i = 1; i < kKeys / 2; ++i) best[row_of(i)] = i == 2 ? best[1] : ptx::fmax(best[row_of(i)], scores[i]);
    const float lead = ptx::fmax(best[0] - softmax.row_max[0], best[1] - softmax.row_max[1]);
    return softmax.far | (lead * scale_log2 > Softmax::kLag);
  }

  const PortableParams& params_;
  const rules::Problem& p_;
  const Work& work_;
  int first_row_;  // among the CTA's
  BlockMask* masks_;
  rules::Band band_;
  Range seen_, clear_;  // the keys that some row sees, and that all do
  Softmax softmax_[kBlocks];
  Output output_ = {};
};

}  // namespace foveal::cuda
