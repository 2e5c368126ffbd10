// A warp's tile of 16 rows, as the tensor cores lay it out in registers. A thread holds parts of two rows, 8 apart: its
// accumulator i is row thread_row() + 8 row_of(i) and column thread_column() + column_of(i).
#pragma once

#include "cuda/device/elements.cuh"
#include "cuda/device/ptx/thread.cuh"
#include "rules/visibility.h"

namespace foveal::cuda {

constexpr int kWarpRows = 16;

constexpr int row_of(int i) { return i / 2 % 2; }
constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
FOVEAL_INLINE int thread_row() { return ptx::lane() / 4; }
FOVEAL_INLINE int thread_column() { return ptx::lane() % 4 * 2; }

// Four lanes share each row.
FOVEAL_INLINE float max_over_row(float x) {
  x = ptx::fmax(x, ptx::shfl_xor(x, 1));
  return ptx::fmax(x, ptx::shfl_xor(x, 2));
}
FOVEAL_INLINE float sum_over_row(float x) {
  x += ptx::shfl_xor(x, 1);
  return x + ptx::shfl_xor(x, 2);
}

template <int kCount>
FOVEAL_INLINE void scale_rows(float (&tile)[kCount], const float (&factor)[2]) {
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) tile[i] *= factor[row_of(i)];
}

template <int kCount>
FOVEAL_INLINE void scale_columns(float (&tile)[kCount], const float* factors) {
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; i += 4) {
    const float2 pair = *reinterpret_cast<const float2*>(factors + thread_column() + column_of(i));
    tile[i] *= pair.x, tile[i + 1] *= pair.y, tile[i + 2] *= pair.x, tile[i + 3] *= pair.y;
  }
}

// The 16 columns from 16 * step on, as the first operand of a 16-bit product.
template <Element kType, int kCount>
FOVEAL_INLINE uint4 as_operand(const float (&tile)[kCount], int step) {
  const auto pair = [&](int i) { return ptx::pack<kType>(tile[8 * step + i], tile[8 * step + i + 1]); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

template <Element kType, int kCount>
FOVEAL_INLINE void to_logits(float (&scores)[kCount], const rules::Features& f, const rules::Problem& p) {
  if (!f.logits) return;
  FOVEAL_UNROLL
  for (float& score : scores) score = rules::logit<Math<kType>>(f, p, score);
}

// Sets the scores outside the band to -infinity, whatever they were. `clear` is what all the warp's rows see, so that
// a tile inside it costs two comparisons.
template <int kCount>
FOVEAL_INLINE void hide_outside_band(float (&scores)[kCount], const rules::Features& f, const rules::Problem& p,
                                     const rules::Band& band, Range clear, int first_row, int first_key) {
  const auto seen = [&](int row) { return band.seen_by(f, p, first_row + thread_row() + 8 * row); };
  const int key = first_key + thread_column();
  if ((f.left_bound || f.ragged) && first_key < clear.begin) {
    const int begin[2] = {seen(0).begin - key, seen(1).begin - key};
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) scores[i] = column_of(i) < begin[row_of(i)] ? -kInfinity : scores[i];
  }
  if (first_key + 2 * kCount > clear.end) {
    const int end[2] = {seen(0).end - key, seen(1).end - key};
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) scores[i] = column_of(i) >= end[row_of(i)] ? -kInfinity : scores[i];
  }
}

}  // namespace foveal::cuda
