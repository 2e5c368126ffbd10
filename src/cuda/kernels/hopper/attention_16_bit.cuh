// The steps of the main loop in float16 or bfloat16, and a warp's state over the key tiles of one work tile.
#pragma once

#include "cuda/kernels/hopper/consumer.cuh"
#include "cuda/kernels/hopper/gemm.cuh"

namespace foveal::cuda::hopper {

// Turns a tile into exponents with a softcap or a linear bias on the way. There is no branch, whatever the tile starts
// from, so that these instructions can fill the gaps between the exponentials.
template <class T>
class FusedExponents {
 public:
  FOVEAL_INLINE explicit FusedExponents(const rules::Problem& p)
      : p_(p), softcap_factor_(rules::softcap_factor(T::kFeatures, p)) {}

  // The tile has been through all the score steps.
  FOVEAL_INLINE void start_from_scores(float2 offsets) {
    from_dots_ = false;
    scale_log2_ = rules::scale_log2(T::kFeatures, p_);
    offsets_[0] = {offsets.x, 0};
    offsets_[1] = {offsets.y, 0};
  }

  // The tile is still q . k, which takes the fewest instructions. The biases are linear.
  FOVEAL_INLINE void start_from_dots(float2 offsets, const LinearBiases& biases) {
    const auto plus = [&](float offset, rules::LinearBias bias) {
      return rules::LinearBias{T::kFeatures.biased() ? ptx::fma(bias.first, kLog2E, offset) : offset,
                               bias.slope * kLog2E};
    };
    from_dots_ = true;
    scale_log2_ = rules::gain(T::kFeatures, p_) * kLog2E;
    offsets_[0] = plus(offsets.x, biases.of_row[0]);
    offsets_[1] = plus(offsets.y, biases.of_row[1]);
  }

  template <int kBegin, int kEnd>
  FOVEAL_INLINE void apply_to(Scores<T>& s) const {
    FOVEAL_UNROLL
    for (int i = kBegin; i < kEnd; ++i) {
      const rules::LinearBias& row = offsets_[MmaLayout::row_of(i)];
      const float offset =
          T::kFeatures.alibi ? ptx::fma(row.slope, float(MmaLayout::column_of(i)), row.first) : row.first;
      if (from_dots_) s[i] = rules::softcapped<Math<T::kType>>(T::kFeatures, softcap_factor_, s[i]);
      s[i] = ptx::fma(s[i], scale_log2_, offset);
    }
  }

 private:
  const rules::Problem& p_;
  float softcap_factor_;
  bool from_dots_ = false;
  float scale_log2_ = 0;
  rules::LinearBias offsets_[2] = {};
};

template <class T>
class Attention16 {
 public:
  using Dots = Scores<T>;

  FOVEAL_INLINE Attention16(Consumer<T>& consumer, const Cursor<T>& cursor)
      : consumer_(consumer),
        scale_log2_(in_register(consumer.scale_log2())),
        bias_(consumer.bias_of(cursor)),
        fused_(consumer.problem()) {}

  FOVEAL_INLINE static void issue_qk(Scores<T>& s, const Consumer<T>& consumer, const Cursor<T>& cursor) {
    gemm_qk<T, 2 * T::kVariant.dim>(s, consumer.warpgroup(), cursor.q_slot, cursor.stage,
                                    [&](u64 q, u64 k, bool add) { ptx::wgmma_ss<T::kType>(s, q, k, add); });
    ptx::wgmma_commit();
  }

  FOVEAL_INLINE void issue_pv(Stage<T> stage) { gemm_pv<T>(rows_.o, p_, T::values(stage)); }

  // Once P V has arrived.
  FOVEAL_INLINE Accumulator<T>& finish_pv(Stage<T> v) {
    fence_operands(rows_.o);
    consumer_.release_values(v);
    return rows_;
  }

  FOVEAL_INLINE void first_softmax(const Cursor<T>& cursor, Scores<T>& s) {
    fence_operands(s);
    consumer_.release_keys(cursor);
    consumer_.apply_scores(s, cursor, bias_, linear_biases(cursor));
    consumer_.hide_edges(s, cursor);
    update_row_max(s);
    rows_.softmax.template to_exponents<0, T::kTileKeys / 2>(s, consumer_.scale_log2(), offsets_);
    rows_.softmax.template exp2<0, T::kTileKeys / 2>(s);
    pack_p(s);
  }

  FOVEAL_INLINE LinearBiases linear_biases(const Cursor<T>& cursor) const {
    return consumer_.linear_biases_of(bias_, cursor);
  }

  // Whether a variant with a fixed row max must take the slow path in this tile.
  FOVEAL_INLINE bool needs_running_max(const Cursor<T>& cursor) const {
    return kFixedRowMax && (cursor.running_max() | rows_.softmax.unfolded);
  }

  // Whether this tile needs the band or the row max. The vote keeps ptxas from moving the test behind the wait for S,
  // where each instruction delays the exponentials.
  FOVEAL_INLINE bool needs_slow_path(const Cursor<T>& cursor, const LinearBiases& biases) const {
    return ptx::vote_any(cursor.at_edge() | (kFixedRowMax && rows_.softmax.unfolded) |
                         (kFuses && (cursor.info.tile.needs_mask | !biases.exist)));
  }

  // Applies the score steps. With a fixed row max, one branch skips the band and the row max, which few tiles need.
  FOVEAL_INLINE Rescale<MmaLayout> mask_and_update_row_max(Scores<T>& s, const Cursor<T>& cursor,
                                                           const LinearBiases& biases, bool slow_path,
                                                           bool running_max) {
    if (!kFuses) consumer_.apply_scores(s, cursor, bias_, biases);
    if (slow_path) {
      if (kFuses) consumer_.apply_scores(s, cursor, bias_, biases);
      consumer_.hide_edges(s, cursor);
      if (running_max) rescale_now(update_row_max(s));
      if (kFuses) fused_.start_from_scores(offsets_);
    } else if (kFuses) {
      fused_.start_from_dots(offsets_, biases);
    }
    return kFixedRowMax ? Rescale<MmaLayout>{} : update_row_max(s);
  }

  // Turns the scores from kBegin up to kEnd into P.
  template <int kBegin, int kEnd>
  FOVEAL_INLINE void exp2(Scores<T>& s) {
    if constexpr (kFuses) {
      fused_.template apply_to<kBegin, kEnd>(s);
    } else {
      rows_.softmax.template to_exponents<kBegin, kEnd>(s, scale_log2_, offsets_);
    }
    rows_.softmax.template exp2<kBegin, kEnd>(s);
  }

  // Keeps the first `count` exponentials ahead of the next wait.
  FOVEAL_INLINE void fence_softmax(Scores<T>& p, int count) {
    fence_operands(p, count);
    fence_operands(rows_.softmax.row_sum);
  }

  FOVEAL_INLINE void pack_p_and_rescale(Scores<T>& p, const Rescale<MmaLayout>& rescale, bool running_max) {
    pack_p(p);
    rescale.apply_to(rows_.o);
    if (kFixedRowMax && T::kType == Element::kFloat16 && (rows_.softmax.outgrows_float16() & !running_max)) shrink(p);
  }

 private:
  static constexpr bool kFixedRowMax = T::kVariant.fixed_max();

  // Most tiles with a softcap or a bias can use FusedExponents. That rounds differently, so the choice must not depend
  // on a mask's summary, which depends on other sequences.
  static constexpr bool kFuses =
      kFixedRowMax && T::kFeatures.logits && T::kFeatures.mask == Element::kNone && !has_summary(T::kFeatures);

  // With pages, ptxas would load the parameter again before every tile's exponentials, which costs 2%.
  FOVEAL_INLINE static float in_register(float x) { return T::kFeatures.paged ? ptx::shfl(x, 0) : x; }

  FOVEAL_INLINE Rescale<MmaLayout> update_row_max(Scores<T>& s) {
    const Rescale<MmaLayout> rescale = rows_.softmax.update_row_max(s, consumer_.scale_log2());
    offsets_ = rows_.softmax.offsets(consumer_.scale_log2());
    return rescale;
  }

  FOVEAL_INLINE void rescale_now(const Rescale<MmaLayout>& rescale) {
    ptx::wgmma_wait<0>();
    fence_operands(rows_.o);
    rescale.apply_to(rows_.o);
    fence_operands(rows_.o);
  }

  // P is still at hand in float32.
  FOVEAL_INLINE void shrink(Scores<T>& p) {
    const Rescale<MmaLayout> rescale = rows_.softmax.shrink(consumer_.scale_log2());
    offsets_ = rows_.softmax.offsets(consumer_.scale_log2());
    rescale.apply_to(rows_.o);
    rescale.apply_to(p);
    pack_p(p);
  }

  FOVEAL_INLINE void pack_p(const Scores<T>& p) {
    FOVEAL_UNROLL
    for (int step = 0; step < T::kTileKeys / 16; ++step) p_[step] = as_operand<T::kType>(p, step);
    fence_operands(p_);
  }

  Consumer<T>& consumer_;
  float scale_log2_;
  Accumulator<T> rows_;
  float2 offsets_{};
  uint4 p_[T::kTileKeys / 16];
  ThreadBias<T::kType> bias_;  // kept, since its loads would hold up the GEMMs of every tile
  FusedExponents<T> fused_;
};

}  // namespace foveal::cuda::hopper
