// From q . k to the logit that the softmax sees, and from a row's totals to its result.
//
// Functions that take a `Math` need its static exp2, log2 and tanh, which each backend supplies for its own types.
#pragma once

#include "rules/problem.h"

namespace foveal::rules {

// Stands for the maximum of no scores. It is finite so that the difference of two is not NaN, and no logit is lower.
constexpr float kNoScore = -3.4028234663852886e38F;

// A logit is softcapped(q . k) * gain.
FOVEAL_INLINE float softcap_factor(const Features& f, const Problem& p) { return f.softcap ? p.scale / p.softcap : 1; }
template <class Math, class Value>
FOVEAL_INLINE Value softcapped(const Features& f, float factor, Value dot) {
  return f.softcap ? Math::tanh(dot * factor) : dot;
}
FOVEAL_INLINE float gain(const Features& f, const Problem& p) { return f.softcap ? p.softcap : p.scale; }

// With features.logits, a kernel passes each q . k through this and then adds any float mask. Logits stay in natural
// units, since a mask may hold the lowest float, which log2(e) would turn into -infinity.
template <class Math, class Value>
FOVEAL_INLINE Value logit(const Features& f, const Problem& p, Value dot) {
  return softcapped<Math>(f, softcap_factor(f, p), dot) * gain(f, p);
}

// A kernel's softmax works on *scores*: logits with features.logits, and else q . k as it is.
FOVEAL_INLINE float logits_per_score(const Features& f, const Problem& p) { return f.logits ? 1.0F : p.scale; }
// What a score is multiplied by before exp2.
FOVEAL_INLINE float scale_log2(const Features& f, const Problem& p) { return logits_per_score(f, p) * kLog2E; }

struct RowResult {
  float factor;  // turns the accumulator O into the output. If 0, the output is 0 whatever O holds.
  float lse;
};

// Ends a row whose probabilities, relative to `row_max`, add up to `row_sum` over all its keys.
template <class Math>
FOVEAL_INLINE RowResult finish_row(const Features& f, const Problem& p, int head, float row_max, float row_sum) {
  const float sink = p.sinks.data ? *reinterpret_cast<const float*>(p.sinks.row(0, 0, head)) : -kInfinity;
  if (row_sum == 0) return {0, sink};
  const float base = row_max * logits_per_score(f, p);
  if (!p.sinks.data) return {1 / row_sum, base + Math::log2(row_sum) * kLn2};
  const float top = max(base, sink), share = Math::exp2((base - top) * kLog2E);
  const float total = row_sum * share + Math::exp2((sink - top) * kLog2E);
  return {share / total, top + Math::log2(total) * kLn2};
}

// What a channel of the accumulator is multiplied by: the sigmoid of its gate. The exponent is never positive.
template <class Math, class Value>
FOVEAL_INLINE Value gate_factor(Value gate) {
  const Value decay = Math::exp2((gate < 0 ? gate : -gate) * kLog2E), open = Math::reciprocal(decay + 1.0F);
  return gate >= 0 ? open : decay * open;
}

}  // namespace foveal::rules
