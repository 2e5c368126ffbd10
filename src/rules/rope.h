// Rotary position embedding. Every scaling is in the caller's table.
#pragma once

#include "rules/sequence.h"

namespace foveal::rules {

// Positions count from the end of the left padding, so that a padded sequence is rotated like an unpadded one.
FOVEAL_INLINE int rope_position(const Sequence& s, int token) {
  return max(s.first_new_key() + token - s.keys.begin, 0);
}

// The cosine and the sine of every pair, at one position.
FOVEAL_INLINE const float* rope_turns(const Problem& p, int position) {
  return p.rope_table + i64(position) * p.rope_dim;
}

struct ChannelPair {
  int first, second;
};

// Channels from rope_dim on are in no pair, and pass unchanged.
FOVEAL_INLINE ChannelPair rope_channels(Features f, const Problem& p, int pair) {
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
