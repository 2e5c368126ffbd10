// How a row ends, in every kernel.
#pragma once

#include "cpu/kernels/math.h"
#include "cpu/task.h"
#include "rules/score.h"

namespace foveal::cpu::FOVEAL_ISA {

using rules::Problem;
using rules::Sequence;

// A row's online softmax: the accumulator O and the row sum, both relative to the row max.
struct Totals {
  const float* values;
  float row_max, weights;
};

inline void write_nvfp4(const Problem& p, int sequence, int token, int head, const float* values, float factor) {
  char* out = p.out.row(sequence, token, head);
  for (int first = 0; first < p.v_dim; first += rules::kNvfp4Block) {
    float block[rules::kNvfp4Block], largest = 0;
    for (int i = 0; i < rules::kNvfp4Block; ++i) {
      block[i] = values[first + i] * factor;
      largest = rules::larger_magnitude(largest, block[i]);
    }
    const u8 code = *rules::nvfp4_scale_address(p, sequence, token, head, first) = rules::nvfp4_scale(largest);
    const float scale = rules::from_e4m3(code);
    for (int i = 0; i < rules::kNvfp4Block; i += 2, out += p.out.channel) {
      store(out, u8(rules::to_e2m1(block[i], scale) | rules::to_e2m1(block[i + 1], scale) << 4));
    }
  }
}

inline const float* gated(const Problem& p, const char* gate, const float* values, Channels& room) {
  read_row(p.features.gate, gate, p.gate.channel, p.v_dim, room.at);
  for (int i = 0; i < p.v_dim; i += kLanes) store(room.at + i, rules::gate_factor<Math>(load(room.at + i)));
  for (int i = 0; i < p.v_dim; ++i) room.at[i] *= values[i];
  return room.at;
}

FOVEAL_INLINE void write_output(const Problem& p, const Sequence& s, Query query, Totals totals) {
  // Asked for apart, so that only a call that wants the LSE pays for its logarithm.
  const auto result = [&] {
    return rules::finish_row<Math>(p.features, p, query.head, totals.row_max, totals.weights);
  };
  const float share = result().factor;
  const float* values = share == 0 ? kZeros.at : totals.values;
  const float value_scale = p.scales.v.data ? rules::scale_of(p.scales.v, s.index, query.head / p.group) : 1;
  const float factor = share * value_scale * rules::output_scale(p);
  const int token = s.q_start + query.token;
  Channels room;
  if (p.gate.data) values = gated(p, p.gate.row(s.index, token, query.head), values, room);
  if (p.features.output == Element::kNvfp4) {
    write_nvfp4(p, s.index, token, query.head, values, factor);
  } else {
    write_row(output_element(p.features), values, factor, p.v_dim, p.out.row(s.index, token, query.head),
              p.out.channel);
  }
  if (p.lse.data) store(p.lse.row(s.index, token, query.head), result().lse);
}

// Ends the task's row number `row`, counted over all its KV heads.
FOVEAL_INLINE void end_row(const Problem& p, const Task& task, float* partials, int row, Query query, Totals totals) {
  if (task.partial == kUnsplit) return write_output(p, task.sequence, query, totals);
  float* partial = partials + (task.partial + row) * partial_floats(p);
  __builtin_memcpy(partial, totals.values, p.v_dim * sizeof(float));
  partial[p.v_dim] = totals.row_max;
  partial[p.v_dim + 1] = totals.weights;
}

}  // namespace foveal::cpu::FOVEAL_ISA
