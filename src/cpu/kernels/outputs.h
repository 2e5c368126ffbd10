// How a row ends, in every kernel.
#pragma once

#include "cpu/kernels/math.h"
#include "cpu/task.h"
#include "rules/score.h"

namespace foveal::cpu::FOVEAL_ISA {

using rules::Problem;
using rules::Sequence;

// A row's online softmax: the sum of its values and that of its weights, both measured from its highest score.
struct Totals {
  const float* values;
  float highest, weights;
};

inline void write_output(const Problem& p, const Sequence& s, Query query, Totals totals) {
  const auto [factor, lse] = rules::finish_row<Math>(p.features, p, query.head, totals.highest, totals.weights);
  const int token = s.q_start + query.token;
  write_row(p.features.element, factor == 0 ? kZeros.at : totals.values, factor, p.v_dim,
            p.out.row(s.index, token, query.head), p.out.channel);
  if (p.lse.data) store(p.lse.row(s.index, token, query.head), lse);
}

// Ends the task's row number `row`, counted over all its KV heads.
inline void end_row(const Problem& p, const Task& task, float* partials, int row, Query query, Totals totals) {
  if (task.partial == kUnsplit) return write_output(p, task.sequence, query, totals);
  float* partial = partials + (task.partial + row) * partial_floats(p);
  __builtin_memcpy(partial, totals.values, p.v_dim * sizeof(float));
  partial[p.v_dim] = totals.highest;
  partial[p.v_dim + 1] = totals.weights;
}

}  // namespace foveal::cpu::FOVEAL_ISA
