// Combines results over disjoint sets of keys: a call's own splits, or the caller's parts.
#pragma once

#include "cpu/kernels/outputs.h"

namespace foveal::cpu::FOVEAL_ISA {

FOVEAL_INLINE void add_scaled(float* __restrict sum, const float* __restrict values, float weight, int count) {
  for (int i = 0; i < count; ++i) sum[i] += weight * values[i];
}

inline void join(const Problem& p, const Join& join, const float* partials) {
  const float scale_log2 = rules::scale_log2(p.features, p);
  const i64 split_stride = i64(p.kv_heads) * join.rows * partial_floats(p);
  for (int row = 0; row < join.rows; ++row) {
    const float* first = partials + (join.partial + row) * partial_floats(p);
    Channels values;
    fill(values.at, round_up(p.v_dim, kLanes), 0);
    Totals totals{values.at, rules::kNoScore, 0};
    for (int i = 0; i < join.splits; ++i) totals.highest = max(totals.highest, first[i * split_stride + p.v_dim]);
    for (int i = 0; i < join.splits; ++i) {
      const float* partial = first + i * split_stride;
      const float share = Math::exp2((partial[p.v_dim] - totals.highest) * scale_log2);
      totals.weights += share * partial[p.v_dim + 1];
      add_scaled(values.at, partial, share, p.v_dim);
    }
    write_output(p, join.sequence, Query::of(p, join.kv_head, row), totals);
  }
}

// All heads of one token.
inline void merge(const rules::MergeProblem& p, int sequence, int token) {
  for (int head = 0; head < p.heads; ++head) {
    const auto lse_of = [&](int part) {
      return rules::lse_of_part(load<float>(p.parts[part].lse.row(sequence, token, head)));
    };
    float highest = rules::kNoScore, weights = 0;
    for (int i = 0; i < p.count; ++i) highest = max(highest, lse_of(i));

    Channels sum, values;
    fill(sum.at, round_up(p.v_dim, kLanes), 0);
    for (int i = 0; i < p.count; ++i) {
      if (lse_of(i) == -kInfinity) continue;  // the part saw no key, and its output may hold anything
      const rules::MergePart& part = p.parts[i];
      const float weight = __builtin_expf(lse_of(i) - highest);
      read_row(part.element, part.out.row(sequence, token, head), part.out.channel, p.v_dim, values.at);
      add_scaled(sum.at, values.at, weight, p.v_dim);
      weights += weight;
    }

    const rules::MergePart& result = p.result;
    write_row(result.element, sum.at, weights == 0 ? 0 : 1 / weights, p.v_dim, result.out.row(sequence, token, head),
              result.out.channel);
    if (result.lse.data) store(result.lse.row(sequence, token, head), highest + __builtin_logf(weights));
  }
}

}  // namespace foveal::cpu::FOVEAL_ISA
