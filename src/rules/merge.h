// How softmax results over disjoint sets of keys combine: split-KV, the segments of a long row, and foveal::merge.
//
// A part's sums are relative to its own row max. An LSE is the row max of a part whose row sum is 1.
#pragma once

#include "rules/score.h"

namespace foveal::rules {

// What a part's sums are multiplied by to make them relative to a higher row max.
template <class Math, class Value>
FOVEAL_INLINE Value rescale_factor(Value row_max, Value higher, float scale_log2) {
  return Math::exp2((row_max - higher) * scale_log2);
}

// Calls add(part, factor) for each part, in order, and returns the row max of the whole.
template <class Math, class RowMaxOf, class Add>
FOVEAL_INLINE float merge_parts(int count, float scale_log2, RowMaxOf row_max_of, Add add) {
  float row_max = kNoScore;
  for (int part = 0; part < count; ++part) row_max = Math::max(row_max, row_max_of(part));
  for (int part = 0; part < count; ++part) add(part, rescale_factor<Math>(row_max_of(part), row_max, scale_log2));
  return row_max;
}

// foveal::merge for one row. `add(part, factor)` adds a part's output, unless the part saw no key: its output may then
// hold anything. flash_attn marks such a part with an LSE of +infinity.
template <class Math, class Add>
FOVEAL_INLINE RowResult merge_row(const MergeProblem& p, i64 batch, i64 token, int head, Add add) {
  const auto lse_of = [&](int part) {
    const float lse = *reinterpret_cast<const float*>(p.parts[part].lse.row(batch, token, head));
    return lse == kInfinity ? -kInfinity : lse;
  };
  float row_sum = 0;
  const float row_max = merge_parts<Math>(p.count, kLog2E, lse_of, [&](int part, float factor) {
    if (lse_of(part) == -kInfinity) return;
    add(p.parts[part], factor);
    row_sum += factor;
  });
  if (row_sum == 0) return {0, -kInfinity};
  return {1 / row_sum, row_max + Math::log2(row_sum) * kLn2};
}

}  // namespace foveal::rules
