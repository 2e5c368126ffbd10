// A tile's P in E4M3, with no exponential.
//
// The codes are those of rules/eight_bit.h. Each row of a tile gives its maximum the top code, and a factor undoes that
// when the tile's P V is added to O.
#pragma once

#include "cuda/device/softmax.cuh"
#include "rules/eight_bit.h"

namespace foveal::cuda {

// The bits of n * kCodeUnit, in float16, are the integer n. So one conversion rounds two codes.
constexpr float kCodeUnit = 0x1p-24F;
constexpr float kCodesPerPowerOfTwo = rules::kCodesPerPowerOfTwo * kCodeUnit,
                kTopCode = rules::kTopWeightCode * kCodeUnit;
constexpr float kLog2OfLargestE4M3 = 8.80735492F;  // log2(448)

// Two codes to a word. `code_of(i)` is that of score i, in kCodeUnit, before it is rounded.
template <int kPairs, class CodeOf>
FOVEAL_INLINE void encode(u32 (&pairs)[kPairs], CodeOf code_of) {
  FOVEAL_UNROLL
  for (int i = 0; i < kPairs; ++i) pairs[i] = ptx::pack_relu(code_of(2 * i), code_of(2 * i + 1));
}

// Leaves each score measured from its row's maximum, which it returns.
template <int kCount>
FOVEAL_INLINE float2 subtract_maxima(float (&s)[kCount]) {
  float top[2] = {rules::kNoScore, rules::kNoScore};
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) top[MmaLayout::row_of(i)] = ptx::fmax(top[MmaLayout::row_of(i)], s[i]);
  top[0] = reduce_row<MmaLayout>(top[0], Max{});
  top[1] = reduce_row<MmaLayout>(top[1], Max{});
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) s[i] -= top[MmaLayout::row_of(i)];
  return {top[0], top[1]};
}

// The 32 keys from 32 * step on, as the A operand of an 8-bit MMA. They lie in the order of value_column.
template <int kPairs>
FOVEAL_INLINE uint4 codes_as_operand(const u32 (&pairs)[kPairs], int step) {
  const auto four = [&](int i) { return ptx::prmt(pairs[8 * step + i], pairs[8 * step + i + 2], 0x6420); };
  return {four(0), four(1), four(4), four(5)};
}

// Raises the row max for a tile whose rows have these maxima.
template <int kCount>
FOVEAL_INLINE void update_row_max(MmaSoftmax& softmax, float2 top, float scale_log2, float (&o)[kCount]) {
  constexpr float kLag = 32;  // O is float32, and P is relative to the tile
  const bool passed = ptx::fmax(top.x - softmax.row_max[0], top.y - softmax.row_max[1]) * scale_log2 > kLag;
  if (!ptx::vote_any(passed)) return;
  softmax.raise_to({ptx::fmax(top.x, softmax.row_max[0]), ptx::fmax(top.y, softmax.row_max[1])}, scale_log2)
      .apply_to(o);
}

// What a row of a tile's P V is multiplied by as it is added to O.
FOVEAL_INLINE float tile_factor(const MmaSoftmax& softmax, int row, float top, float scale_log2) {
  return ptx::ex2(ptx::fma(top - softmax.row_max[row], scale_log2, -kLog2OfLargestE4M3));
}

}  // namespace foveal::cuda
