// A warp's two products on the operands of cuda/device/quantized_operands.h. A tile here is a part of one there.
#pragma once

#include "cuda/device/softmax_e4m3.cuh"
#include "cuda/kernels/portable/gemm.cuh"
#include "cuda/kernels/portable/scheduler.cuh"

namespace foveal::cuda {

constexpr QuantizedSizes kSizes{kVariant.dim, kVariant.v_dim, rules::bytes_of(kVariant.values)};

// The codes and scales of a CTA's rows and of their keys.
class QuantizedOperands {
 public:
  FOVEAL_INLINE QuantizedOperands(const PortableParams& params, const Work& work) : work_(work) {
    if (!kQuantized) return;
    const Quantized& all = params.quantized;
    const i64 first_tile = all.first_tile(kFeatures, params.problem, work.sequence);
    queries_ = all.queries(work.heads.begin, all.first_block(work.sequence));
    keys_ = all.keys(work.kv_head, first_tile);
    values_ = all.values(work.kv_head, first_tile);
  }

  FOVEAL_INLINE void request_queries(QTile& to) const {
    to.request_chunks([&](int row, int byte) {
      return block_of(row) + code_offset(kQuantizedRows, (work_.tokens.begin + row) % kQuantizedRows, byte);
    });
  }

  // V's rows past the last channel repeat it.
  FOVEAL_INLINE void request_keys(KTile& k, VTile& v, int tile) const {
    if (tile < 0) return;
    const u32 key = first_key_in_whole(tile);
    const char *keys = keys_of(tile), *values = values_ + i64{whole_of(tile)} * kSizes.value_bytes();
    k.request_chunks(
        [&](int row, int byte) { return keys + key * kPanelBytes + code_offset(kQuantizedKeys, row, byte); });
    v.request_chunks([&](int row, int byte) {
      const int channel = min(work_.channels.begin + row, kSizes.value_rows() - 1);
      return values + code_offset(kSizes.value_rows(), channel, key * kSizes.value_element_bytes + byte);
    });
  }

  FOVEAL_INLINE void read_row_scales(int first_row) {
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int row = first_row + 8 * i + thread_row();
      const auto* scales = reinterpret_cast<const RowScales*>(block_of(row) + kSizes.query_code_bytes());
      row_scales_[i / 2][i % 2] = scales[(work_.tokens.begin + row) % kQuantizedRows];
    }
  }

  // scores = Q K^T. Integers are added to the bits of a float whose last place is 1, which saves their conversion.
  FOVEAL_INLINE void find_scores(Scores& scores, const Queries& queries, const KTile& k, int tile) const {
    const auto* key_scales = reinterpret_cast<const float*>(keys_of(tile) + kSizes.key_code_bytes());
    const float key_scale = key_scales[rules::key_scale_index(first_key_in_whole(tile) + thread_column())];
    if constexpr (kVariant.codes == Element::kInt8) {
      constexpr float kAnchor = kVariant.dim * 127 * 127 < 1 << 22 ? 0x1.8p23F : 0;
      int dots[kBlocks][kKeys / 2];
      for_each_score([&](int block, int i) { dots[block][i] = __builtin_bit_cast(int, kAnchor); });
      add_scores(dots, queries, k);
      for_each_score([&](int block, int i) {
        scores[block][i] = kAnchor > 0 ? ptx::as_float(dots[block][i]) - kAnchor : float(dots[block][i]);
      });
    } else {
      add_scores(scores, queries, k);
    }
    for_each_score([&](int block, int i) {
      const RowScales& row = row_scales_[block][row_of(i)];
      scores[block][i] = ptx::fma(scores[block][i], row.scale * key_scale, row.shift);
    });
  }

 private:
  template <class Visit>
  FOVEAL_INLINE static void for_each_score(Visit visit) {
    FOVEAL_UNROLL
    for (int i = 0; i < kBlocks * kKeys / 2; ++i) visit(i / (kKeys / 2), i % (kKeys / 2));
  }

  FOVEAL_INLINE static int whole_of(int tile) { return quotient(tile, kQuantizedKeys / kKeys); }
  FOVEAL_INLINE static u32 first_key_in_whole(int tile) { return u32(tile) * kKeys % kQuantizedKeys; }
  FOVEAL_INLINE const char* keys_of(int tile) const { return keys_ + i64{whole_of(tile)} * kSizes.key_pitch(); }

  // Rows past the last query get the last block.
  FOVEAL_INLINE const char* block_of(int row) const {
    const int token = min(work_.tokens.begin + row, work_.tokens.end - 1);
    return queries_ + i64{quotient(token, kQuantizedRows)} * kSizes.query_bytes();
  }

  const Work& work_;
  const char *queries_, *keys_, *values_;  // where token 0 is, or would be
  RowScales row_scales_[kBlocks][2];
};

// output += weights V, on a GPU with no FP8.
FOVEAL_INLINE void add_float16_values(Output& output, const Scores& weights, const VTile& values) {
  add_16_bit_values<Element::kFloat16>(output, weights,
                                       [&](int key, int channel) { return values.columns_operands(channel, 2 * key); });
}

// The weights of a block in E4M3, and what their product with V is multiplied by.
struct CodedWeights {
  static constexpr int kSteps = ceil_div(kKeys, 32);

  uint4 operands[kSteps];
  float factor[2];

  // sums[0..3] += factor * (weights b), where b(step) has 32 keys. The tensor cores' own sums are too coarse to keep.
  template <class Operand>
  FOVEAL_INLINE void add_product(float* sums, Operand b) const {
    float product[4] = {};
    FOVEAL_UNROLL
    for (int step = 0; step < kSteps; ++step) ptx::mma<Element::kE4M3>(product, operands[step], b(step));
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = ptx::fma(product[i], factor[row_of(i)], sums[i]);
  }

  // Also brings the softmax and the output up to date.
  FOVEAL_INLINE static CodedWeights of(float (&scores)[kKeys / 2], Softmax& softmax, float (&output)[kChannels / 2],
                                       float scale_log2) {
    const float2 top = subtract_maxima(scores);
    update_row_max(softmax, top, scale_log2, output);
    u32 codes[kKeys / 4];
    encode(codes, [&](int i) { return ptx::fma(scores[i], scale_log2 * kCodesPerPowerOfTwo, kTopCode); });
    CodedWeights weights{
        .operands = {},
        .factor = {tile_factor(softmax, 0, top.x, scale_log2), tile_factor(softmax, 1, top.y, scale_log2)}};
    FOVEAL_UNROLL
    for (int step = 0; step < kKeys / 32; ++step) weights.operands[step] = codes_as_operand(codes, step);

    // Each of a row's four lanes gets a quarter of its sum.
    constexpr u32 kQuarters = 0x28282828;
    float sums[4] = {softmax.row_sum[0], 0, softmax.row_sum[1], 0};
    weights.add_product(sums, [](int) { return uint2{kQuarters, kQuarters}; });
    softmax.row_sum[0] = sums[0], softmax.row_sum[1] = sums[2];
    return weights;
  }
};

FOVEAL_INLINE void add_e4m3_values(Output& output, const CodedWeights (&weights)[kBlocks], const VTile& values) {
  FOVEAL_UNROLL
  for (int channel = 0; channel < kChannels; channel += 16) {
    uint4 v[CodedWeights::kSteps];
    FOVEAL_UNROLL
    for (int step = 0; step < CodedWeights::kSteps; ++step) v[step] = values.columns_operands(channel, 32 * step);
    FOVEAL_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      float* sums = &output[block][channel / 2];
      weights[block].add_product(sums, [&](int step) { return uint2{v[step].x, v[step].y}; });
      if (channel + 8 < kChannels)
        weights[block].add_product(sums + 4, [&](int step) { return uint2{v[step].z, v[step].w}; });
    }
  }
}

}  // namespace foveal::cuda
