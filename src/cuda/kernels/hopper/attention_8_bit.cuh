// The main loop with INT8 or E4M3 for Q K^T and E4M3 for P V, and a warp's state over the key tiles of one work tile.
//
// Tensor cores add up E4M3 products with about 13 bits, so each tile's P V starts from zero and is then added to O in
// float32. V has 8 more channels of ones, which give the row sum.
#pragma once

#include "cuda/device/softmax_e4m3.cuh"
#include "cuda/kernels/hopper/consumer.cuh"
#include "cuda/kernels/hopper/gemm.cuh"

namespace foveal::cuda::hopper {

// All threads call this, before the CTA's first barrier.
template <class T>
FOVEAL_INLINE void fill_constant_operands() {
  const auto fill = [](void* to, int bytes, u32 four) {
    for (int i = ptx::thread(); i < bytes / 16; i += T::kThreads) static_cast<uint4*>(to)[i] = {four, four, four, four};
  };
  fill(T::shared().v, sizeof T::shared().v, 0x38383838);  // ones; the copies leave those of the last 8 channels
  fill(T::shared().all_255, sizeof T::shared().all_255, ~0U);
  ptx::fence_proxy_async();
}

template <class T>
class Attention8 {
 public:
  using Dots = u32[T::kTileKeys / 2];

  FOVEAL_INLINE Attention8(Consumer<T>& consumer, const Cursor<T>& /*cursor*/) : consumer_(consumer) {}

  FOVEAL_INLINE void first_softmax(const Cursor<T>& cursor, Dots& dots) {
    softmax(dots, cursor, find_fast_path(cursor), [] {});
  }

  // dots = Q K^T, plus kBias if they are integers.
  FOVEAL_INLINE static void issue_qk(Dots& dots, const Consumer<T>& consumer, const Cursor<T>& cursor) {
    gemm_qk<T, T::kVariant.dim>(dots, consumer.warpgroup(), cursor.q_slot, cursor.stage, [&](u64 q, u64 k, bool add) {
      ptx::wgmma_ss_8_bit<kIntegers ? ptx::Bytes::kSigned : ptx::Bytes::kE4M3>(dots, q, k, add);
    });
    const u64 all_255 = Descriptor::of(T::shared().all_255, 0).first_rows_repeated();
    FOVEAL_UNROLL
    for (int i = 0; i < kBiasProducts; ++i) ptx::wgmma_ss_8_bit<ptx::Bytes::kUnsigned>(dots, all_255, all_255, true);
    ptx::wgmma_commit();
  }

  // pv = P V, once the previous pv has been added to O.
  FOVEAL_INLINE void issue_pv(Stage<T> stage) {
    if (T::kVariant.overlap > 0) add_pv_to_o();
    const auto v = Descriptor::of(T::shared().v[stage.index], 0);
    FOVEAL_UNROLL
    for (float& sum : pv_) ptx::discard_operand(sum);
    ptx::wgmma_fence();
    FOVEAL_UNROLL
    for (int step = 0; step < T::kTileKeys / 32; ++step)
      ptx::wgmma_rs_e4m3(pv_, p_[step], v.narrow_at(value_offset(T::kValueDim + 8, 0, 32 * step)), step > 0);
    ptx::wgmma_commit();
  }

  // Once P V has arrived.
  FOVEAL_INLINE Accumulator<T>& finish_pv(Stage<T> v) {
    fence_operands(pv_);
    consumer_.release_values(v);
    find_factors();
    add_pv_to_o();
    return rows_;
  }

  // The key tiles after the first. As in 16 bits, the softmax of tile j runs under P V of tile j - 1. Masks and biases
  // need the registers of that overlap, so variants with them leave it to the other warpgroup.
  FOVEAL_INLINE void mainloop(Cursor<T>& cursor) {
    while (!cursor.at_last_tile()) {
      Dots dots;
      if constexpr (T::kVariant.overlap > 0) {
        const Stage<T> v = consumer_.advance(cursor);
        issue_qk(dots, consumer_, cursor);
        consumer_.wait_for_values(v);
        consumer_.read_key_tile_info(cursor);
        issue_pv(v);
        const FastPath fast = find_fast_path(cursor);
        ptx::wgmma_wait<1>();
        softmax(dots, cursor, fast, [&] {
          ptx::wgmma_wait<0>();
          fence_operands(pv_);
          consumer_.release_values(v);
        });
      } else {
        consumer_.wait_for_values(cursor.stage);
        issue_pv(cursor.stage);
        ptx::wgmma_wait<0>();
        finish_pv(cursor.stage);
        consumer_.advance(cursor);
        issue_qk(dots, consumer_, cursor);
        consumer_.read_key_tile_info(cursor);
        const FastPath fast = find_fast_path(cursor);
        ptx::wgmma_wait<0>();
        softmax(dots, cursor, fast, [] {});
      }
    }
  }

 private:
  // One more product, of bytes of 255, makes every integer dot positive. Its bits are then already a float, the
  // subnormal dot * 2^-149, and no score needs a conversion.
  static constexpr bool kIntegers = T::kFeatures.products == Element::kInt8;
  static constexpr int kBiasProducts = kIntegers ? T::kSizes.panels() : 0, kBias = kBiasProducts * 32 * 255 * 255;

  static constexpr int half_of(int i) { return i / (T::kTileKeys / 4); }

  // q . k = dot * query * key + shift, for each of the thread's rows and each half of the tile.
  struct Scales {
    float query[2], key[2], shift[2];
  };

  FOVEAL_INLINE Scales read_scales(const Cursor<T>& cursor) const {
    const auto* queries = reinterpret_cast<const float2*>(T::shared().q[cursor.q_slot][consumer_.warpgroup()] +
                                                          T::kSizes.query_code_bytes());
    const auto* keys = reinterpret_cast<const float*>(T::shared().k[cursor.stage.index] + T::kSizes.key_code_bytes());
    const int row = consumer_.first_row_in_warpgroup() + MmaLayout::row(0);
    const float2 upper = queries[row], lower = queries[row + 8];
    const auto key = [&](int half) {
      return keys[rules::key_scale_index(half * kHalfKeys + MmaLayout::first_column())];
    };
    return {{upper.x, lower.x}, {key(0), key(1)}, {upper.y, lower.y}};
  }

  // In a tile that needs no score step, one FMA takes the bits of a dot to its code.
  struct FastPath {
    bool exists;
    float slope[2][2], shift[2];  // the slope is in codes for each unit of those bits, read as a float
  };

  FOVEAL_INLINE float codes_per_score() const { return consumer_.scale_log2() * kCodesPerPowerOfTwo; }

  // This needs no dot, so it runs under Q K^T. Past 2^20 codes the FMA's rounding would show.
  FOVEAL_INLINE FastPath find_fast_path(const Cursor<T>& cursor) const {
    constexpr float kLargestDot = kIntegers ? kBias : 448.0F * 448 * T::kVariant.dim;
    constexpr float kQueryGain = kIntegers ? 0x1p75F : 1, kKeyGain = kIntegers ? 0x1p74F : 1;
    constexpr float kSteepest = 0x1p20F * kCodeUnit / kLargestDot * kQueryGain * kKeyGain;
    if (T::kFeatures.logits) return {};
    const Scales scales = read_scales(cursor);
    const float gain = codes_per_score() * kQueryGain;
    const float query[2] = {scales.query[0] * gain, scales.query[1] * gain};
    const float key[2] = {scales.key[0] * kKeyGain, scales.key[1] * kKeyGain};
    const bool gentle = ptx::fmax(query[0], query[1]) * ptx::fmax(key[0], key[1]) <= kSteepest;
    return {.exists = bool(!ptx::vote_any(!gentle) & !cursor.info.tile.needs_mask & !cursor.at_edge()),
            .slope = {{query[0] * key[0], query[0] * key[1]}, {query[1] * key[0], query[1] * key[1]}},
            .shift = {scales.shift[0], scales.shift[1]}};
  }

  // `wait_for_pv` returns once P V has read the P of the tile before.
  template <class WaitForPv>
  FOVEAL_INLINE void softmax(Dots& dots, const Cursor<T>& cursor, const FastPath& fast, WaitForPv wait_for_pv) {
    u32 codes[T::kTileKeys / 4];
    fence_operands(dots);
    const float2 top = fast.exists ? encode_dots(codes, dots, cursor, fast) : encode_scores(codes, dots, cursor);
    wait_for_pv();
    FOVEAL_UNROLL
    for (int step = 0; step < T::kTileKeys / 32; ++step) p_[step] = codes_as_operand(codes, step);
    fence_operands(p_);
    update_row_max(rows_.softmax, top, consumer_.scale_log2(), rows_.o);
    if (T::kVariant.overlap > 0) find_factors();  // here, so that no branch or exponential delays the next P V
    p_max_ = top;
  }

  // Both return the maxima of the thread's rows.
  FOVEAL_INLINE float2 encode_dots(u32 (&codes)[T::kTileKeys / 4], const Dots& dots, const Cursor<T>& cursor,
                                   const FastPath& fast) const {
    consumer_.release_keys(cursor);
    consumer_.request_mask(cursor, cursor.info.next);
    const auto unbiased = [&](int row, int half) {
      return kIntegers ? fast.slope[row][half] * -ptx::as_float(kBias) : 0;
    };
    const auto top_of = [&](int row) {
      const auto best = [&](int half) {
        return ptx::fma(ptx::as_float(largest(dots, row, half)), fast.slope[row][half], unbiased(row, half));
      };
      return reduce_row<MmaLayout>(ptx::fmax(best(0), best(1)), Max{});
    };
    const float top[2] = {top_of(0), top_of(1)};
    encode(codes, [&](int i) {
      const int row = MmaLayout::row_of(i), half = half_of(i);
      return ptx::fma(ptx::as_float(dots[i]), fast.slope[row][half], (unbiased(row, half) + kTopCode) - top[row]);
    });
    const float scores_per_code = ptx::rcp(codes_per_score());
    return {ptx::fma(top[0], scores_per_code, fast.shift[0]), ptx::fma(top[1], scores_per_code, fast.shift[1])};
  }

  FOVEAL_INLINE float2 encode_scores(u32 (&codes)[T::kTileKeys / 4], const Dots& dots, const Cursor<T>& cursor) const {
    const Scales scales = read_scales(cursor);
    consumer_.release_keys(cursor);
    Scores<T> s;
    FOVEAL_UNROLL
    for (int i = 0; i < T::kTileKeys / 2; ++i) {
      s[i] = ptx::fma(value_of(dots[i]), scales.query[MmaLayout::row_of(i)] * scales.key[half_of(i)],
                      scales.shift[MmaLayout::row_of(i)]);
    }
    const ThreadBias<T::kType> bias = consumer_.bias_of(cursor);
    consumer_.apply_scores(s, cursor, bias, consumer_.linear_biases_of(bias, cursor));
    consumer_.hide_edges(s, cursor);
    const float2 top = subtract_maxima(s);
    encode(codes, [&](int i) { return ptx::fma(s[i], codes_per_score(), kTopCode); });
    return top;
  }

  FOVEAL_INLINE static float value_of(u32 dot) { return kIntegers ? float(int(dot) - kBias) : ptx::as_float(dot); }

  // The largest of the 16 dots that share a row and a scale. Only integers have a maximum of three.
  FOVEAL_INLINE static u32 largest(const Dots& dots, int row, int half) {
    const u32* from = dots + half * T::kTileKeys / 4 + 2 * row;
    const auto larger = [](u32 a, u32 b) {
      return kIntegers ? max(a, b) : ptx::as_bits(ptx::fmax(ptx::as_float(a), ptx::as_float(b)));
    };
    u32 best = larger(from[0], from[1]);
    FOVEAL_UNROLL
    for (int i = 4; i < T::kTileKeys / 4; i += 4) best = larger(larger(best, from[i]), from[i + 1]);
    return best;
  }

  FOVEAL_INLINE void find_factors() {
    factor_[0] = tile_factor(rows_.softmax, 0, p_max_.x, consumer_.scale_log2());
    factor_[1] = tile_factor(rows_.softmax, 1, p_max_.y, consumer_.scale_log2());
  }

  FOVEAL_INLINE void add_pv_to_o() {
    FOVEAL_UNROLL
    for (int i = 0; i < T::kValueDim / 2; ++i) rows_.o[i] = ptx::fma(pv_[i], factor_[MmaLayout::row_of(i)], rows_.o[i]);
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {  // each of a row's four lanes has the whole sum
      rows_.softmax.row_sum[row] =
          ptx::fma(pv_[T::kValueDim / 2 + 2 * row], factor_[row] / 4, rows_.softmax.row_sum[row]);
    }
    fence_operands(rows_.o);
    fence_operands(rows_.softmax.row_sum);
  }

  Consumer<T>& consumer_;
  Accumulator<T> rows_;
  uint4 p_[T::kTileKeys / 32];
  float pv_[T::kValueDim / 2 + 4] = {};
  float factor_[2] = {};  // of pv_
  float2 p_max_{rules::kNoScore, rules::kNoScore};
};

}  // namespace foveal::cuda::hopper
