// The passes of rules/sol.h. Warps share nothing.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/kernels/sol/variant.h"

namespace foveal::cuda::sol {

using Variant = SolVariant;
using Params = SolParams;

constexpr int kWarpBlocks = Variant::kWarpBlocks;

template <const Variant& kOf>
struct Traits {
  static constexpr Variant kVariant = kOf;
  static constexpr rules::Features kFeatures = kOf.features;
  static constexpr int kThreads = 32 * Variant::kWarps, kCtasPerSm = 4;
};

// The sum of a channel over the tokens of a block whose bits are set. `first` is its place in the block's first token.
template <class T>
FOVEAL_INLINE float sum_tokens(const char* first, i64 stride, u64 tokens) {
  constexpr int kInFlight = 16;
  float sum = 0;
  FOVEAL_NO_UNROLL
  for (int token = 0; token < rules::kSolBlock; token += kInFlight) {
    float values[kInFlight];
    FOVEAL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      values[i] = tokens >> (token + i) & 1 ? load_element<T::kFeatures.element>(first + (token + i) * stride) : 0;
    }
    FOVEAL_UNROLL
    for (const float value : values) sum += value;
  }
  return sum;
}

// A bit for each token of a block. All lanes call this.
template <class Counts>
FOVEAL_INLINE u64 vote_tokens(Range tokens, Counts counts) {
  const auto half = [&](int token) { return u64{ptx::vote_ballot(token < tokens.end && counts(token))}; };
  return half(tokens.begin + ptx::lane()) | half(tokens.begin + 32 + ptx::lane()) << 32;
}

template <class T>
FOVEAL_INLINE void pool(const rules::Problem& p, const rules::Sequence& s, int kv_head, int block) {
  constexpr Element kType = T::kFeatures.element;
  const Range keys = rules::sol_tokens(block, s.keys.end);
  if (keys.empty()) return;
  const u64 tokens =
      vote_tokens(keys, [&](int key) { return !rules::is_padding<Math<kType>>(T::kFeatures, p, s, kv_head, key); });
  const int size = ptx::popc(u32(tokens)) + ptx::popc(u32(tokens >> 32));
  const auto pool_channel = [&](const rules::View& from, const rules::View& to, int channel) {
    const char* first = from.row(s.index, s.kv_start + keys.begin, kv_head) + channel * from.channel;
    const float mean = sum_tokens<T>(first, from.token, tokens) * ptx::rcp(float(max(size, 1)));
    store_element<kType>(to.row(s.index, block, kv_head) + channel * to.channel, mean);
    return mean;
  };
  FOVEAL_NO_UNROLL
  for (int channel = ptx::lane(); channel < p.dim; channel += 32) {
    rules::float_at(p.sol.means, s.index, block, kv_head, channel) = pool_channel(p.k, p.sol.keys, channel);
  }
  FOVEAL_NO_UNROLL
  for (int channel = ptx::lane(); channel < p.v_dim; channel += 32) pool_channel(p.v, p.sol.values, channel);
  if (kv_head == 0 && ptx::lane() == 0)
    rules::log_size(p, s.index, block) = size > 0 ? ptx::lg2(float(size)) * kLn2 : -kInfinity;
}

template <class T>
struct MeanQueries {
  alignas(16) float of_warp[Variant::kWarps][T::kVariant.dim][kWarpBlocks];
};

template <class T>
FOVEAL_INLINE void route(const rules::Problem& p, const rules::Sequence& s, int head, int first_q_block) {
  const int q_blocks = min(rules::sol_blocks(s.q_len) - first_q_block, kWarpBlocks);
  if (q_blocks <= 0) return;
  const int kv_head = quotient(head, p.group), blocks = rules::sol_blocks(s.keys.end);
  auto& means = ptx::shared_memory<MeanQueries<T>>().of_warp[ptx::thread() / 32];

  float thresholds[kWarpBlocks];
  FOVEAL_UNROLL
  for (int i = 0; i < kWarpBlocks; ++i) {
    const Range queries = rules::sol_tokens(first_q_block + i, s.q_len);
    const u64 tokens = vote_tokens(queries, [](int) { return true; });
    float spread = 0;
    FOVEAL_NO_UNROLL
    for (int channel = ptx::lane(); channel < T::kVariant.dim; channel += 32) {
      const char* first = p.q.row(s.index, s.q_start + queries.begin, head) + channel * p.q.channel;
      const float mean = means[channel][i] =
          sum_tokens<T>(first, p.q.token, tokens) * ptx::rcp(float(max(queries.size(), 1)));
      spread += mean * mean * rules::float_at(p.sol.variances, s.index, 0, kv_head, channel);
    }
    thresholds[i] = rules::sol_threshold<Math<T::kFeatures.element>>(p, reduce_lanes<1, 32>(spread, Sum{}));
  }
  ptx::syncwarp();

  // A lane takes a block of keys. Exact blocks fill a list from its start, and the others from its end.
  int counts[kWarpBlocks] = {};
  FOVEAL_NO_UNROLL
  for (int first = 0; first < blocks; first += 32) {
    const int block = min(first + ptx::lane(), blocks - 1);
    float scores[kWarpBlocks] = {};
    for (int channel = 0; channel < T::kVariant.dim; ++channel) {
      const float key = rules::float_at(p.sol.means, s.index, block, kv_head, channel);
      FOVEAL_UNROLL
      for (int i = 0; i < kWarpBlocks; ++i) scores[i] = ptx::fma(means[channel][i], key, scores[i]);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kWarpBlocks; ++i) {
      const bool exists = first + ptx::lane() < blocks && i < q_blocks;
      const bool exact = exists && rules::is_exact(p, s, first_q_block + i, block, scores[i], thresholds[i]);
      const u32 votes = ptx::vote_ballot(exact);
      const int exact_before = counts[i] + ptx::popc(votes & ((1U << ptx::lane()) - 1));
      int* entries = reinterpret_cast<int*>(p.list.entries.row(s.index, first_q_block + i, head));
      if (exists) entries[exact ? exact_before : blocks - 1 - (block - exact_before)] = block;
      counts[i] += ptx::popc(votes);
    }
  }
  FOVEAL_UNROLL
  for (int i = 0; i < kWarpBlocks; ++i) {
    if (i < q_blocks && ptx::lane() == 0)
      *reinterpret_cast<int*>(p.list.counts.row(s.index, first_q_block + i, head)) = counts[i];
  }
}

template <class T>
FOVEAL_INLINE void kernel(const Params& params) {
  const rules::Problem& p = params.problem;
  const u32 warp = u32(ptx::cta()) * Variant::kWarps + ptx::thread() / 32, of_item = warp / params.items;
  const int item = warp % params.items, head = of_item % params.heads, index = of_item / params.heads;
  if (index >= p.batch) return;
  const rules::Sequence s = rules::sequence_of(T::kFeatures, p, index);
  if constexpr (T::kVariant.pass == SolPass::kPool) {
    pool<T>(p, s, head, item);
  } else if constexpr (T::kVariant.pass == SolPass::kMoments) {
    if (const int channel = 32 * item + ptx::lane(); channel < p.dim) {
      rules::center_channel<Math<T::kFeatures.element>>(p, s, head, channel);
    }
  } else {
    route<T>(p, s, head, item * kWarpBlocks);
  }
}

}  // namespace foveal::cuda::sol
