// A warp's two GEMMs on the operands of cuda/device/quantized_operands.h. A tile here is a part of one there.
#pragma once

#include "cuda/device/softmax_e4m3.cuh"
#include "cuda/kernels/portable/gemm.cuh"
#include "cuda/kernels/portable/scheduler.cuh"

namespace foveal::cuda::portable {

// The codes and scales of a CTA's rows and of their keys.
template <class T>
class QuantizedOperands {
 public:
  FOVEAL_INLINE QuantizedOperands(const Params& params, const WorkTile<T>& work) : work_(work) {
    if (!T::kQuantized) return;
    const Quantized& all = params.quantized;
    const i64 first_tile = all.first_tile(T::kFeatures, params.problem, work.sequence);
    queries_ = all.queries(work.heads.begin, all.first_block(work.sequence));
    keys_ = all.keys(work.kv_head, first_tile);
    values_ = all.values(work.kv_head, first_tile);
  }

  FOVEAL_INLINE void request_queries(QTile<T>& to) const {
    to.request_chunks([&](int row, int byte) {
      return block_of(row) + code_offset(kQuantizedRows, (work_.tokens.begin + row) % kQuantizedRows, byte);
    });
  }

  // V's rows past the last channel repeat it.
  FOVEAL_INLINE void request_keys(KTile<T>& k, VTile<T>& v, int tile) const {
    if (tile < 0) return;
    const u32 key = first_key_in_whole(tile);
    const char *keys = keys_of(tile), *values = values_ + i64{whole_of(tile)} * T::kSizes.value_bytes();
    k.request_chunks(
        [&](int row, int byte) { return keys + key * kPanelBytes + code_offset(kQuantizedKeys, row, byte); });
    v.request_chunks([&](int row, int byte) {
      const int channel = min(work_.channels.begin + row, T::kSizes.value_rows() - 1);
      return values + value_offset(T::kSizes.value_rows(), channel, key * T::kSizes.value_element_bytes + byte);
    });
  }

  FOVEAL_INLINE void read_row_scales(int first_row) {
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * T::kBlocks; ++i) {
      const int row = first_row + MmaLayout::row(i);
      const auto* scales = reinterpret_cast<const RowScales*>(block_of(row) + T::kSizes.query_code_bytes());
      row_scales_[i / 2][i % 2] = scales[(work_.tokens.begin + row) % kQuantizedRows];
    }
  }

  // S = Q K^T. Integers are added to the bits of a float whose last place is 1, which saves their conversion.
  FOVEAL_INLINE void gemm_qk_and_scale(Scores<T>& scores, const Queries<T>& queries, const KTile<T>& k,
                                       int tile) const {
    const auto* key_scales = reinterpret_cast<const float*>(keys_of(tile) + T::kSizes.key_code_bytes());
    const float key_scale = key_scales[rules::key_scale_index(first_key_in_whole(tile) + MmaLayout::first_column())];
    if constexpr (T::kVariant.codes == Element::kInt8) {
      constexpr float kAnchor = T::kVariant.dim * 127 * 127 < 1 << 22 ? 0x1.8p23F : 0;
      int dots[T::kBlocks][T::kTileKeys / 2];
      for_each_score([&](int block, int i) { dots[block][i] = __builtin_bit_cast(int, kAnchor); });
      gemm_qk<T>(dots, queries, k);
      for_each_score([&](int block, int i) {
        scores[block][i] = kAnchor > 0 ? ptx::as_float(dots[block][i]) - kAnchor : float(dots[block][i]);
      });
    } else {
      gemm_qk<T>(scores, queries, k);
    }
    for_each_score([&](int block, int i) {
      const RowScales& row = row_scales_[block][MmaLayout::row_of(i)];
      scores[block][i] = ptx::fma(scores[block][i], row.scale * key_scale, row.shift);
    });
  }

 private:
  template <class Visit>
  FOVEAL_INLINE static void for_each_score(Visit visit) {
    FOVEAL_UNROLL
    for (int i = 0; i < T::kBlocks * T::kTileKeys / 2; ++i) visit(i / (T::kTileKeys / 2), i % (T::kTileKeys / 2));
  }

  FOVEAL_INLINE static int whole_of(int tile) { return quotient(tile, kQuantizedKeys / T::kTileKeys); }
  FOVEAL_INLINE static u32 first_key_in_whole(int tile) { return u32(tile) * T::kTileKeys % kQuantizedKeys; }
  FOVEAL_INLINE const char* keys_of(int tile) const { return keys_ + i64{whole_of(tile)} * T::kSizes.key_pitch(); }

  // Rows past the last query get the last block.
  FOVEAL_INLINE const char* block_of(int row) const {
    const int token = min(work_.tokens.begin + row, work_.tokens.end - 1);
    return queries_ + i64{quotient(token, kQuantizedRows)} * T::kSizes.query_bytes();
  }

  const WorkTile<T>& work_;
  const char *queries_, *keys_, *values_;  // where token 0 is, or would be
  RowScales row_scales_[T::kBlocks][2];
};

// O += P V, on a GPU with no FP8.
template <class T>
FOVEAL_INLINE void gemm_pv_float16(Output<T>& o, const Scores<T>& weights, const VTile<T>& values) {
  gemm_pv_16_bit<T, Element::kFloat16>(o, weights,
                                       [&](int key, int channel) { return values.columns_operands(channel, 2 * key); });
}

// A block's P in E4M3, and what its product with V is multiplied by.
template <class T>
struct E4m3Probabilities {
  static constexpr int kSteps = ceil_div(T::kTileKeys, 32);

  uint4 operands[kSteps];
  float factor[2];

  // sums[0..3] += factor * (P b), where b(step) has 32 keys. The tensor cores' own sums are too coarse to keep.
  template <class Operand>
  FOVEAL_INLINE void add_product(float* sums, Operand b) const {
    float product[4] = {};
    FOVEAL_UNROLL
    for (int step = 0; step < kSteps; ++step) ptx::mma<Element::kE4M3>(product, operands[step], b(step));
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = ptx::fma(product[i], factor[MmaLayout::row_of(i)], sums[i]);
  }

  // Also brings the softmax and O up to date.
  FOVEAL_INLINE static E4m3Probabilities of(float (&scores)[T::kTileKeys / 2], MmaSoftmax& softmax,
                                            float (&o)[T::kChannels / 2], float scale_log2) {
    const float2 top = subtract_maxima(scores);
    update_row_max(softmax, top, scale_log2, o);
    u32 codes[T::kTileKeys / 4];
    encode(codes, [&](int i) { return ptx::fma(scores[i], scale_log2 * kCodesPerPowerOfTwo, kTopCode); });
    E4m3Probabilities weights{
        .operands = {},
        .factor = {tile_factor(softmax, 0, top.x, scale_log2), tile_factor(softmax, 1, top.y, scale_log2)}};
    FOVEAL_UNROLL
    for (int step = 0; step < T::kTileKeys / 32; ++step) weights.operands[step] = codes_as_operand(codes, step);

    // Each of a row's four lanes gets a quarter of its sum.
    constexpr u32 kQuarters = 0x28282828;
    float sums[4] = {softmax.row_sum[0], 0, softmax.row_sum[1], 0};
    weights.add_product(sums, [](int) { return uint2{kQuarters, kQuarters}; });
    softmax.row_sum[0] = sums[0], softmax.row_sum[1] = sums[2];
    return weights;
  }
};

template <class T>
FOVEAL_INLINE void gemm_pv_e4m3(Output<T>& o, const E4m3Probabilities<T> (&weights)[T::kBlocks],
                                const VTile<T>& values) {
  FOVEAL_UNROLL
  for (int channel = 0; channel < T::kChannels; channel += 16) {
    uint4 v[E4m3Probabilities<T>::kSteps];
    FOVEAL_UNROLL
    for (int step = 0; step < E4m3Probabilities<T>::kSteps; ++step)
      v[step] = values.columns_operands(channel, 32 * step);
    FOVEAL_UNROLL
    for (int block = 0; block < T::kBlocks; ++block) {
      float* sums = &o[block][channel / 2];
      weights[block].add_product(sums, [&](int step) { return uint2{v[step].x, v[step].y}; });
      if (channel + 8 < T::kChannels)
        weights[block].add_product(sums + 4, [&](int step) { return uint2{v[step].z, v[step].w}; });
    }
  }
}

}  // namespace foveal::cuda::portable
