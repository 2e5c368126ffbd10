// Decode in one launch: the new tokens' transforms, the append, attention split over the keys, and the merge. decode.h
// defines the terms.
//
// Decode only moves bytes: an SM of an H100 gets a tile of 8 KB every 400 to 600 cycles, and spends under 300
// instructions on it. So each team streams tiles through a ring of its own, and a CTA meets only where a sequence ends.
#pragma once

#include "cuda/device/fill_rows.cuh"
#include "cuda/kernels/decode/loader.cuh"
#include "cuda/kernels/decode/new_tokens.cuh"
#include "cuda/kernels/decode/split_kv.cuh"

namespace foveal::cuda::decoding {

// The last teams take them, since the first have the most stored keys.
FOVEAL_INLINE void attend_to_new_tokens(WarpAttention& attention, const rules::Sequence& s, Shared& shared) {
  FOVEAL_NO_UNROLL
  for (int first = 0; first < kNewTiles; first += kWarpGroups) {
    const int tile = first + kWarpGroups - 1 - warp_group();
    if (tile >= kNewTiles) return;
    attention.attend(shared, shared.new_tile(tile), {s.first_new_key() + tile * kTileKeys, s.keys.end},
                     /*needs_mask=*/true);
    sync_warp_group();
  }
}

// A kernel that starts early gets the SMs that are left over. Those are unevenly spread over the GPU's groups of SMs,
// so a next decode would read more slowly from them, and only a short one gains.
FOVEAL_INLINE bool admits_next_kernel(const RowBlock& block, const Scheduler& scheduler, const KvSplit& first) {
  return block.params.beside_prefill || (first.steps <= kStages && !scheduler.goes_on_at(first.steps));
}

// With the CTA of the next head, if they are a pair. A piece that the ring holds whole is requested at once anyway.
FOVEAL_INLINE bool keeps_step(const RowBlock& block, const KvSplit& split) {
  return kVariant.may_pair_heads() && block.params.pairs_heads && split.steps > kStages;
}

FOVEAL_INLINE void attend_to_share(const RowBlock& block, const Scheduler& scheduler, Loader& loader, Shared& shared) {
  loader.start(scheduler);
  KvSplit split = scheduler.split(0);
  NewTokens tokens(block);
  tokens.fetch(split);  // before the tiles, so that they are rotated while those are on their way
  ptx::syncwarp();      // or the compiler sinks those loads below the branch and the copies
  if (scheduler.idle()) return;

  FOVEAL_UNROLL
  for (int step = 0; step < kStages; ++step) loader.request(scheduler, step, shared.stage(step));
  if (kVariant.pdl && admits_next_kernel(block, scheduler, split)) ptx::griddep_launch_dependents();
  tokens.clear_unused(shared);
  if constexpr (kCluster > 1) ClusterMerge::open(shared.inbox, block.rows_of(split.sequence.q_len));

  for (int step = 0;;) {
    const rules::Sequence& s = split.sequence;
    WarpAttention attention(block, s);
    bool missing = ptx::syncthreads_or(tokens.store(split, shared));
    if (split.takes_new) attend_to_new_tokens(attention, s, shared);
    if constexpr (kCluster > 1) ptx::cluster_wait();

    const int stop = step + split.steps;
    const KvSplit next = scheduler.goes_on_at(stop) ? scheduler.split(stop) : split;
    if (scheduler.goes_on_at(stop)) tokens.fetch(next);

    const bool in_step = keeps_step(block, split);
    Range keys{split.first_key + warp_group() * kTileKeys, block.stored_keys(s).end};
    TileCarry carries[kRowTiles];
    FOVEAL_NO_UNROLL
    for (bool is_first = true;; is_first = false) {
      const int segment_end = kVariant.long_sums ? min(stop, step + kVariant.segment_steps()) : stop;
      FOVEAL_NO_UNROLL
      for (; step < segment_end; ++step, keys.begin += Scheduler::kKeyStride) {
        const Loader::Content content = loader.wait();
        if (in_step) ptx::cluster_arrive();
        const bool needs_mask = content == Loader::kMixedKeys;
        if (Loader::has_keys(content)) attention.attend(shared, shared.stage(step), keys, needs_mask);
        missing |= content == Loader::kMissing;
        sync_warp_group();
        if (in_step) ptx::cluster_wait();
        loader.request(scheduler, step + kStages, shared.stage(step));
      }
      if (!kVariant.long_sums) break;
      attention.end_segment(carries, is_first, step == stop);
      if (step == stop) break;
    }

    if (k8BitCache && !(rules::is_stored_scale(block.k_scale) && rules::is_stored_scale(block.v_scale))) {
      attention.poison_with_nan();
      report(block.p, rules::kBadScale);
    }
    if (missing) {
      attention.poison_with_nan();
      report(block.p, loader.faults());
    }
    finish(block, split, attention, shared);
    if (!scheduler.goes_on_at(stop)) return;
    split = next;
  }
}

// The warps of all CTAs that share these sequences take turns at them.
FOVEAL_INLINE void fill_sequences(const RowBlock& block, Range sequences) {
  const Range heads{block.kv_head * block.p.group, (block.kv_head + 1) * block.p.group};
  FOVEAL_NO_UNROLL
  for (int i = sequences.begin + ptx::cta(0) * kWarps + warp(); i < sequences.end; i += ptx::ctas(0) * kWarps) {
    const rules::Sequence s = block.sequence(i);
    if (block.needs_fill(s)) fill_padding<kFeatures.output_element()>(block.p, s, heads, {ptx::lane(), 32});
  }
}

FOVEAL_INLINE bool fills_unowned_rows(const RowBlock& block) {
  if (!kVariant.has_q_offsets || !block.params.q_lens.contains(0) || ptx::cta(2) > 0) return false;
  return rules::owned_packed_rows(block.p).size() < block.p.q_rows;
}

FOVEAL_KERNEL(foveal_decode, DecodeParams, kThreads, 1) {
  Shared& shared = ptx::shared_memory<Shared>();
  if (kVariant.pdl) ptx::griddep_wait();
  const RowBlock block(params);
  Loader loader(block);
  const Scheduler scheduler(block, shared);
  attend_to_share(block, scheduler, loader, shared);
  if (scheduler.has_rows_to_fill() && block.leads()) fill_sequences(block, scheduler.sequences());
  if (fills_unowned_rows(block)) {
    const int cta = ptx::cta(1) * ptx::ctas(0) + ptx::cta(0), ctas = ptx::ctas(1) * ptx::ctas(0);
    fill_unowned_rows<kFeatures.output_element()>(block.p, {cta * kThreads + ptx::thread(), ctas * kThreads});
  }
}

}  // namespace foveal::cuda::decoding
