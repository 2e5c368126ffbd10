// Sol-Attn, with ListOf::kSol. Before attention a backend *pools* each block of keys, finds the *moments* of the mean
// keys, and *routes* each block of queries. That gives a key list of the exact blocks. Each other block is one
// *pooled key*: the block's mean key and mean value, with the logarithm of its size as a bias.
#pragma once

#include "rules/eight_bit.h"

namespace foveal::rules {

constexpr int kSolBlock = 64;
constexpr int kFirstPooledKey = 1 << 30;  // of block 0. No sequence has a key this high.

FOVEAL_INLINE int sol_blocks(int tokens) { return quotient(tokens + kSolBlock - 1, kSolBlock); }
FOVEAL_INLINE Range sol_tokens(int block, int tokens) {
  return {block * kSolBlock, min((block + 1) * kSolBlock, tokens)};
}
FOVEAL_INLINE bool is_pooled(const Features& f, int key) { return f.list == ListOf::kSol && key >= kFirstPooledKey; }

FOVEAL_INLINE float& float_at(const View& view, int sequence, int token, int head, int channel) {
  return *reinterpret_cast<float*>(view.row(sequence, token, head) + channel * view.channel);
}

// The logarithm of the count of a block's keys that are no padding.
FOVEAL_INLINE float& log_size(const Problem& p, int sequence, int block) {
  return float_at(p.sol.log_sizes, sequence, block, 0, 0);
}

// That logarithm as a kernel adds it: to a logit, or to a score whose scale is still to come.
template <class Math>
FOVEAL_INLINE float pooled_term(const Features& f, const Problem& p, int sequence, int block) {
  return log_size(p, sequence, block) * (f.logits ? 1 : Math::reciprocal(p.scale));
}

// The word of SolRules::exact that has a block's bit.
FOVEAL_INLINE u32& exact_word(const Problem& p, int sequence, int head, int q_block, int block) {
  return reinterpret_cast<u32*>(p.sol.exact.row(sequence, q_block, head))[u32(block) / 32];
}

// Takes one channel's mean m from the mean keys, and finds its variance. Blocks of padding alone have no part in
// either. Each of kLanes lanes takes some of the blocks, and `add_up` gives the sum over the lanes.
template <class Math, int kLanes, class AddUp>
FOVEAL_INLINE void center_channel(const Problem& p, const Sequence& s, int kv_head, int channel, int lane,
                                  AddUp add_up) {
  float* __restrict means = &float_at(p.sol.means, s.index, 0, kv_head, channel);
  const float* __restrict log_sizes = &log_size(p, s.index, 0);
  const int blocks = sol_blocks(s.keys.end);
  float sum = 0, count = 0, squares = 0;
  for (int block = lane; block < blocks; block += kLanes) {
    sum += means[block];  // which is 0 for padding
    count += log_sizes[block] == -kInfinity ? 0.0F : 1.0F;
  }
  const float share = Math::reciprocal(max(add_up(count), 1.0F)), mean = add_up(sum) * share;
  for (int block = lane; block < blocks; block += kLanes) {
    means[block] -= mean;
    squares += log_sizes[block] == -kInfinity ? 0 : means[block] * means[block];
  }
  squares = add_up(squares);
  if (lane == 0) float_at(p.sol.variances, s.index, 0, kv_head, channel) = squares * share;
}

// Whether a block meets a range of tokens that the caller keeps exact.
FOVEAL_INLINE bool is_kept(const Problem& p, const Sequence& s, int block) {
  bool kept = false;
  for (int range = 0; range < p.sol.ranges; ++range) {
    const auto bound = [&](int side) {
      const int given = *reinterpret_cast<const int*>(p.sol.keep.row(s.index, range, 0) + side * p.sol.keep.channel);
      return given < 0 ? given + s.keys.end : given;
    };
    kept |= max(bound(0), block * kSolBlock) < min(bound(1), (block + 1) * kSolBlock);
  }
  return kept;
}

// What c . (mean key - m) must exceed, times the scale. `spread` is the sum of c^2 var. As published, a floor under the
// spread keeps equal keys from being told apart by rounding.
template <class Math>
FOVEAL_INLINE float sol_threshold(const Problem& p, float spread) {
  const float variance = spread * p.scale * p.scale + 1e-6F * kLn2 * kLn2;
  return p.sol.tau * variance * Math::rsqrt(variance);
}

// `score` is c . (mean key - m). A NaN makes a block exact, and so reaches the result.
FOVEAL_INLINE bool is_exact(const Problem& p, const Sequence& s, int q_block, int block, float score, float threshold) {
  if (log_size(p, s.index, block) == -kInfinity) return false;
  return !(score * p.scale <= threshold) || u32(block - q_block + 1) <= 2 || is_kept(p, s, block) ||
         is_kept(p, s, q_block);
}

}  // namespace foveal::rules
