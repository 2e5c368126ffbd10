// A warp's way through the tiles of one piece, in float16 or bfloat16.
#pragma once

#include "cuda/kernels/hopper/products.cuh"
#include "cuda/kernels/hopper/warp.cuh"

namespace foveal::cuda::hopper {

template <Element kOperand>
class Steps16 {
 public:
  using Dots = Scores;

  FOVEAL_INLINE Steps16(Warp& warp, const Task& task)
      : warp_(warp), octaves_(held(warp.octaves())), bias_(warp.bias_of(task)), exponents_(kFeatures, warp.problem()) {}

  // Weighs the next tile while the tensor cores multiply the weights of this one by V.
  FOVEAL_INLINE void weigh_next_tile(Task& task) {
    constexpr int kEarly = kVariant.overlap * kKeys / 64 * 4;
    Scores scores;
    const Stage v = warp_.advance(task);
    warp_.take_turn();
    issue_dots(scores, warp_, task);
    warp_.read_note(task);
    const BiasLines lines = warp_.lines_of(bias_, task);
    warp_.wait_for_values(v);
    issue_values(v);

    ptx::wait_products<1>();
    warp_.pass_turn();
    pin(scores);
    warp_.release_keys(task);
    const bool loses_hope = kVariant.hopeful() && (task.careful | rows_.softmax.far);
    const Rescale rescale = prepare(scores, task, lines, loses_hope);
    weigh<0, kEarly>(scores);
    pin(scores, kEarly);
    pin(rows_.softmax.sum);

    warp_.wait_for_values(v);  // without a loop here, ptxas lifts the next wait above the weights
    ptx::wait_products<0>();
    end(v);
    weigh<kEarly, kKeys / 2>(scores);
    pack_weights(scores);
    rescale.apply_to(rows_.values);
    if (kMayOutgrow && (rows_.softmax.outgrows_float16() & !loses_hope)) shrink(scores);
  }

  FOVEAL_INLINE void weigh_first_tile(const Task& task, Scores& scores) {
    pin(scores);
    warp_.release_keys(task);
    warp_.apply_rules(scores, task, bias_, warp_.lines_of(bias_, task));
    warp_.hide_edges(scores, task);
    follow(scores);
    rows_.softmax.weigh<0, kKeys / 2>(scores, warp_.octaves(), offsets_);
    pack_weights(scores);
  }

  // scores = Q K^T
  FOVEAL_INLINE static void issue_dots(Scores& scores, const Warp& warp, const Task& task) {
    multiply_heads<2 * kVariant.dim>(scores, warp.group(), task.q_slot, task.stage, [&](u64 q, u64 k, bool add) {
      ptx::multiply_transposed<kOperand>(scores, q, k, add);
    });
    ptx::commit_products();
  }

  // values += P V
  FOVEAL_INLINE void issue_values(Stage stage) {
    const auto v = Descriptor::of(shared().v[stage.index], kKeyPanelBytes);
    ptx::begin_products();
    FOVEAL_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) {
      ptx::multiply<kOperand>(rows_.values, weights_[step], v.at(step * 16 * kPanelRowBytes), true);
    }
    ptx::commit_products();
  }

  // Once P V has arrived.
  FOVEAL_INLINE Rows& end(Stage v) {
    pin(rows_.values);
    warp_.release_values(v);
    return rows_;
  }

 private:
  // Most tiles of a softcap or a bias can go from q . k to exponents at once. That rounds differently, so it must not
  // depend on a summary, which depends on other sequences.
  static constexpr bool kShortcut =
      kVariant.hopeful() && kFeatures.logits && kFeatures.mask == Element::kNone && !has_summary(kFeatures);

  static constexpr bool kMayOutgrow = kVariant.hopeful() && kOperand == Element::kFloat16;

  // Keeps a parameter in a register. With pages ptxas would load it again before every tile's exponentials, for 2%.
  FOVEAL_INLINE static float held(float x) { return kFeatures.paged ? ptx::shuffle(x, 0) : x; }

  // Applies the rules, and lets the references follow if they must. One branch passes over what most tiles do not need.
  FOVEAL_INLINE Rescale prepare(Scores& scores, const Task& task, const BiasLines& lines, bool loses_hope) {
    if (!kShortcut) warp_.apply_rules(scores, task, bias_, lines);
    if (task.at_edge() | loses_hope | (kShortcut && (task.note.tile.mixed | !lines.exist))) {
      if (kShortcut) warp_.apply_rules(scores, task, bias_, lines);
      warp_.hide_edges(scores, task);
      if (loses_hope) rescale_now(follow(scores));
      if (kShortcut) exponents_.start_from_scores(offsets_);
    } else if (kShortcut) {
      exponents_.start_from_dots(offsets_, lines);
    }
    return kVariant.hopeful() ? Rescale{} : follow(scores);
  }

  FOVEAL_INLINE Rescale follow(Scores& scores) {
    const Rescale rescale = rows_.softmax.follow(scores, warp_.octaves());
    offsets_ = rows_.softmax.offsets(warp_.octaves());
    return rescale;
  }

  FOVEAL_INLINE void rescale_now(const Rescale& rescale) {
    ptx::wait_products<0>();
    pin(rows_.values);
    rescale.apply_to(rows_.values);
    pin(rows_.values);
  }

  // The weights are still at hand in float32.
  FOVEAL_INLINE void shrink(Scores& weights) {
    const Rescale rescale = rows_.softmax.shrink(warp_.octaves());
    offsets_ = rows_.softmax.offsets(warp_.octaves());
    rescale.apply_to(rows_.values);
    rescale.apply_to(weights);
    pack_weights(weights);
  }

  template <int kBegin, int kEnd>
  FOVEAL_INLINE void weigh(Scores& scores) {
    if constexpr (kShortcut) {
      exponents_.template apply_to<kBegin, kEnd>(scores);
    } else {
      Softmax::to_exponents<kBegin, kEnd>(scores, octaves_, offsets_);
    }
    rows_.softmax.exponentiate<kBegin, kEnd>(scores);
  }

  FOVEAL_INLINE void pack_weights(const Scores& scores) {
    FOVEAL_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) weights_[step] = as_operand<kOperand>(scores, step);
    pin(weights_);
  }

  Warp& warp_;
  float octaves_;
  Rows rows_;
  float2 offsets_{};
  uint4 weights_[kKeys / 16];
  Bias bias_;                      // kept, since its loads would hold up the products of every tile
  Exponents<kOperand> exponents_;  // with kShortcut
};

}  // namespace foveal::cuda::hopper
