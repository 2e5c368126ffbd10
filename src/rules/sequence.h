// Where a sequence lies and how long it is. Only this file reads lengths and offsets, and it trusts none of them.
#pragma once

#include "rules/problem.h"

namespace foveal::rules {

// The bits of the fault status, as foveal::Fault publishes them.
constexpr int kBadLength = 1, kBadPage = 2, kBadPosition = 4;

// A sequence with a fault has no tokens, so that a kernel which ignores `fault` still touches nothing.
struct Sequence {
  int index;
  int q_start, q_len;  // its queries are these tokens of q, out, lse, new_k and new_v
  int kv_start;        // the token of k and v that holds key 0, if they are packed
  Range keys;          // that hold a token once the new ones are appended; keys.begin is the left padding
  int fault;
  int rows;  // of the output that it owns, from q_start on. Those past q_len are zero, or NaN after a fault.

  // The key that the first new token becomes.
  FOVEAL_INLINE int first_new_key() const { return keys.end - q_len; }
};

// The tokens between two offsets, cut to the tensor.
FOVEAL_INLINE Range packed_tokens(Indices offsets, int index, int rows, int& fault) {
  const int begin = offsets[index], end = offsets[index + 1];
  if (begin < 0 || end < begin || end > rows) fault |= kBadLength;
  const int first = clamp(begin, 0, rows);
  return {first, clamp(end, first, rows)};
}

FOVEAL_INLINE Sequence sequence_of(Features f, const Problem& p, int index) {
  Sequence s{.index = index, .q_start = 0, .q_len = p.q_rows, .kv_start = 0, .keys = {0, p.kv_rows}, .fault = 0,
             .rows = p.q_rows};
  if (!f.ragged) return s;

  if (p.q_offsets) {
    const Range tokens = packed_tokens(p.q_offsets, index, p.q_rows, s.fault);
    s.q_start = tokens.begin;
    s.q_len = s.rows = tokens.end - tokens.begin;
  } else if (p.q_lengths) {
    s.q_len = p.q_lengths[index];
  }
  if (u32(s.q_len) > u32(p.max_q_len)) s.fault |= kBadLength;

  if (p.cache_lengths) {
    const int stored = p.cache_lengths[index];
    s.keys.end = int(u32(stored) + (p.lengths_include_new ? 0 : u32(s.q_len)));
    if (p.left_padding) s.keys.begin = p.left_padding[index];
    if (stored < 0 || u32(s.keys.begin) > u32(p.kv_rows)) s.fault |= kBadLength;
    if (p.new_k.data && s.keys.end < s.q_len) s.fault |= kBadLength;
  } else if (p.kv_offsets) {
    const Range tokens = packed_tokens(p.kv_offsets, index, p.kv_rows, s.fault);
    s.kv_start = tokens.begin;
    s.keys.end = tokens.end - tokens.begin;
  }
  if (u32(s.keys.end) > u32(p.max_kv_len)) s.fault |= kBadLength;
  if (f.rope != RopeStyle::kNone && !s.fault && s.keys.size() > p.rope_positions) s.fault |= kBadPosition;

  if (s.fault) s.q_len = 0, s.keys = {0, 0};
  return s;
}

// The packed rows that lie between the first offset and the last. No sequence owns the others, and they become zero.
FOVEAL_INLINE Range owned_packed_rows(const Problem& p) {
  return {clamp(p.q_offsets[0], 0, p.q_rows), clamp(p.q_offsets[p.batch], 0, p.q_rows)};
}

}  // namespace foveal::rules
