// Decode in one launch: the new tokens' transforms, the append, split-KV attention, and the merge. variant.h defines
// the terms, and warp_attention.cuh has the main loop's body.
//
// Decode only moves bytes: an SM of an H100 gets a tile of 8 KB every 400 to 600 cycles, and spends under 300
// instructions on it. So each warp group streams tiles through stages of its own, and a CTA syncs only where a sequence
// ends.
#pragma once

#include "cuda/device/fill_rows.cuh"
#include "cuda/kernels/decode/loader.cuh"
#include "cuda/kernels/decode/new_tokens.cuh"
#include "cuda/kernels/decode/split_kv.cuh"

namespace foveal::cuda::decode {

// The last warp groups take the new tokens, since the first have the most stored keys.
template <class T>
FOVEAL_INLINE void attend_to_new_tokens(WarpAttention<T>& attention, const rules::Sequence& s, Shared<T>& shared) {
  FOVEAL_NO_UNROLL
  for (int first = 0; first < T::kNewTiles; first += T::kWarpGroups) {
    const int tile = first + T::kWarpGroups - 1 - warp_group<T>();
    const Range keys{s.first_new_key() + tile * kTileKeys, s.keys.end};
    tile < T::kNewTiles ? attention.attend_to_tile(shared, shared.new_tile(tile), keys, /*needs_mask=*/true)
                        : attention.skip_tile();
    sync_warp_group<T>();
  }
}

// A dependent kernel that starts early gets the SMs that are left over. Those are unevenly spread over the GPCs, so a
// next decode would read more slowly, and only a short one gains.
template <class T>
FOVEAL_INLINE bool launches_dependents_early(const RowBlock<T>& block, const Scheduler<T>& scheduler,
                                             const KvSplit& first) {
  return block.params.beside_prefill || (first.steps <= T::kStages && !scheduler.goes_on_at(first.steps));
}

// Whether the CTA keeps step with that of the paired head. A split that fits the stages is requested at once anyway.
template <class T>
FOVEAL_INLINE bool keeps_step(const RowBlock<T>& block, const KvSplit& split) {
  return T::kVariant.may_pair_heads() && block.params.pairs_heads && split.steps > T::kStages;
}

template <class T>
FOVEAL_INLINE void mainloop(const RowBlock<T>& block, const Scheduler<T>& scheduler, Loader<T>& loader,
                            Shared<T>& shared) {
  loader.start(scheduler);
  KvSplit split = scheduler.split(0);
  NewTokens<T> tokens(block);
  tokens.fetch(split);  // before the tiles, so that the tokens are rotated while the tiles are in flight
  ptx::syncwarp();      // or the compiler sinks those loads below the branch and the copies
  if (scheduler.idle()) return;

  FOVEAL_UNROLL
  for (int step = 0; step < T::kStages; ++step) loader.request(scheduler, step, shared.stage(step));
  if (T::kVariant.pdl && launches_dependents_early(block, scheduler, split)) ptx::griddep_launch_dependents();
  if constexpr (T::kAppends && !T::kNvfp4Cache) tokens.clear_unused(shared);
  if constexpr (T::kCluster > 1) ClusterMerge<T>::open(shared.inbox, block.rows_of(split.sequence.q_len));

  for (int step = 0;;) {
    const rules::Sequence& s = split.sequence;
    WarpAttention<T> attention(block, s);
    bool missing = ptx::syncthreads_or(tokens.store(split, shared));
    if (split.takes_new) {
      if constexpr (T::kAppends && T::kNvfp4Cache) tokens.encode_nvfp4(s, shared);
      attend_to_new_tokens(attention, s, shared);
    }
    if constexpr (T::kCluster > 1) ptx::cluster_wait();

    if (const int fault = block.fault_of(s)) {  // here, while the first tile is in flight
      attention.poison_with_nan();
      report(block.p, fault);
    }

    const int stop = step + split.steps;
    const KvSplit next = scheduler.goes_on_at(stop) ? scheduler.split(stop) : split;
    if (scheduler.goes_on_at(stop)) tokens.fetch(next);

    const bool in_step = keeps_step(block, split);
    Range keys{split.first_key + warp_group<T>() * kTileKeys, block.stored_keys(s).end};
    TileCarry<T> carries[T::kRowTiles];
    FOVEAL_NO_UNROLL
    for (bool is_first = true;; is_first = false) {
      const int segment_end = T::kVariant.long_sums ? min(stop, step + T::kVariant.segment_steps()) : stop;
      FOVEAL_NO_UNROLL
      for (; step < segment_end; ++step, keys.begin += Scheduler<T>::kKeyStride) {
        const typename Loader<T>::Content content = loader.wait();
        if (in_step) ptx::cluster_arrive();
        const bool needs_mask = content == Loader<T>::kKeysToMask;
        Loader<T>::has_keys(content)
            ? attention.attend_to_tile(shared, shared.stage(step), keys, needs_mask, loader.listed())
            : attention.skip_tile();
        missing |= content == Loader<T>::kMissing;
        sync_warp_group<T>();
        if (in_step) ptx::cluster_wait();
        loader.request(scheduler, step + T::kStages, shared.stage(step));
      }
      if (!T::kVariant.long_sums) break;
      attention.end_segment(carries, is_first, step == stop);
      if (step == stop) break;
    }

    if (missing) {
      attention.poison_with_nan();
      report(block.p, loader.faults());
    }
    epilogue(block, split, attention, shared);
    if (!scheduler.goes_on_at(stop)) return;
    split = next;
  }
}

// The warps of all CTAs that share these sequences take them in turn.
template <class T>
FOVEAL_INLINE void fill_sequences(const RowBlock<T>& block, Range sequences) {
  const Range heads{block.kv_head * block.p.group, (block.kv_head + 1) * block.p.group};
  FOVEAL_NO_UNROLL
  for (int i = sequences.begin + ptx::cta(0) * T::kWarps + warp(); i < sequences.end; i += ptx::ctas(0) * T::kWarps) {
    const rules::Sequence s = block.sequence(i);
    if (block.needs_fill(s)) fill_padding<T::kFeatures.output_element()>(block.p, s, heads, {ptx::lane(), 32});
  }
}

template <class T>
FOVEAL_INLINE bool fills_unowned_rows(const RowBlock<T>& block) {
  if (!T::kVariant.has_q_offsets || !block.params.q_lens.contains(0) || ptx::cta(2) > 0) return false;
  return rules::owned_packed_rows(block.p).size() < block.p.q_rows;
}

template <class T>
FOVEAL_INLINE void kernel(const Params& params) {
  static_assert(sizeof(Shared<T>) <= T::kVariant.shared_bytes() &&
                sizeof(PartialRow<T>) == T::kVariant.partial_bytes());
  Shared<T>& shared = ptx::shared_memory<Shared<T>>();
  if (T::kVariant.pdl) ptx::griddep_wait();
  const RowBlock<T> block(params);
  Loader<T> loader(block);
  const Scheduler<T> scheduler(block, shared);
  mainloop(block, scheduler, loader, shared);
  if (scheduler.has_rows_to_fill() && block.leads()) fill_sequences(block, scheduler.sequences());
  if (fills_unowned_rows(block)) {
    const int cta = ptx::cta(1) * ptx::ctas(0) + ptx::cta(0), ctas = ptx::ctas(1) * ptx::ctas(0);
    fill_unowned_rows<T::kFeatures.output_element()>(block.p, {cta * T::kThreads + ptx::thread(), ctas * T::kThreads});
  }
}

}  // namespace foveal::cuda::decode
