// A warp's two matrix products: scores = Q K^T, and output += weights V.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/kernels/portable/shared_tile.cuh"

namespace foveal::cuda {

constexpr int kBlocks = kVariant.tiling.blocks, kKeys = kVariant.tiling.keys, kChannels = kVariant.slice_channels();
constexpr bool kQuantized = kVariant.quantized(), kSingle = kElement == Element::kFloat32 && !kQuantized;

// A product takes 32 bytes of each row at a time. A long one is a loop over panels, to keep the code small.
constexpr int kStepBytes = 32;
constexpr bool kLoopsOverPanels = kSingle || (kVariant.dim > 256 && !kQuantized);
constexpr int kDepthBytes = round_up(kVariant.k_row_bytes(), kLoopsOverPanels ? kPanelBytes : kStepBytes);

using QTile = SharedTile<kVariant.tiling.rows(), kDepthBytes>;
using KTile = SharedTile<kKeys, kDepthBytes>;
using VTile = SharedTile<kVariant.v_rows(), kVariant.v_row_bytes()>;
using Scores = float[kBlocks][kKeys / 2];
using Output = float[kBlocks][kChannels / 2];

// A float32 as the sum of two TF32 values, which have 11 bits each.
struct Halves {
  u32 high, low;

  FOVEAL_INLINE explicit Halves(u32 bits)
      : high((bits + 0x1000) & 0xffffe000), low(ptx::as_bits(ptx::as_float(bits) - ptx::as_float(high))) {}
};

// c[0..3] += a b. In float32 it takes three products, and the running sum stays out of the tensor core, which rounds
// toward zero and would shrink it a little at every step.
FOVEAL_INLINE void multiply_add(float* c, uint4 a, u32 b0, u32 b1) {
  if constexpr (kSingle) {
    const Halves x(a.x), y(a.y), z(a.z), w(a.w), first(b0), second(b1);
    float product[4] = {};
    ptx::mma<kElement>(product, {x.low, y.low, z.low, w.low}, {first.high, second.high});
    ptx::mma<kElement>(product, {x.high, y.high, z.high, w.high}, {first.low, second.low});
    ptx::mma<kElement>(product, {x.high, y.high, z.high, w.high}, {first.high, second.high});
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) c[i] += product[i];
  } else {
    ptx::mma<kQuantized ? Element::kE4M3 : kElement>(c, a, {b0, b1});
  }
}
FOVEAL_INLINE void multiply_add(int* c, uint4 a, u32 b0, u32 b1) { ptx::mma_s8(c, a, {b0, b1}); }

// The warp's rows of Q: in registers if the accumulators leave room, and else read again for each tile.
class Queries {
 public:
  FOVEAL_INLINE Queries(const QTile& tile, int first_row) : tile_(tile), first_row_(first_row) {
    if constexpr (kHeld) {
      FOVEAL_UNROLL
      for (int i = 0; i < kBlocks * kSteps; ++i) held_[i] = read(i % kBlocks, i / kBlocks * kStepBytes);
    }
  }

  FOVEAL_INLINE uint4 operand(int block, int byte) const {
    return kHeld ? held_[byte / kStepBytes * kBlocks + block] : read(block, byte);
  }

 private:
  static constexpr int kSteps = kDepthBytes / kStepBytes;
  static constexpr bool kHeld =
      !kLoopsOverPanels && kVariant.accumulators() + 4 * kBlocks * kSteps <= kVariant.most_accumulators();

  FOVEAL_INLINE uint4 read(int block, int byte) const {
    return tile_.rows_operand(first_row_ + kWarpRows * block, byte);
  }

  const QTile& tile_;
  int first_row_;
  uint4 held_[kHeld ? kBlocks * kSteps : 1];
};

template <class Sums>
FOVEAL_INLINE void add_scores(Sums& scores, const Queries& queries, const KTile& keys, int byte) {
  uint4 q[kBlocks];
  FOVEAL_UNROLL
  for (int block = 0; block < kBlocks; ++block) q[block] = queries.operand(block, byte);
  FOVEAL_UNROLL
  for (int key = 0; key < kKeys; key += 16) {
    const uint4 k = keys.columns_operands(key, byte);
    FOVEAL_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      multiply_add(&scores[block][key / 2], q[block], k.x, k.y);
      multiply_add(&scores[block][key / 2 + 4], q[block], k.z, k.w);
    }
  }
}

template <class Sums>
FOVEAL_INLINE void add_scores(Sums& scores, const Queries& queries, const KTile& keys) {
  constexpr int kUnrolledBytes = kLoopsOverPanels ? kPanelBytes : kDepthBytes;
  FOVEAL_NO_UNROLL
  for (int first = 0; first < kDepthBytes; first += kUnrolledBytes) {
    FOVEAL_UNROLL
    for (int byte = 0; byte < kUnrolledBytes; byte += kStepBytes) add_scores(scores, queries, keys, first + byte);
  }
}

// `operands_at(key, channel)` is V's part of two products.
template <Element kType, class OperandsAt>
FOVEAL_INLINE void add_16_bit_values(Output& output, const Scores& weights, OperandsAt operands_at) {
  FOVEAL_UNROLL
  for (int key = 0; key < kKeys; key += 16) {
    uint4 w[kBlocks];
    FOVEAL_UNROLL
    for (int block = 0; block < kBlocks; ++block) w[block] = as_operand<kType>(weights[block], key / 16);
    FOVEAL_UNROLL
    for (int channel = 0; channel < kChannels; channel += 16) {
      const uint4 v = operands_at(key, channel);
      FOVEAL_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        ptx::mma<kType>(&output[block][channel / 2], w[block], {v.x, v.y});
        if (channel + 8 < kChannels) ptx::mma<kType>(&output[block][channel / 2 + 4], w[block], {v.z, v.w});
      }
    }
  }
}

// A thread holds the weights of two neighbouring keys, where the product expects two that lie four apart. The order of
// a sum is free, so it reads those two rows of V and no weight changes hands.
FOVEAL_INLINE void add_32_bit_values(Output& output, const Scores& weights, const VTile& values, Range channels) {
  FOVEAL_UNROLL
  for (int channel = channels.begin; channel < channels.end; channel += 8) {
    float of_tile[4] = {};  // the running sum would round at every step
    FOVEAL_UNROLL
    for (int key = 0; key < kKeys; key += 8) {
      const u32 even = values.word(thread_column(), 4 * thread_row(), key, 4 * channel);
      const u32 odd = values.word(thread_column() + 1, 4 * thread_row(), key, 4 * channel);
      const auto w = [&](int i) { return ptx::as_bits(weights[0][key / 2 + i]); };
      multiply_add(of_tile, {w(0), w(2), w(1), w(3)}, even, odd);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) output[0][channel / 2 + i] += of_tile[i];
  }
}

// The compiler starts all float32 products at once, each in registers of its own. A wide output leaves too few, so a
// branch that is always taken holds back its second half.
FOVEAL_INLINE void add_values(Output& output, const Scores& weights, const VTile& values, const rules::Problem& p) {
  if constexpr (kSingle) {
    static_assert(!kSingle || kBlocks == 1);
    constexpr int kMiddle = kChannels > 128 ? round_up(kChannels / 2, 8) : kChannels;
    add_32_bit_values(output, weights, values, {0, kMiddle});
    if (p.v_dim > kMiddle) add_32_bit_values(output, weights, values, {kMiddle, kChannels});
  } else {
    add_16_bit_values<kElement>(output, weights,
                                [&](int key, int channel) { return values.transposed_operands(key, 2 * channel); });
  }
}

}  // namespace foveal::cuda
