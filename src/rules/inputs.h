// What happens to a token before the scores: bias, norm, RoPE (rules/rope.h), logn. All of it is done in float32, and
// the result is rounded once, to q's dtype. Under features.shift a key is rounded and stored before its RoPE, and again
// after it. Without a cache the same is done to every key and value.
#pragma once

#include "rules/sequence.h"

namespace foveal::rules {

// Positions of padding are 0. That of a token with a bad depth is -1.
FOVEAL_INLINE int position_from(const Features& f, const Sequence& s, int first_key, int depth) {
  return depth < 0 ? -1 : max(s.position_of(f, first_key + depth), 0);
}

// A cached query stands where its token is stored, however the mask is aligned.
FOVEAL_INLINE int query_position(const Features& f, const Problem& p, const Sequence& s, int row) {
  const int first_key = p.top_left && !p.cache_lengths ? 0 : s.first_new_key();
  return position_from(f, s, first_key, depth_of(f, p, s, row));
}

// In a tree the last q_len keys stand where the queries do.
FOVEAL_INLINE int key_position(const Features& f, const Problem& p, const Sequence& s, int key) {
  const int row = key - s.first_new_key();
  if (f.tree && row >= 0) return position_from(f, s, s.first_new_key(), depth_of(f, p, s, row));
  return max(s.position_of(f, key), 0);
}

// For an append, which also stores tokens that no query sees and that so have no key.
FOVEAL_INLINE int new_key_position(const Features& f, const Problem& p, const Sequence& s, int token) {
  if (!f.own_new_len) return position_from(f, s, s.first_new_key(), depth_of(f, p, s, token));
  return max(s.first_new_index() + token - s.keys.begin, 0);
}

// What a head is multiplied by, before its weights, if the sum is over `count` channels. Math::rsqrt is 1 / sqrt. There
// is no division, which a GPU rounds differently in a kernel that knows the head size.
template <class Math>
FOVEAL_INLINE float norm_factor(const Problem& p, float sum_of_squares, float count) {
  return Math::rsqrt(Math::fma(count, p.inputs.norm_epsilon, sum_of_squares) * count) * count;
}

FOVEAL_INLINE float logn_factor(const Problem& p, int position) {
  return *reinterpret_cast<const float*>(p.inputs.logn.row(0, max(position, 0), 0));
}

}  // namespace foveal::rules
