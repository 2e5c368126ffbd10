// Combines results over disjoint sets of keys: a call's own splits, or the caller's parts.
#pragma once

#include "cpu/kernels/outputs.h"
#include "rules/merge.h"

namespace foveal::cpu::FOVEAL_ISA {

FOVEAL_INLINE void add_scaled(float* __restrict sum, const float* __restrict values, float weight, int count) {
  for (int i = 0; i < count; ++i) sum[i] += weight * values[i];
}

inline void join(const Problem& p, const Join& join, const float* partials) {
  const float scale_log2 = rules::scale_log2(p.features, p);
  const i64 split_stride = join.split_rows * partial_floats(p);
  for (int row = 0; row < join.rows; ++row) {
    const float* first = partials + (join.partial + row) * partial_floats(p);
    Channels values;
    fill(values.at, round_up(p.v_dim, kLanes), 0);
    Totals totals{values.at, 0, 0};
    const auto row_max_of = [&](int split) { return first[split * split_stride + p.v_dim]; };
    totals.row_max = rules::merge_parts<Math>(join.splits, scale_log2, row_max_of, [&](int split, float factor) {
      const float* partial = first + split * split_stride;
      totals.weights += factor * partial[p.v_dim + 1];
      add_scaled(values.at, partial, factor, p.v_dim);
    });
    write_output(p, join.sequence, join.map.at(join.first_row + row), totals);
  }
}

// All heads of one token.
inline void merge(const rules::MergeProblem& p, int sequence, int token) {
  for (int head = 0; head < p.heads; ++head) {
    Channels sum, values;
    fill(sum.at, round_up(p.v_dim, kLanes), 0);
    const auto add = [&](const rules::MergePart& part, float factor) {
      read_row(part.element, part.out.row(sequence, token, head), part.out.channel, p.v_dim, values.at);
      add_scaled(sum.at, values.at, factor, p.v_dim);
    };
    const auto [factor, lse] = rules::merge_row<Math>(p, sequence, token, head, add);
    const rules::MergePart& result = p.result;
    write_row(result.element, sum.at, factor, p.v_dim, result.out.row(sequence, token, head), result.out.channel);
    if (result.lse.data) store(result.lse.row(sequence, token, head), lse);
  }
}

}  // namespace foveal::cpu::FOVEAL_ISA
