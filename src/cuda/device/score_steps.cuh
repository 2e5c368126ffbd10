// Biases and patterns on a warp's tile of logits, and the way from a tile's scores to its exponents.
#pragma once

#include "cuda/device/fragment.cuh"
#include "rules/bias.h"

namespace foveal::cuda {

// The bias of a thread's scores in a tile, by their column_of. Without features.biased() it is zero.
struct LinearBiases {
  bool exist = true;  // in all the warp's rows
  rules::LinearBias line[2] = {};
};

// The bias of a thread's two rows.
template <Element kType>
class ThreadBias {
 public:
  using RowBias = rules::RowBias<Math<kType>>;

  // Of the warp's rows thread_row() and thread_row() + 8.
  FOVEAL_INLINE ThreadBias(const RowBias& upper, const RowBias& lower) : rows_{upper, lower} {}

  FOVEAL_INLINE LinearBiases lines(Range tile) const {
    const int key = tile.begin + thread_column();
    return {rows_[0].is_always_linear() || !ptx::vote_any(!rows_[0].is_linear(tile) || !rows_[1].is_linear(tile)),
            {rows_[0].linear_from(key), rows_[1].linear_from(key)}};
  }

  template <int kCount>
  FOVEAL_INLINE void add_to(float (&scores)[kCount], int first_key, const LinearBiases& lines) const {
    if (lines.exist) {
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) scores[i] += lines.line[row_of(i)].at(column_of(i));
    } else {
      const int key = first_key + thread_column();
      FOVEAL_NO_UNROLL  // which keeps the kernel quick to compile
      for (int first = 0; first < kCount; first += 8) {
        float some[8];
        FOVEAL_UNROLL
        for (int i = 0; i < 8; ++i) some[i] = rows_[row_of(i)].at(key + 2 * first + column_of(i));
        FOVEAL_UNROLL
        for (int i = 0; i < kCount; ++i) scores[i] = i / 8 * 8 == first ? scores[i] + some[i % 8] : scores[i];
      }
    }
  }

 private:
  RowBias rows_[2];
};

// Turns a tile into what Softmax::exponentiate takes. It has no branch, whatever it starts from, so that its
// instructions can fill the gaps between the exponentials.
template <Element kType>
class Exponents {
 public:
  FOVEAL_INLINE Exponents(const rules::Features& f, const rules::Problem& p)
      : f_(f), p_(p), softcap_factor_(rules::softcap_factor(f, p)) {}

  // The tile has been through all the rules.
  FOVEAL_INLINE void start_from_scores(float2 offsets) {
    from_dots_ = false;
    scale_log2_ = rules::scale_log2(f_, p_);
    offsets_[0] = {offsets.x, 0};
    offsets_[1] = {offsets.y, 0};
  }

  // The tile is still q . k, which takes the fewest instructions. The lines exist.
  FOVEAL_INLINE void start_from_dots(float2 offsets, const LinearBiases& bias) {
    const auto plus = [&](float offset, rules::LinearBias line) {
      return rules::LinearBias{f_.biased() ? ptx::fma(line.first, kLog2E, offset) : offset, line.slope * kLog2E};
    };
    from_dots_ = true;
    scale_log2_ = rules::gain(f_, p_) * kLog2E;
    offsets_[0] = plus(offsets.x, bias.line[0]);
    offsets_[1] = plus(offsets.y, bias.line[1]);
  }

  template <int kBegin, int kEnd, int kCount>
  FOVEAL_INLINE void apply_to(float (&scores)[kCount]) const {
    FOVEAL_UNROLL
    for (int i = kBegin; i < kEnd; ++i) {
      const rules::LinearBias& line = offsets_[row_of(i)];
      const float offset = f_.alibi ? ptx::fma(line.slope, float(column_of(i)), line.first) : line.first;
      if (from_dots_) scores[i] = rules::softcapped<Math<kType>>(f_, softcap_factor_, scores[i]);
      scores[i] = ptx::fma(scores[i], scale_log2_, offset);
    }
  }

 private:
  rules::Features f_;
  const rules::Problem& p_;
  float softcap_factor_;
  bool from_dots_ = false;
  float scale_log2_ = 0;
  rules::LinearBias offsets_[2] = {};
};

// `shown_from(row, key)` is a word of rules::Pattern for one of the warp's 16 rows. Each of a row's four lanes works
// out one word for them all.
template <int kCount, class ShownFrom>
FOVEAL_INLINE void hide_by_pattern(float (&scores)[kCount], int first_key, ShownFrom shown_from) {
  static_assert(2 * kCount <= 4 * 32);
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const u32 own_word = shown_from(thread_row() + 8 * row, first_key + ptx::lane() % 4 * 32);
    FOVEAL_UNROLL
    for (int first = 0; first < kCount; first += 16) {
      const u32 word = ptx::shfl(own_word, ptx::lane() / 4 * 4 + first / 16) >> thread_column();
      FOVEAL_UNROLL
      for (int i = first; i < min(first + 16, kCount); ++i) {
        if (row_of(i) == row) scores[i] = word >> column_of(i - first) & 1 ? scores[i] : -kInfinity;
      }
    }
  }
}

}  // namespace foveal::cuda
