// How a row begins and ends, in every kernel: queries come in, keys are found and appended, and results go out.
#pragma once

#include "cpu/kernels/elements.h"
#include "cpu/kernels/math.h"
#include "cpu/task.h"
#include "rules/address.h"
#include "rules/rope.h"
#include "rules/score.h"

namespace foveal::cpu::FOVEAL_ISA {

using rules::Problem;
using rules::Sequence;

// The style is a constant so that the compiler can vectorise the loop.
template <rules::RopeStyle kStyle>
FOVEAL_INLINE void rotate_pairs(const Problem& p, const float* __restrict turns, float* __restrict channels) {
  for (int pair = 0; pair < p.rope_dim / 2; ++pair) {
    const auto [first, second] = rules::rope_channels({.rope = kStyle}, p, pair);
    rules::rotate<Math>(channels[first], channels[second], turns[2 * pair], turns[2 * pair + 1]);
  }
}

// Reads a row of q or of new_k, and applies any RoPE.
inline void read_rotated(const Problem& p, const rules::View& view, const Sequence& s, int token, int head, float* to) {
  read_row(p.features.element, view.row(s.index, s.q_start + token, head), view.channel, p.dim, to);
  if (p.features.rope == rules::RopeStyle::kNone) return;
  const float* turns = rules::rope_turns(p, rules::rope_position(s, token));
  if (p.features.rope == rules::RopeStyle::kNeox) return rotate_pairs<rules::RopeStyle::kNeox>(p, turns, to);
  rotate_pairs<rules::RopeStyle::kGptj>(p, turns, to);
}

inline void append(const Problem& p, const Sequence& s, Range tokens) {
  const Element element = p.features.element;
  for (int token = tokens.begin; token < tokens.end; ++token) {
    const rules::Slot slot = rules::slot_of(p.features, p, s, s.first_new_key() + token);
    for (int head = 0; head < p.kv_heads; ++head) {
      const auto copy = [&](const rules::View& to, const rules::View& from, int count) {
        copy_elements(element, to.row(slot.page, slot.token, head), to.channel,
                      from.row(s.index, s.q_start + token, head), from.channel, count);
      };
      copy(p.v, p.new_v, p.v_dim);
      if (p.features.rope == rules::RopeStyle::kNone) {
        copy(p.k, p.new_k, p.dim);
      } else {
        Channels key;
        read_rotated(p, p.new_k, s, token, head, key.at);
        write_row(element, key.at, 1, p.dim, p.k.row(slot.page, slot.token, head), p.k.channel);
      }
    }
  }
}

// Finds the rows of K and of V that hold some live keys.
inline void locate(const Problem& p, const Sequence& s, int kv_head, Range keys, const char** k, const char** v) {
  for (int key = keys.begin; key < keys.end;) {
    const rules::Slot slot = rules::slot_of(p.features, p, s, key);
    const int run = min(rules::run_from(p.features, p, slot), keys.end - key);
    const rules::View all_k = p.k, all_v = p.v;
    for (int token = slot.token; token < slot.token + run; ++token) {
      *k++ = all_k.row(slot.page, token, kv_head);
      *v++ = all_v.row(slot.page, token, kv_head);
    }
    key += run;
  }
}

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
