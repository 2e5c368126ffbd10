// The producer warpgroup: a warp that posts work tiles and loads their Q, the loaders of K and V, and a warp that fills
// the rows that have no query. With packed rows in 16 bits, that last warp loads Q instead.
#pragma once

#include "cuda/device/gather_loader.cuh"
#include "cuda/device/step_scheduler.cuh"
#include "cuda/device/tile_scheduler.cuh"
#include "cuda/device/tma_loader.cuh"
#include "cuda/kernels/hopper/traits.cuh"

namespace foveal::cuda::hopper {

template <class T>
FOVEAL_INLINE void load_queries(const Params& params, const WorkTile& work, int slot, ptx::Mbarrier& ready) {
  const rules::Sequence& s = work.sequence;
  ptx::mbarrier_arrive_expect_tx(ready, sizeof(T::shared().q[slot]));
  FOVEAL_NO_UNROLL
  for (int group = 0; group < T::kWarpgroups; ++group) {
    const int first = work.first_row + group * kWarpgroupRows;
    const BoxRows rows{{s.index, s.q_start + first}, work.head, kWarpgroupRows, {-first, s.q_len - first}};
    Box::of<T>(params.q, params.problem.q, rows).load(T::shared().q[slot][group], T::kQueryPanelBytes, 0, ready);
  }
}

// A warpgroup that has no queries gets the nearest block.
template <class T>
FOVEAL_INLINE void load_quantized_queries(const Params& params, const WorkTile& work, int slot, ptx::Mbarrier& ready) {
  constexpr int kBytes = T::kSizes.query_bytes();
  ptx::mbarrier_arrive_expect_tx(ready, T::kWarpgroups * kBytes);
  FOVEAL_NO_UNROLL
  for (int group = 0; group < T::kWarpgroups; ++group) {
    const int row = clamp(work.first_row + group * kWarpgroupRows, 0, work.sequence.q_len - 1);
    const i64 block = params.quantized.first_block(work.sequence) + quotient(row, kQuantizedRows);
    ptx::cp_async_bulk(ptx::shared_address(T::shared().q[slot][group]), params.quantized.queries(work.head, block),
                       kBytes, ready);
  }
}

// A work tile in which a fixed row max overflowed is posted again when its slot comes round. So the CTA ends only after
// a whole lap with no work.
template <class T, class Scheduler>
FOVEAL_INLINE void schedule_work(const Params& params) {
  Scheduler scheduler(params);
  WorkSlot<T> slots, last_slots;
  QuerySlot<T> q_slots;
  for (int posted = 0, pauses = 0; pauses < T::kWorkSlots; ++posted) {
    const WorkSlot<T> slot = slots.next();
    WorkTile& work = T::pipeline().work[slot.index];
    SoftmaxMode& mode = T::shared().modes[slot.index][ptx::lane() % T::kConsumerWarps];
    ptx::mbarrier_wait(T::pipeline().done[slot.index], slot.parity ^ 1);
    if (T::kFetchesLate && posted > 0) {
      const WorkSlot<T> last = last_slots.next();
      ptx::mbarrier_wait(T::pipeline().nearly_loaded[last.index], last.parity);
    }

    const bool again = T::kVariant.fixed_max() && posted >= T::kWorkSlots && ptx::vote_any(mode == kRunningMax);
    const bool has_work = again || scheduler.next(work);
    pauses = has_work ? 0 : pauses + 1;
    ptx::syncwarp();
    if (!again) mode = has_work ? kFixedMax : kSkip;
    if (!has_work) work.tiles.count = pauses < T::kWorkSlots ? WorkTile::kPause : WorkTile::kExit;
    ptx::syncwarp();
    ptx::mbarrier_arrive(T::pipeline().posted[slot.index]);

    ptx::Mbarrier& ready = T::pipeline().ready[slot.index];
    ptx::mbarrier_arrive(ready);
    if (T::kGatherWarps > 0) continue;
    if (has_work) {
      const QuerySlot<T> q = q_slots.next();
      ptx::mbarrier_wait(T::pipeline().q_empty[q.index], q.parity ^ 1);
      if (ptx::elect_sync())
        (T::kQuantized ? load_quantized_queries<T> : load_queries<T>)(params, work, q.index, ready);
      if (posted == 0) ptx::mbarrier_wait(ready, 0);  // lets the first K overtake the second Q
    } else {
      ptx::mbarrier_arrive_elected(ready);
    }
    ptx::syncwarp();
  }
  ptx::griddep_launch_dependents();
  if constexpr (T::kPacked) scheduler.finish(T::pipeline().all_saved);
}

template <class T>
FOVEAL_INLINE void fill_rows_without_queries(const Params& params) {
  constexpr Element kOutput = T::kFeatures.output_element();
  const rules::Problem& p = params.problem;
  int pairs = p.batch * p.heads;
  if constexpr (T::kPacked) pairs = T::shared().plan.has_rows_to_fill ? pairs : 0;
  FOVEAL_NO_UNROLL
  for (int pair = ptx::cta(); pair < pairs; pair += ptx::ctas()) {
    const rules::Sequence s = rules::sequence_of(T::kFeatures, p, quotient(pair, p.heads));
    const int head = pair - s.index * p.heads;
    if (params.q_lens.contains(s.q_len)) fill_padding<kOutput>(p, s, {head, head + 1}, {ptx::lane(), 32});
  }
  if (params.q_lens.contains(0)) fill_unowned_rows<kOutput>(p, {ptx::cta() * 32 + ptx::lane(), ptx::ctas() * 32});
}

template <class T>
FOVEAL_INLINE void produce(const Params& params, int warp) {
  if (warp == 0) {
    using Unpacked = Select<T::kDynamic, DynamicScheduler<T>, StreamKScheduler<T>>;
    schedule_work<T, Select<T::kPacked, StepScheduler<T>, Unpacked>>(params);
    if (ptx::cta() == ptx::ctas() - 1) ptx::griddep_wait_at_exit();
  } else if (const int from_last = T::kProducerWarps - 1 - warp; from_last < max(T::kGatherWarps, 1)) {
    if constexpr (T::kGatherWarps > 0) GatherLoader<T>(params, from_last).run();
    if (T::kFeatures.ragged && from_last == 0) fill_rows_without_queries<T>(params);
  } else if constexpr (!T::kGathers) {
    if (warp == 1) {
      TmaLoader<T, rules::Kv::kKey>(params).run();
    } else if constexpr (!T::kSharesTiles) {
      TmaLoader<T, rules::Kv::kValue>(params).run();
    }
  }
}

}  // namespace foveal::cuda::hopper
