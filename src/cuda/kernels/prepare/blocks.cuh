// A token on its way into or out of a cache with block scales. A RoPE pair's channels lie on one lane, and a block's on
// others, so the warp passes the token's rows through shared memory.
#pragma once

#include "cuda/kernels/prepare/move.cuh"

namespace foveal::cuda::prepare {

// Takes some heads from `buffer` to the cache or, in a gather, the other way. With staging, `buffer` ends up with the
// values that the cache holds.
template <class T>
FOVEAL_INLINE void convert_runs(const rules::Problem& p, const Move& move, Range heads, int channels, Heads buffer) {
  using Run = rules::Run<typename Cache<T>::Format>;
  const rules::Kv kv = kv_of(move.operand);
  const Heads cached = T::kVariant.gathers ? move.from : move.to;
  const int row_runs = quotient(channels, rules::kRunChannels), runs = heads.size() * row_runs;
  FOVEAL_NO_UNROLL
  for (int first = 0; first < runs; first += 32) {
    const bool is_own = first + ptx::lane() < runs;
    const int index = min(first + ptx::lane(), runs - 1), head = heads.begin + quotient(index, row_runs);
    const int channel = (index - (head - heads.begin) * row_runs) * rules::kRunChannels;
    char* values = buffer.row(head) + channel * buffer.channel;
    const auto row = rules::BlockRow::of(p, cached.slot, head, kv);
    Run run{};
    if constexpr (T::kVariant.gathers) {
      if (cached.data) run = Run::load(row, channel);
    } else {
      run = Cache<T>::encode_run(values, channel, Cache<T>::scale(p, head, kv));
      if (is_own && cached.data) run.store(row, channel);
    }
    if constexpr (T::kVariant.staging) {
      float x[rules::kRunChannels];
      Cache<T>::decode(run, Cache<T>::scale(p, head, kv), x);
      ptx::syncwarp();  // spare lanes have read the last run too
      if (is_own) Cache<T>::RunChannels::pack(x).store(values);
    }
  }
}

template <class T>
FOVEAL_INLINE void move_blocks(const Params& params, const rules::Sequence& s, const Move& move) {
  const rules::Problem& p = params.problem;
  constexpr int kBytes = rules::bytes_of(T::kFeatures.element);
  char* own = ptx::shared_memory<BlockBuffers>().bytes[ptx::thread() / 32];
  const int channels = move.operand == kV ? p.v_dim : p.dim, pitch = channels * kBytes;
  const int heads_at_once = quotient(BlockBuffers::kWarpBytes, pitch);
  FOVEAL_NO_UNROLL
  for (int first = 0; first < p.kv_heads; first += heads_at_once) {
    const Range heads{first, min(first + heads_at_once, p.kv_heads)};
    const Heads buffer{own - i64{first} * pitch, pitch, kBytes};
    if (!T::kVariant.gathers) {
      move_heads<T, false>(params, s, {move.operand, move.position, move.token, move.from, buffer}, heads);
      ptx::syncwarp();
    }
    convert_runs<T>(p, move, heads, channels, buffer);
    ptx::syncwarp();
    if (T::kVariant.staging && move.staged.data) {
      move_heads<T, true>(params, s, {move.operand, move.position, move.token, buffer, {}, move.staged, move.lost},
                          heads);
      ptx::syncwarp();
    }
  }
}

template <class T>
FOVEAL_INLINE void move_token(const Params& params, const rules::Sequence& s, const Move& move) {
  const rules::Problem& p = params.problem;
  if constexpr (rules::CacheFormat::of(T::kFeatures).has_blocks()) {
    if (move.operand != kQ) return move_blocks<T>(params, s, move);
  }
  move_heads<T, T::kVariant.gathers>(params, s, move, {0, move.operand == kQ ? p.heads : p.kv_heads});
}

}  // namespace foveal::cuda::prepare
