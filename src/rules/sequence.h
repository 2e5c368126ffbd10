// Where a sequence lies and how long it is. Only this file reads lengths and offsets, and it trusts none of them.
//
// A token has three numbers. Its *index* counts from the start of the sequence, left padding included; lengths, dense
// masks and cache slots go by it. Its *key* is the same, unless there are sink tokens: then the tokens between those
// and the first that the call sees are left out, so that kernels meet one unbroken range of keys. Its *position*, for
// RoPE and biases, counts from the end of the left padding.
#pragma once

#include "rules/problem.h"

namespace foveal::rules {

// The bits of the fault status, as foveal::Fault publishes them.
constexpr int kBadLength = 1, kBadPage = 2, kBadPosition = 4, kBadBeam = 8, kBadScale = 16, kBadEntry = 32;

// The index of the first token that a window and a chunk show to the query at `index`, sink tokens aside.
FOVEAL_INLINE int left_edge(const Features& f, const Problem& p, int padding, int index) {
  const int edge = index - p.reach_left;
  if (!f.chunked) return edge;
  return max(edge, padding + quotient(max(index - padding, 0), p.pattern.chunk) * p.pattern.chunk);
}

// A sequence with a fault has no tokens, so that a kernel which ignores `fault` still touches nothing.
struct Sequence {
  int index;
  int q_start, q_len;  // its queries are these tokens of q, out and lse
  int kv_start;        // the token of k and v that holds key 0, if they are packed or staged
  Range keys;          // that hold a token once the new ones are appended; keys.begin is the left padding
  int fault;
  int rows;  // of the output that it owns, from q_start on. Those past q_len are zero, or NaN after a fault.

  int new_start = 0, new_len = 0;  // its tokens of new_k and new_v, if there are any
  int sink_end = 0, skipped = 0;   // from the key sink_end on, a token's index is its key plus `skipped`
  int prefix_end = 0;              // a key

  // The key that the first query lines up with, from the bottom right. It is the first new token's unless
  // features.own_new_len.
  FOVEAL_INLINE int first_new_key() const { return keys.end - q_len; }
  FOVEAL_INLINE int first_new_index() const { return keys.end + skipped - new_len; }

  FOVEAL_INLINE int index_of(const Features& f, int key) const {
    return f.sink_tokens && key >= sink_end ? key + skipped : key;
  }
  FOVEAL_INLINE int position_of(const Features& f, int key) const {
    return (f.shift ? key : index_of(f, key)) - keys.begin;
  }
};

// The tokens between two offsets, cut to the tensor.
FOVEAL_INLINE Range packed_tokens(Indices offsets, int index, int rows, int& fault) {
  const int begin = offsets[index], end = offsets[index + 1];
  if (begin < 0 || end < begin || end > rows) fault |= kBadLength;
  const int first = clamp(begin, 0, rows);
  return {first, clamp(end, first, rows)};
}

// The tokens of a k that has `rows` of them.
FOVEAL_INLINE Range kv_tokens(const Problem& p, int index, int rows, int& fault) {
  if (p.kv_offsets) return packed_tokens(p.kv_offsets, index, rows, fault);
  const int length = p.kv_lengths ? p.kv_lengths[index] : rows;
  if (u32(length) > u32(rows)) fault |= kBadLength;
  return {0, clamp(length, 0, rows)};
}

FOVEAL_INLINE void read_queries(const Problem& p, Sequence& s) {
  if (p.q_offsets) {
    const Range tokens = packed_tokens(p.q_offsets, s.index, p.q_rows, s.fault);
    s.q_start = tokens.begin;
    s.q_len = s.rows = tokens.end - tokens.begin;
  } else if (p.q_lengths) {
    s.q_len = p.q_lengths[s.index];
  }
  if (u32(s.q_len) > u32(p.max_q_len)) s.fault |= kBadLength;
}

FOVEAL_INLINE void read_keys(const Features& f, const Problem& p, Sequence& s) {
  s.new_start = s.q_start;
  s.new_len = s.q_len;
  if (p.cache_lengths) {
    if (f.own_new_len) {
      const Range tokens = kv_tokens(p, s.index, p.cache.new_rows, s.fault);
      s.new_start = tokens.begin;
      s.new_len = tokens.end - tokens.begin;
    }
    const int stored = p.cache_lengths[s.index];
    s.keys.end = int(u32(stored) + (p.lengths_include_new ? 0 : u32(s.new_len)));
    if (p.left_padding) s.keys.begin = p.left_padding[s.index];
    if (stored < 0 || u32(s.keys.begin) > u32(f.cyclic ? kMaxTokens : p.kv_rows)) s.fault |= kBadLength;
    if (p.new_k.data && s.keys.end < s.new_len) s.fault |= kBadLength;
  } else {
    const Range tokens = kv_tokens(p, s.index, p.kv_rows, s.fault);
    s.kv_start = tokens.begin;
    s.keys.end = tokens.end - tokens.begin;
  }
  if (u32(s.keys.end) > u32(p.max_kv_len)) s.fault |= kBadLength;

  if (f.prefix) {
    const int length = p.pattern.prefix_lengths[s.index];
    if (length < 0) s.fault |= kBadLength;
    s.prefix_end = int(u32(s.keys.begin) + u32(clamp(length, 0, kMaxTokens)));
  }
}

// The index of the first token that any query sees, sink tokens aside.
FOVEAL_INLINE int first_seen_index(const Features& f, const Problem& p, const Sequence& s) {
  const int first_query = p.top_left ? 0 : s.first_new_key() + s.skipped;
  return f.left_bound ? max(s.keys.begin, left_edge(f, p, s.keys.begin, first_query)) : s.keys.begin;
}

FOVEAL_INLINE void skip_unseen_tokens(const Features& f, const Problem& p, Sequence& s) {
  s.sink_end = s.keys.begin + p.pattern.sink_tokens;
  s.skipped = max(first_seen_index(f, p, s) - s.sink_end, 0);
  s.keys.end -= s.skipped;
  if (s.prefix_end > s.sink_end) s.prefix_end = max(s.prefix_end - s.skipped, s.sink_end);
}

// Whether the ring has overwritten a stored token that a query sees.
FOVEAL_INLINE bool has_lost_tokens(const Features& f, const Problem& p, const Sequence& s) {
  const int stored_end = p.new_k.data ? s.first_new_index() : s.keys.end + s.skipped;
  const int first_seen = max(first_seen_index(f, p, s), s.keys.begin + p.pattern.sink_tokens);
  return s.q_len > 0 && stored_end - first_seen > p.cache.ring_size;
}

// Whether the tables that are indexed by position are long enough.
FOVEAL_INLINE bool fits_tables(const Features& f, const Problem& p, const Sequence& s) {
  const int keys = s.keys.size() + (f.shift ? 0 : s.skipped);
  const int aligned_queries = p.top_left ? s.q_len - s.keys.begin : keys;
  const int queries = p.cache_lengths ? keys : aligned_queries;
  if (f.checked_tables & kRopeTable && max(keys, queries) > p.rope_positions) return false;
  if (f.checked_tables & kLognTable && queries > p.inputs.logn_positions) return false;
  return !(f.checked_tables & kBiasTable) || (aligned_queries <= p.bias.table_rows && keys <= p.bias.table_keys);
}

// Where a sequence starts in a bit mask of fragments, in which each has a multiple of 128 rows.
FOVEAL_INLINE i64 first_bit_row(const Problem& p, int index) {
  return p.pattern.first_bit_rows ? p.pattern.first_bit_rows[index] : i64(index) * round_up(p.q_rows, 128);
}

// The first token of a sequence's staged copy, which holds its keys from the first that it sees.
FOVEAL_INLINE int first_staged_token(const Problem& p, const Sequence& s) {
  return p.cache_lengths && p.q_offsets ? s.q_start + s.index * p.cache.staged_history : s.kv_start;
}

// Without features.ragged no fault can arise: the host has refused the call.
FOVEAL_INLINE Sequence sequence_of(const Features& f, const Problem& p, int index) {
  Sequence s{.index = index,
             .q_start = 0,
             .q_len = p.q_rows,
             .kv_start = 0,
             .keys = {0, p.kv_rows},
             .fault = 0,
             .rows = p.q_rows,
             .new_len = f.by_slots ? p.q_rows : 0};
  if (f.ragged) {
    read_queries(p, s);
    read_keys(f, p, s);
    if (f.checked_tables & kBitMaskRows) {
      const i64 first = first_bit_row(p, index);
      if (first < 0 || first + s.q_len > p.pattern.bit_rows) s.fault |= kBadLength;
    }
  }
  if (f.sink_tokens && !s.fault) skip_unseen_tokens(f, p, s);
  if (f.cyclic && !s.fault && has_lost_tokens(f, p, s)) s.fault |= kBadLength;
  if (f.ragged && !s.fault && !fits_tables(f, p, s)) s.fault |= kBadPosition;
  if (s.fault) {
    s.q_len = s.new_len = s.skipped = 0;
    s.keys = {0, 0};
  }
  if (f.staged) s.kv_start = first_staged_token(p, s) - (f.sink_tokens ? s.keys.begin : first_seen_index(f, p, s));
  return s;
}

// The packed rows that lie between the first offset and the last. No sequence owns the others, and they become zero.
FOVEAL_INLINE Range owned_packed_rows(const Problem& p) {
  return {clamp(p.q_offsets[0], 0, p.q_rows), clamp(p.q_offsets[p.batch], 0, p.q_rows)};
}

// How far a query stands from the first. In a tree that is its depth, and -1 if the tree cannot be that deep.
FOVEAL_INLINE int depth_of(const Features& f, const Problem& p, const Sequence& s, int row) {
  if (!f.tree || !p.pattern.depths.data) return row;
  const int depth = p.pattern.depths.at(s.index, s.q_start + row);
  return u32(depth) < u32(s.q_len) ? depth : -1;
}

}  // namespace foveal::rules
