// Fragment layouts: which elements of a warp's tile of S or O each thread holds. A row is a query, and a column a key
// or a channel.
//
// In every layout a thread holds parts of two rows. Its accumulator i is in row `row(row_of(i))` of the tile, and in
// column `first_column() + column_of(i)`. The kRowLanes lanes that share a row lie kRowLaneStride apart.
#pragma once

#include "cuda/device/elements.cuh"
#include "cuda/device/ptx/thread.cuh"

namespace foveal::cuda {

// The accumulators of mma.sync and wgmma, with queries along M: S = Q K^T.
struct MmaLayout {
  static constexpr int kRows = 16, kRowLanes = 4, kRowLaneStride = 1;

  static constexpr int row_of(int i) { return i / 2 % 2; }
  static constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
  FOVEAL_INLINE static int row(int own) { return ptx::lane() / 4 + 8 * own; }
  FOVEAL_INLINE static int first_column() { return ptx::lane() % 4 * 2; }
};

// Those of mma.sync with queries along N, which wastes less on few queries: S^T = K Q^T.
struct TransposedMmaLayout {
  static constexpr int kRows = 8, kRowLanes = 8, kRowLaneStride = 4;

  static constexpr int row_of(int i) { return i % 2; }
  static constexpr int column_of(int i) { return i / 2 * 8; }
  FOVEAL_INLINE static int row(int own) { return 2 * (ptx::lane() % 4) + own; }
  FOVEAL_INLINE static int first_column() { return ptx::lane() / 4; }
};

// Reduces over the lanes whose numbers differ in the bits from kFirst up to kEnd. All get the same result.
template <int kFirst, int kEnd, class Combine>
FOVEAL_INLINE float reduce_lanes(float x, Combine combine) {
  FOVEAL_UNROLL
  for (int bit = kFirst; bit < kEnd; bit *= 2) x = combine(x, ptx::shfl_xor(x, bit));
  return x;
}

struct Sum {
  FOVEAL_INLINE float operator()(float a, float b) const { return a + b; }
};
struct Max {  // ignores a NaN
  FOVEAL_INLINE float operator()(float a, float b) const { return ptx::fmax(a, b); }
};

template <class Layout, class Combine>
FOVEAL_INLINE float reduce_row(float x, Combine combine) {
  return reduce_lanes<Layout::kRowLaneStride, Layout::kRowLaneStride * Layout::kRowLanes>(x, combine);
}

template <class Layout, int kCount>
FOVEAL_INLINE void scale_rows(float (&tile)[kCount], const float (&factor)[2]) {
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) tile[i] *= factor[Layout::row_of(i)];
}

// The rest is for MmaLayout.

template <int kCount>
FOVEAL_INLINE void scale_columns(float (&tile)[kCount], const float* factors) {
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; i += 4) {
    const float2 pair = *reinterpret_cast<const float2*>(factors + MmaLayout::first_column() + MmaLayout::column_of(i));
    tile[i] *= pair.x, tile[i + 1] *= pair.y, tile[i + 2] *= pair.x, tile[i + 3] *= pair.y;
  }
}

// The 16 columns from 16 * step on, as the A operand of a 16-bit MMA.
template <Element kType, int kCount>
FOVEAL_INLINE uint4 as_operand(const float (&tile)[kCount], int step) {
  const auto pair = [&](int i) { return ptx::pack<kType>(tile[8 * step + i], tile[8 * step + i + 1]); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

}  // namespace foveal::cuda
