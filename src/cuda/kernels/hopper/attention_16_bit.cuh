// A warp's way through the tiles of one piece, in float16 or bfloat16.
#pragma once

#include "cuda/kernels/hopper/consumer.cuh"
#include "cuda/kernels/hopper/gemm.cuh"

namespace foveal::cuda::hopper {

template <Element kOperand>
class Attention16 {
 public:
  using Dots = Scores;

  FOVEAL_INLINE Attention16(Consumer& warp, const Cursor& cursor)
      : warp_(warp),
        scale_log2_(held(warp.scale_log2())),
        bias_(warp.bias_of(cursor)),
        exponents_(kFeatures, warp.problem()) {}

  // Weighs the next tile while the tensor cores multiply the weights of this one by V.
  FOVEAL_INLINE void weigh_next_tile(Cursor& cursor) {
    constexpr int kEarly = kVariant.overlap * kKeys / 64 * 4;
    Scores scores;
    const Stage v = warp_.advance(cursor);
    warp_.ping_pong_sync();
    issue_qk(scores, warp_, cursor);
    warp_.read_key_tile_info(cursor);
    const LinearBiases lines = warp_.linear_biases_of(bias_, cursor);
    warp_.wait_for_values(v);
    issue_pv(v);

    ptx::wgmma_wait<1>();
    warp_.ping_pong_arrive();
    fence_operands(scores);
    warp_.release_keys(cursor);
    const bool needs_running_max = kVariant.fixed_max() && (cursor.running_max | rows_.softmax.far);
    const Rescale rescale = prepare(scores, cursor, lines, needs_running_max);
    weigh<0, kEarly>(scores);
    fence_operands(scores, kEarly);
    fence_operands(rows_.softmax.row_sum);

    warp_.wait_for_values(v);  // without a loop here, ptxas lifts the next wait above the weights
    ptx::wgmma_wait<0>();
    end(v);
    weigh<kEarly, kKeys / 2>(scores);
    pack_weights(scores);
    rescale.apply_to(rows_.values);
    if (kMayOutgrow && (rows_.softmax.outgrows_float16() & !needs_running_max)) shrink(scores);
  }

  FOVEAL_INLINE void weigh_first_tile(const Cursor& cursor, Scores& scores) {
    fence_operands(scores);
    warp_.release_keys(cursor);
    warp_.apply_rules(scores, cursor, bias_, warp_.linear_biases_of(bias_, cursor));
    warp_.hide_edges(scores, cursor);
    update_row_max(scores);
    rows_.softmax.weigh<0, kKeys / 2>(scores, warp_.scale_log2(), offsets_);
    pack_weights(scores);
  }

  // scores = Q K^T
  FOVEAL_INLINE static void issue_qk(Scores& scores, const Consumer& warp, const Cursor& cursor) {
    gemm_qk<2 * kVariant.dim>(scores, warp.group(), cursor.q_slot, cursor.stage,
                              [&](u64 q, u64 k, bool add) { ptx::wgmma_ss<kOperand>(scores, q, k, add); });
    ptx::wgmma_commit();
  }

  // values += P V
  FOVEAL_INLINE void issue_pv(Stage stage) {
    const auto v = Descriptor::of(shared().v[stage.index], kKeyPanelBytes);
    ptx::wgmma_fence();
    FOVEAL_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) {
      ptx::wgmma_rs<kOperand>(rows_.values, weights_[step], v.at(step * 16 * kPanelRowBytes), true);
    }
    ptx::wgmma_commit();
  }

  // Once P V has arrived.
  FOVEAL_INLINE Rows& end(Stage v) {
    fence_operands(rows_.values);
    warp_.release_values(v);
    return rows_;
  }

 private:
  // Most tiles of a softcap or a bias can go from q . k to exponents at once. That rounds differently, so it must not
  // depend on a summary, which depends on other sequences.
  static constexpr bool kShortcut =
      kVariant.fixed_max() && kFeatures.logits && kFeatures.mask == Element::kNone && !has_summary(kFeatures);

  static constexpr bool kMayOutgrow = kVariant.fixed_max() && kOperand == Element::kFloat16;

  // Keeps a parameter in a register. With pages ptxas would load it again before every tile's exponentials, for 2%.
  FOVEAL_INLINE static float held(float x) { return kFeatures.paged ? ptx::shfl(x, 0) : x; }

  // Applies the rules, and lets the references follow if they must. One branch passes over what most tiles do not need.
  FOVEAL_INLINE Rescale prepare(Scores& scores, const Cursor& cursor, const LinearBiases& lines,
                                bool needs_running_max) {
    if (!kShortcut) warp_.apply_rules(scores, cursor, bias_, lines);
    if (cursor.at_edge() | needs_running_max | (kShortcut && (cursor.info.tile.needs_mask | !lines.exist))) {
      if (kShortcut) warp_.apply_rules(scores, cursor, bias_, lines);
      warp_.hide_edges(scores, cursor);
      if (needs_running_max) rescale_now(update_row_max(scores));
      if (kShortcut) exponents_.start_from_scores(offsets_);
    } else if (kShortcut) {
      exponents_.start_from_dots(offsets_, lines);
    }
    return kVariant.fixed_max() ? Rescale{} : update_row_max(scores);
  }

  FOVEAL_INLINE Rescale update_row_max(Scores& scores) {
    const Rescale rescale = rows_.softmax.update_row_max(scores, warp_.scale_log2());
    offsets_ = rows_.softmax.offsets(warp_.scale_log2());
    return rescale;
  }

  FOVEAL_INLINE void rescale_now(const Rescale& rescale) {
    ptx::wgmma_wait<0>();
    fence_operands(rows_.values);
    rescale.apply_to(rows_.values);
    fence_operands(rows_.values);
  }

  // The weights are still at hand in float32.
  FOVEAL_INLINE void shrink(Scores& weights) {
    const Rescale rescale = rows_.softmax.shrink(warp_.scale_log2());
    offsets_ = rows_.softmax.offsets(warp_.scale_log2());
    rescale.apply_to(rows_.values);
    rescale.apply_to(weights);
    pack_weights(weights);
  }

  template <int kBegin, int kEnd>
  FOVEAL_INLINE void weigh(Scores& scores) {
    if constexpr (kShortcut) {
      exponents_.template apply_to<kBegin, kEnd>(scores);
    } else {
      Softmax::to_exponents<kBegin, kEnd>(scores, scale_log2_, offsets_);
    }
    rows_.softmax.exponentiate<kBegin, kEnd>(scores);
  }

  FOVEAL_INLINE void pack_weights(const Scores& scores) {
    FOVEAL_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) weights_[step] = as_operand<kOperand>(scores, step);
    fence_operands(weights_);
  }

  Consumer& warp_;
  float scale_log2_;
  Rows rows_;
  float2 offsets_{};
  uint4 weights_[kKeys / 16];
  Bias bias_;                      // kept, since its loads would hold up the products of every tile
  Exponents<kOperand> exponents_;  // with kShortcut
};

}  // namespace foveal::cuda::hopper
