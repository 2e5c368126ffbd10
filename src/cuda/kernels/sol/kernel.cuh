// The passes of rules/sol.h. Warps share nothing.
#pragma once

#include "cuda/device/channels.cuh"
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

FOVEAL_INLINE int count_of(u64 tokens) { return ptx::popc(u32(tokens)) + ptx::popc(u32(tokens >> 32)); }

// The means of a lane's run of channels over the tokens of a block whose bits are set. `first` is the run's place in
// the block's first token.
template <class T>
FOVEAL_INLINE void find_means(float (&means)[T::kVariant.run], const char* first, i64 stride, u64 tokens) {
  using Run = Channels<T::kFeatures.element, T::kVariant.run>;
  constexpr int kInFlight = 16;
  FOVEAL_UNROLL
  for (float& mean : means) mean = 0;
  FOVEAL_NO_UNROLL
  for (int token = 0; token < rules::kSolBlock; token += kInFlight) {
    Run runs[kInFlight];
    FOVEAL_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      runs[i] = tokens >> (token + i) & 1 ? Run::load(first + (token + i) * stride) : Run{};
    FOVEAL_UNROLL
    for (const Run& run : runs) {
      float x[T::kVariant.run];
      run.unpack(x);
      FOVEAL_UNROLL
      for (int i = 0; i < T::kVariant.run; ++i) means[i] += x[i];
    }
  }
  FOVEAL_UNROLL
  for (float& mean : means) mean *= ptx::rcp(float(max(count_of(tokens), 1)));
}

// Calls visit(channel, mean) for this lane's channels of a block, which starts at `first` in the tensor.
template <class T, class Visit>
FOVEAL_INLINE void for_each_mean(const rules::View& tensor, const char* first, int channels, u64 tokens, Visit visit) {
  constexpr int kRun = T::kVariant.run;
  FOVEAL_NO_UNROLL
  for (int channel = kRun * ptx::lane(); channel < channels; channel += 32 * kRun) {
    float means[kRun];
    find_means<T>(means, first + channel * tensor.channel, tensor.token, tokens);
    FOVEAL_UNROLL
    for (int i = 0; i < kRun; ++i) visit(channel + i, means[i]);
  }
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
  const auto pool_tensor = [&](const rules::View& from, const rules::View& to, int channels, bool is_key) {
    const char* first = from.row(s.index, s.kv_start + keys.begin, kv_head);
    for_each_mean<T>(from, first, channels, tokens, [&](int channel, float mean) {
      store_element<kType>(to.row(s.index, block, kv_head) + channel * to.channel, mean);
      if (is_key) rules::float_at(p.sol.means, s.index, block, kv_head, channel) = mean;
    });
  };
  pool_tensor(p.k, p.sol.keys, p.dim, true);
  pool_tensor(p.v, p.sol.values, p.v_dim, false);
  const int size = count_of(tokens);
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
    const char* first = p.q.row(s.index, s.q_start + queries.begin, head);
    for_each_mean<T>(p.q, first, T::kVariant.dim, tokens, [&](int channel, float mean) {
      means[channel][i] = mean;
      spread += mean * mean * rules::float_at(p.sol.variances, s.index, 0, kv_head, channel);
    });
    thresholds[i] = rules::sol_threshold<Math<T::kFeatures.element>>(p, reduce_lanes<1, 32>(spread, Sum{}));
  }
  ptx::syncwarp();

  // A lane takes a block of keys.
  int counts[kWarpBlocks] = {};
  FOVEAL_NO_UNROLL
  for (int first = 0; first < blocks; first += 32) {
    const int block = min(first + ptx::lane(), blocks - 1);
    float scores[kWarpBlocks] = {};
    constexpr int kInFlight = T::kVariant.dim % 32 == 0 ? 32 : T::kVariant.dim % 8 == 0 ? 8 : 1;
    FOVEAL_NO_UNROLL
    for (int channel = 0; channel < T::kVariant.dim; channel += kInFlight) {
      float keys[kInFlight];
      FOVEAL_UNROLL
      for (int j = 0; j < kInFlight; ++j) keys[j] = rules::float_at(p.sol.means, s.index, block, kv_head, channel + j);
      FOVEAL_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        FOVEAL_UNROLL
        for (int i = 0; i < kWarpBlocks; ++i) scores[i] = ptx::fma(means[channel + j][i], keys[j], scores[i]);
      }
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kWarpBlocks; ++i) {
      const bool exists = first + ptx::lane() < blocks && i < q_blocks;
      const bool exact = exists && rules::is_exact(p, s, first_q_block + i, block, scores[i], thresholds[i]);
      const u32 votes = ptx::vote_ballot(exact);
      const int exact_before = counts[i] + ptx::popc(votes & ((1U << ptx::lane()) - 1));
      int* entries = reinterpret_cast<int*>(p.list.entries.row(s.index, first_q_block + i, head));
      if (exact) entries[exact_before] = block;
      if (exists && ptx::lane() == 0) rules::exact_word(p, s.index, head, first_q_block + i, first) = votes;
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
    rules::center_channel<Math<T::kFeatures.element>, 32>(p, s, head, item, ptx::lane(),
                                                          [](float x) { return reduce_lanes<1, 32>(x, Sum{}); });
  } else {
    route<T>(p, s, head, item * kWarpBlocks);
  }
}

}  // namespace foveal::cuda::sol
