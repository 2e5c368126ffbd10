// A warp's two GEMMs: S = Q K^T, and O += P V.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/kernels/portable/shared_tile.cuh"

namespace foveal::cuda::portable {

template <class T>
using QTile = SharedTile<T, T::kVariant.tiling.rows(), T::kDepthBytes>;
template <class T>
using KTile = SharedTile<T, T::kTileKeys, T::kDepthBytes>;
template <class T>
using VTile = SharedTile<T, T::kVariant.v_rows(), T::kVariant.v_row_bytes()>;
template <class T>
using Scores = float[T::kBlocks][T::kTileKeys / 2];
template <class T>
using Output = float[T::kBlocks][T::kChannels / 2];

// A float32 as the sum of two TF32 values, which have 11 bits each.
struct SplitTf32 {
  u32 high, low;

  FOVEAL_INLINE explicit SplitTf32(u32 bits)
      : high((bits + 0x1000) & 0xffffe000), low(ptx::as_bits(ptx::as_float(bits) - ptx::as_float(high))) {}
};

// c[0..3] += a b. In float32 this takes three MMAs, and the running sum stays out of the tensor core, which rounds
// toward zero and would shrink it a little at every step.
template <class T>
FOVEAL_INLINE void multiply_add(float* c, uint4 a, u32 b0, u32 b1) {
  if constexpr (T::kSinglePrecision) {
    const SplitTf32 x(a.x), y(a.y), z(a.z), w(a.w), first(b0), second(b1);
    float product[4] = {};
    ptx::mma<T::kType>(product, {x.low, y.low, z.low, w.low}, {first.high, second.high});
    ptx::mma<T::kType>(product, {x.high, y.high, z.high, w.high}, {first.low, second.low});
    ptx::mma<T::kType>(product, {x.high, y.high, z.high, w.high}, {first.high, second.high});
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) c[i] += product[i];
  } else {
    ptx::mma<T::kQuantized ? Element::kE4M3 : T::kType>(c, a, {b0, b1});
  }
}
template <class T>
FOVEAL_INLINE void multiply_add(int* c, uint4 a, u32 b0, u32 b1) {
  ptx::mma_s8(c, a, {b0, b1});
}

// The warp's rows of Q: in registers if the accumulators leave room, and else read again for each tile.
template <class T>
class Queries {
 public:
  FOVEAL_INLINE Queries(const QTile<T>& tile, int first_row) : tile_(tile), first_row_(first_row) {
    if constexpr (kHeld) {
      FOVEAL_UNROLL
      for (int i = 0; i < T::kBlocks * kSteps; ++i) held_[i] = read(i % T::kBlocks, i / T::kBlocks * kStepBytes);
    }
  }

  FOVEAL_INLINE uint4 operand(int block, int byte) const {
    return kHeld ? held_[byte / kStepBytes * T::kBlocks + block] : read(block, byte);
  }

 private:
  static constexpr int kSteps = T::kDepthBytes / kStepBytes;
  static constexpr bool kHeld =
      !T::kLoopsOverPanels && T::kVariant.accumulators() + 4 * T::kBlocks * kSteps <= T::kVariant.most_accumulators();

  FOVEAL_INLINE uint4 read(int block, int byte) const {
    return tile_.rows_operand(first_row_ + MmaLayout::kRows * block, byte);
  }

  const QTile<T>& tile_;
  int first_row_;
  uint4 held_[kHeld ? T::kBlocks * kSteps : 1];
};

template <class T, class Sums>
FOVEAL_INLINE void gemm_qk_step(Sums& scores, const Queries<T>& queries, const KTile<T>& keys, int byte) {
  uint4 q[T::kBlocks];
  FOVEAL_UNROLL
  for (int block = 0; block < T::kBlocks; ++block) q[block] = queries.operand(block, byte);
  FOVEAL_UNROLL
  for (int key = 0; key < T::kTileKeys; key += 16) {
    const uint4 k = keys.columns_operands(key, byte);
    FOVEAL_UNROLL
    for (int block = 0; block < T::kBlocks; ++block) {
      multiply_add<T>(&scores[block][key / 2], q[block], k.x, k.y);
      multiply_add<T>(&scores[block][key / 2 + 4], q[block], k.z, k.w);
    }
  }
}

template <class T, class Sums>
FOVEAL_INLINE void gemm_qk(Sums& scores, const Queries<T>& queries, const KTile<T>& keys) {
  constexpr int kUnrolledBytes = T::kLoopsOverPanels ? kPanelBytes : T::kDepthBytes;
  FOVEAL_NO_UNROLL
  for (int first = 0; first < T::kDepthBytes; first += kUnrolledBytes) {
    FOVEAL_UNROLL
    for (int byte = 0; byte < kUnrolledBytes; byte += kStepBytes) gemm_qk_step<T>(scores, queries, keys, first + byte);
  }
}

// `operands_at(key, channel)` is V's part of two MMAs.
template <class T, Element kOperand, class OperandsAt>
FOVEAL_INLINE void gemm_pv_16_bit(Output<T>& o, const Scores<T>& weights, OperandsAt operands_at) {
  FOVEAL_UNROLL
  for (int key = 0; key < T::kTileKeys; key += 16) {
    uint4 w[T::kBlocks];
    FOVEAL_UNROLL
    for (int block = 0; block < T::kBlocks; ++block) w[block] = as_operand<kOperand>(weights[block], key / 16);
    FOVEAL_UNROLL
    for (int channel = 0; channel < T::kChannels; channel += 16) {
      const uint4 v = operands_at(key, channel);
      FOVEAL_UNROLL
      for (int block = 0; block < T::kBlocks; ++block) {
        ptx::mma<kOperand>(&o[block][channel / 2], w[block], {v.x, v.y});
        if (channel + 8 < T::kChannels) ptx::mma<kOperand>(&o[block][channel / 2 + 4], w[block], {v.z, v.w});
      }
    }
  }
}

// A thread holds P of two neighbouring keys, where the MMA expects two that lie four apart. The order of
// a sum is free, so the thread reads those two rows of V, and P needs no shuffle.
template <class T>
FOVEAL_INLINE void gemm_pv_32_bit(Output<T>& o, const Scores<T>& weights, const VTile<T>& values, Range channels) {
  FOVEAL_UNROLL
  for (int channel = channels.begin; channel < channels.end; channel += 8) {
    float of_tile[4] = {};  // the running sum would round at every step
    FOVEAL_UNROLL
    for (int key = 0; key < T::kTileKeys; key += 8) {
      const u32 even = values.word(MmaLayout::first_column(), 4 * MmaLayout::row(0), key, 4 * channel);
      const u32 odd = values.word(MmaLayout::first_column() + 1, 4 * MmaLayout::row(0), key, 4 * channel);
      const auto w = [&](int i) { return ptx::as_bits(weights[0][key / 2 + i]); };
      multiply_add<T>(of_tile, {w(0), w(2), w(1), w(3)}, even, odd);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) o[0][channel / 2 + i] += of_tile[i];
  }
}

// The compiler starts all float32 MMAs at once, each in registers of its own. A wide output leaves too few, so a
// branch that is always taken holds back its second half.
template <class T>
FOVEAL_INLINE void gemm_pv(Output<T>& o, const Scores<T>& weights, const VTile<T>& values, const rules::Problem& p) {
  if constexpr (T::kSinglePrecision) {
    static_assert(!T::kSinglePrecision || T::kBlocks == 1);
    constexpr int kMiddle = T::kChannels > 128 ? round_up(T::kChannels / 2, 8) : T::kChannels;
    gemm_pv_32_bit<T>(o, weights, values, {0, kMiddle});
    if (p.v_dim > kMiddle) gemm_pv_32_bit<T>(o, weights, values, {kMiddle, T::kChannels});
  } else {
    gemm_pv_16_bit<T, T::kType>(o, weights,
                                [&](int key, int channel) { return values.transposed_operands(key, 2 * channel); });
  }
}

}  // namespace foveal::cuda::portable
