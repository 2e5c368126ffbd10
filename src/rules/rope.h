// Rotary position embedding. Every scaling is in the caller's table.
#pragma once

#include "rules/sequence.h"

namespace foveal::rules {

// The row of the table that rotates a pair of the token at `position` (see rules/inputs.h), which is that token of the
// call. Negative if there is no such row: the pair then becomes NaN, and kBadPosition is reported.
FOVEAL_INLINE int rope_row(const Features& f, const Problem& p, const Sequence& s, int position, int token, int pair) {
  if (!f.own_positions || position < 0) return position;
  i64 row = position;
  if (p.rope.positions.data) {
    const int axis = p.rope.axes ? p.rope.axes[pair] : 0;
    if (u32(axis) >= u32(p.rope.axis_count)) return -1;
    row = p.rope.positions.at(s.index, s.q_start + token, axis);
  }
  if (p.rope.offsets) row += p.rope.offsets[s.index];
  return u64(row) < u64(p.rope_positions) ? int(row) : -1;
}

// The cosine and the sine of every pair, at one position.
FOVEAL_INLINE const float* rope_cos_sin(const Problem& p, int position) {
  return p.rope_table + i64(position) * p.rope_dim;
}
FOVEAL_INLINE const float* rope_cos_sin(const Features& f, const Problem& p, const Sequence& s, int row) {
  return rope_cos_sin(p, row) + (f.own_positions ? s.index * p.rope.table_stride : 0);
}

// A pair's entry in Problem::rope_cos or rope_sin.
FOVEAL_INLINE const char* rope_entry(const Features& f, const View& entries, const Sequence& s, int row, int pair) {
  return entries.row(f.own_positions ? s.index : 0, row, 0) + pair * entries.channel;
}

struct ChannelPair {
  int first, second;
};

// Counted from rope.first_channel. Channels outside the rope_dim from there on are in no pair, and pass unchanged.
FOVEAL_INLINE ChannelPair rope_channels(const Features& f, const Problem& p, int pair) {
  return f.rope == RopeStyle::kGptj ? ChannelPair{2 * pair, 2 * pair + 1} : ChannelPair{pair, pair + p.rope_dim / 2};
}

// Math::fma is spelled out so that every kernel rounds alike, and writes the same bits to the cache.
template <class Math, class Value>
FOVEAL_INLINE void rotate(Value& first, Value& second, Value cos, Value sin) {
  const Value a = first, b = second;
  first = Math::fma(a, cos, -(b * sin));
  second = Math::fma(b, cos, a * sin);
}

}  // namespace foveal::rules
