// A warp's way through the tiles of one piece, with INT8 or E4M3 for Q K and E4M3 for P V.
//
// Tensor cores add up E4M3 products with about 13 bits, so each tile's P V starts from zero and is then added to totals
// in float32. V has 8 more channels of ones, which sum the weights.
#pragma once

#include "cuda/device/softmax_e4m3.cuh"
#include "cuda/kernels/hopper/consumer.cuh"
#include "cuda/kernels/hopper/gemm.cuh"

namespace foveal::cuda::hopper {

// All threads call it, before the CTA's first barrier.
FOVEAL_INLINE void fill_constant_operands() {
  const auto fill = [](void* to, int bytes, u32 four) {
    for (int i = ptx::thread(); i < bytes / 16; i += kVariant.threads())
      static_cast<uint4*>(to)[i] = {four, four, four, four};
  };
  fill(shared().v, sizeof shared().v, 0x38383838);  // ones; the copies leave those of the last 8 channels
  fill(shared().all_255, sizeof shared().all_255, ~0U);
  ptx::fence_proxy_async();
}

template <Element kOperand>
class Attention8 {
 public:
  using Dots = u32[kKeys / 2];

  FOVEAL_INLINE Attention8(Consumer& warp, const Cursor& /*cursor*/) : warp_(warp) {}

  // Weighs the next tile while the tensor cores multiply the weights of this one by V. Rules need registers that
  // this overlap takes, so variants with them leave it to the other warpgroup.
  FOVEAL_INLINE void weigh_next_tile(Cursor& cursor) {
    Dots dots;
    if constexpr (kVariant.overlap > 0) {
      const Stage v = warp_.advance(cursor);
      issue_qk(dots, warp_, cursor);
      warp_.wait_for_values(v);
      warp_.read_key_tile_info(cursor);
      issue_pv(v);
      const Shortcut shortcut = find_shortcut(cursor);
      ptx::wgmma_wait<1>();
      weigh(dots, cursor, shortcut, [&] {
        ptx::wgmma_wait<0>();
        fence_operands(product_);
        warp_.release_values(v);
      });
    } else {
      warp_.wait_for_values(cursor.stage);
      issue_pv(cursor.stage);
      ptx::wgmma_wait<0>();
      end(cursor.stage);
      warp_.advance(cursor);
      issue_qk(dots, warp_, cursor);
      warp_.read_key_tile_info(cursor);
      const Shortcut shortcut = find_shortcut(cursor);
      ptx::wgmma_wait<0>();
      weigh(dots, cursor, shortcut, [] {});
    }
  }

  FOVEAL_INLINE void weigh_first_tile(const Cursor& cursor, Dots& dots) {
    weigh(dots, cursor, find_shortcut(cursor), [] {});
  }

  // dots = Q K^T, plus kBias if they are integers.
  FOVEAL_INLINE static void issue_qk(Dots& dots, const Consumer& warp, const Cursor& cursor) {
    gemm_qk<kVariant.dim>(dots, warp.group(), cursor.q_slot, cursor.stage, [&](u64 q, u64 k, bool add) {
      ptx::wgmma_ss_8_bit<kIntegers ? ptx::Bytes::kSigned : ptx::Bytes::kE4M3>(dots, q, k, add);
    });
    const u64 all_255 = Descriptor::of(shared().all_255, 0).first_rows_repeated();
    FOVEAL_UNROLL
    for (int i = 0; i < kBiasProducts; ++i) ptx::wgmma_ss_8_bit<ptx::Bytes::kUnsigned>(dots, all_255, all_255, true);
    ptx::wgmma_commit();
  }

  // product = P V, once the one before has joined the totals.
  FOVEAL_INLINE void issue_pv(Stage stage) {
    if (kVariant.overlap > 0) collect();
    const auto v = Descriptor::of(shared().v[stage.index], 0);
    FOVEAL_UNROLL
    for (float& sum : product_) ptx::discard_operand(sum);
    ptx::wgmma_fence();
    FOVEAL_UNROLL
    for (int step = 0; step < kKeys / 32; ++step)
      ptx::wgmma_rs_e4m3(product_, weights_[step], v.at(32 * step), step > 0);
    ptx::wgmma_commit();
  }

  // Once P V has arrived.
  FOVEAL_INLINE Rows& end(Stage v) {
    fence_operands(product_);
    warp_.release_values(v);
    find_factors();
    collect();
    return rows_;
  }

 private:
  // One more product, of bytes of 255, makes every integer dot positive. Its bits are then already a float, the
  // subnormal dot * 2^-149, and no score needs a conversion.
  static constexpr bool kIntegers = kOperand == Element::kInt8;
  static constexpr int kBiasProducts = kIntegers ? kVariant.sizes().panels() : 0,
                       kBias = kBiasProducts * 32 * 255 * 255;

  static constexpr int half_of(int i) { return i / (kKeys / 4); }

  // q . k = dot * query * key + shift, for each of the thread's rows and each half of the tile.
  struct Scales {
    float query[2], key[2], shift[2];
  };

  FOVEAL_INLINE Scales read_scales(const Cursor& cursor) const {
    constexpr QuantizedSizes kSizes = kVariant.sizes();
    const auto* queries =
        reinterpret_cast<const float2*>(shared().q[cursor.q_slot][warp_.group()] + kSizes.query_code_bytes());
    const auto* keys = reinterpret_cast<const float2*>(shared().k[cursor.stage.index] + kSizes.key_code_bytes());
    const int row = warp_.first_row_in_group() + thread_row();
    const float2 upper = queries[row], lower = queries[row + 8], key = keys[ptx::lane() % 4];
    return {{upper.x, lower.x}, {key.x, key.y}, {upper.y, lower.y}};
  }

  // In a tile that no rule touches, one FMA takes the bits of a dot to its code.
  struct Shortcut {
    bool exists;
    float slope[2][2], shift[2];  // the slope is in codes for each unit of those bits, read as a float
  };

  FOVEAL_INLINE float codes_per_score() const { return warp_.scale_log2() * kCodesPerPowerOfTwo; }

  // It needs no dot, so it runs while they are under way. Past 2^20 codes that FMA's rounding would show.
  FOVEAL_INLINE Shortcut find_shortcut(const Cursor& cursor) const {
    constexpr float kLargestDot = kIntegers ? kBias : 448.0F * 448 * kVariant.dim;
    constexpr float kQueryGain = kIntegers ? 0x1p75F : 1, kKeyGain = kIntegers ? 0x1p74F : 1;
    constexpr float kSteepest = 0x1p20F * kCodeUnit / kLargestDot * kQueryGain * kKeyGain;
    if (kFeatures.logits) return {};
    const Scales scales = read_scales(cursor);
    const float gain = codes_per_score() * kQueryGain;
    const float query[2] = {scales.query[0] * gain, scales.query[1] * gain};
    const float key[2] = {scales.key[0] * kKeyGain, scales.key[1] * kKeyGain};
    const bool gentle = ptx::fmax(query[0], query[1]) * ptx::fmax(key[0], key[1]) <= kSteepest;
    return {.exists = bool(!ptx::vote_any(!gentle) & !cursor.info.tile.needs_mask & !cursor.at_edge()),
            .slope = {{query[0] * key[0], query[0] * key[1]}, {query[1] * key[0], query[1] * key[1]}},
            .shift = {scales.shift[0], scales.shift[1]}};
  }

  // `free_weights` waits until P V has read the weights of the tile before.
  template <class FreeWeights>
  FOVEAL_INLINE void weigh(Dots& dots, const Cursor& cursor, const Shortcut& shortcut, FreeWeights free_weights) {
    u32 codes[kKeys / 4];
    fence_operands(dots);
    const float2 top =
        shortcut.exists ? encode_dots(codes, dots, cursor, shortcut) : encode_scores(codes, dots, cursor);
    free_weights();
    FOVEAL_UNROLL
    for (int step = 0; step < kKeys / 32; ++step) weights_[step] = codes_as_operand(codes, step);
    fence_operands(weights_);
    update_row_max(rows_.softmax, top, warp_.scale_log2(), rows_.values);
    if (kVariant.overlap > 0) find_factors();  // here, so that no branch or exponential delays the next P V
    weights_top_ = top;
  }

  // Both return the maxima of the thread's rows.
  FOVEAL_INLINE float2 encode_dots(u32 (&codes)[kKeys / 4], const Dots& dots, const Cursor& cursor,
                                   const Shortcut& shortcut) const {
    warp_.release_keys(cursor);
    warp_.request_mask(cursor, cursor.info.next);
    const auto unbiased = [&](int row, int half) {
      return kIntegers ? shortcut.slope[row][half] * -ptx::as_float(kBias) : 0;
    };
    const auto top_of = [&](int row) {
      const auto best = [&](int half) {
        return ptx::fma(ptx::as_float(largest(dots, row, half)), shortcut.slope[row][half], unbiased(row, half));
      };
      return max_over_row(ptx::fmax(best(0), best(1)));
    };
    const float top[2] = {top_of(0), top_of(1)};
    encode(codes, [&](int i) {
      const int row = row_of(i), half = half_of(i);
      return ptx::fma(ptx::as_float(dots[i]), shortcut.slope[row][half], (unbiased(row, half) + kTopCode) - top[row]);
    });
    const float scores_per_code = ptx::rcp(codes_per_score());
    return {ptx::fma(top[0], scores_per_code, shortcut.shift[0]), ptx::fma(top[1], scores_per_code, shortcut.shift[1])};
  }

  FOVEAL_INLINE float2 encode_scores(u32 (&codes)[kKeys / 4], const Dots& dots, const Cursor& cursor) const {
    const Scales scales = read_scales(cursor);
    warp_.release_keys(cursor);
    Scores scores;
    FOVEAL_UNROLL
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] =
          ptx::fma(value_of(dots[i]), scales.query[row_of(i)] * scales.key[half_of(i)], scales.shift[row_of(i)]);
    }
    const Bias bias = warp_.bias_of(cursor);
    warp_.apply_rules(scores, cursor, bias, warp_.linear_biases_of(bias, cursor));
    warp_.hide_edges(scores, cursor);
    const float2 top = subtract_maxima(scores);
    encode(codes, [&](int i) { return ptx::fma(scores[i], codes_per_score(), kTopCode); });
    return top;
  }

  FOVEAL_INLINE static float value_of(u32 dot) { return kIntegers ? float(int(dot) - kBias) : ptx::as_float(dot); }

  // The largest of the 16 dots that share a row and a scale. Only integers have a maximum of three.
  FOVEAL_INLINE static u32 largest(const Dots& dots, int row, int half) {
    const u32* from = dots + half * kKeys / 4 + 2 * row;
    const auto larger = [](u32 a, u32 b) {
      return kIntegers ? max(a, b) : ptx::as_bits(ptx::fmax(ptx::as_float(a), ptx::as_float(b)));
    };
    u32 best = larger(from[0], from[1]);
    FOVEAL_UNROLL
    for (int i = 4; i < kKeys / 4; i += 4) best = larger(larger(best, from[i]), from[i + 1]);
    return best;
  }

  FOVEAL_INLINE void find_factors() {
    factor_[0] = tile_factor(rows_.softmax, 0, weights_top_.x, warp_.scale_log2());
    factor_[1] = tile_factor(rows_.softmax, 1, weights_top_.y, warp_.scale_log2());
  }

  FOVEAL_INLINE void collect() {
    FOVEAL_UNROLL
    for (int i = 0; i < kVariant.v_dim / 2; ++i)
      rows_.values[i] = ptx::fma(product_[i], factor_[row_of(i)], rows_.values[i]);
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {  // each of a row's four lanes has the whole sum
      rows_.softmax.row_sum[row] =
          ptx::fma(product_[kVariant.v_dim / 2 + 2 * row], factor_[row] / 4, rows_.softmax.row_sum[row]);
    }
    fence_operands(rows_.values);
    fence_operands(rows_.softmax.row_sum);
  }

  Consumer& warp_;
  Rows rows_;
  uint4 weights_[kKeys / 32];
  float product_[kVariant.v_dim / 2 + 4] = {};
  float factor_[2] = {};  // of product_
  float2 weights_top_{rules::kNoScore, rules::kNoScore};
};

}  // namespace foveal::cuda::hopper
