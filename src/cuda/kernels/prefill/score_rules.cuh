// Biases and patterns on a warp's tile of logits. Both ask the caller about a row, by its number among the warp's 16.
#pragma once

#include "cuda/kernels/prefill/tile.cuh"
#include "rules/bias.h"

namespace foveal::cuda {

// The bias of a thread's scores in a tile, by their column_of. Without features.biased() it is zero.
struct BiasLines {
  bool exist = true;  // in all the warp's rows
  rules::Line line[2] = {};

  // `bias_of(row)` is a rules::RowBias.
  template <int kKeys, class BiasOf>
  FOVEAL_INLINE static BiasLines of(int first_key, BiasOf bias_of) {
    const auto upper = bias_of(thread_row()), lower = bias_of(thread_row() + 8);
    const Range keys{first_key, first_key + kKeys};
    const int key = first_key + thread_column();
    return {upper.is_always_line() || !ptx::any(!upper.is_line(keys) || !lower.is_line(keys)),
            {upper.line_from(key), lower.line_from(key)}};
  }
};

// From q . k straight to what Softmax::exponentiate takes, in the fewest instructions. The lines exist.
template <Element kType, int kCount>
FOVEAL_INLINE void dots_to_exponents(float (&scores)[kCount], const rules::Features& f, const rules::Problem& p,
                                     const BiasLines& bias, float2 offsets) {
  const float octaves = rules::gain(f, p) * kLog2E;
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const rules::Line& line = bias.line[row_of(i)];
    float offset = row_of(i) ? offsets.y : offsets.x;
    if (f.biased()) offset = ptx::fma(line.first, kLog2E, offset);
    if (f.alibi) offset = ptx::fma(line.slope * kLog2E, float(column_of(i)), offset);
    scores[i] = ptx::fma(rules::squashed<Math<kType>>(f, p, scores[i]), octaves, offset);
  }
}

template <int kCount, class BiasOf>
FOVEAL_INLINE void add_bias(float (&scores)[kCount], int first_key, BiasOf bias_of, const BiasLines& lines) {
  if (lines.exist) {
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) scores[i] += lines.line[row_of(i)].at(column_of(i));
  } else {
    const decltype(bias_of(0)) bias[2] = {bias_of(thread_row()), bias_of(thread_row() + 8)};
    const int key = first_key + thread_column();
    FOVEAL_NO_UNROLL  // which keeps the kernel quick to compile
    for (int first = 0; first < kCount; first += 8) {
      float some[8];
      FOVEAL_UNROLL
      for (int i = 0; i < 8; ++i) some[i] = bias[row_of(i)].at(key + 2 * first + column_of(i));
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) scores[i] = i / 8 * 8 == first ? scores[i] + some[i % 8] : scores[i];
    }
  }
}

template <int kCount, class BiasOf>
FOVEAL_INLINE void add_bias(float (&scores)[kCount], int first_key, BiasOf bias_of) {
  add_bias(scores, first_key, bias_of, BiasLines::of<2 * kCount>(first_key, bias_of));
}

// `shown_from(row, key)` is a word of rules::Pattern. Each of a row's four lanes works out one word for them all.
template <int kCount, class ShownFrom>
FOVEAL_INLINE void hide_by_pattern(float (&scores)[kCount], int first_key, ShownFrom shown_from) {
  static_assert(2 * kCount <= 4 * 32);
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const u32 own_word = shown_from(thread_row() + 8 * row, first_key + ptx::lane() % 4 * 32);
    FOVEAL_UNROLL
    for (int first = 0; first < kCount; first += 16) {
      const u32 word = ptx::shuffle(own_word, ptx::lane() / 4 * 4 + first / 16) >> thread_column();
      FOVEAL_UNROLL
      for (int i = first; i < min(first + 16, kCount); ++i) {
        if (row_of(i) == row) scores[i] = word >> column_of(i - first) & 1 ? scores[i] : -kInfinity;
      }
    }
  }
}

}  // namespace foveal::cuda
