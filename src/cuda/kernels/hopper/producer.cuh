// The warp that posts pieces of work, and loads their Q.
#pragma once

#include "cuda/device/tile_scheduler.cuh"
#include "cuda/device/tma_box.cuh"

namespace foveal::cuda::hopper {

FOVEAL_INLINE void load_queries(const HopperParams& params, const WorkTile& work, int slot, ptx::Mbarrier& ready) {
  const rules::Sequence& s = work.sequence;
  ptx::mbarrier_arrive_expect_tx(ready, sizeof(shared().q[slot]));
  FOVEAL_NO_UNROLL
  for (int group = 0; group < kVariant.warpgroups; ++group) {
    const int first = work.first_row + group * kWarpgroupRows;
    const BoxRows rows{{s.index, s.q_start + first}, work.head, kWarpgroupRows, {-first, s.q_len - first}};
    Box::of(params.q, params.problem.q, rows).load(shared().q[slot][group], kQueryPanelBytes, 0, ready);
  }
}

// A warpgroup that has no queries gets the nearest block.
FOVEAL_INLINE void load_quantized_queries(const HopperParams& params, const WorkTile& work, int slot,
                                          ptx::Mbarrier& ready) {
  constexpr int kBytes = kVariant.sizes().query_bytes();
  ptx::mbarrier_arrive_expect_tx(ready, kVariant.warpgroups * kBytes);
  FOVEAL_NO_UNROLL
  for (int group = 0; group < kVariant.warpgroups; ++group) {
    const int row = clamp(work.first_row + group * kWarpgroupRows, 0, work.sequence.q_len - 1);
    const i64 block = params.quantized.first_block(work.sequence) + quotient(row, kQuantizedRows);
    ptx::cp_async_bulk(ptx::shared_address(shared().q[slot][group]), params.quantized.queries(work.head, block), kBytes,
                       ready);
  }
}

// A piece that some warp could not finish is posted again when its slot comes round. So the CTA ends only after a whole
// lap with no work.
template <class Scheduler>
FOVEAL_INLINE void schedule_work(const HopperParams& params) {
  Scheduler scheduler(params);
  WorkSlot slots, last_slots;
  QuerySlot q_slots;
  for (int posted = 0, pauses = 0; pauses < kWorkSlots; ++posted) {
    const WorkSlot slot = slots.next();
    WorkTile& work = shared().work_tiles[slot.index];
    SoftmaxMode& mode = shared().modes[slot.index][ptx::lane() % kWarps];
    ptx::mbarrier_wait(shared().done[slot.index], slot.parity ^ 1);
    if (kFetchesLate && posted > 0) {
      const WorkSlot last = last_slots.next();
      ptx::mbarrier_wait(shared().closing[last.index], last.parity);
    }

    const bool again = kVariant.fixed_max() && posted >= kWorkSlots && ptx::vote_any(mode == kRunningMax);
    const bool has_work = again || scheduler.next(work);
    pauses = has_work ? 0 : pauses + 1;
    ptx::syncwarp();
    if (!again) mode = has_work ? kFixedMax : kSkip;
    if (!has_work) work.tiles.count = pauses < kWorkSlots ? WorkTile::kPause : WorkTile::kExit;
    ptx::syncwarp();
    ptx::mbarrier_arrive(shared().posted[slot.index]);

    ptx::Mbarrier& ready = shared().ready[slot.index];
    ptx::mbarrier_arrive(ready);
    if (has_work) {
      const QuerySlot q = q_slots.next();
      ptx::mbarrier_wait(shared().q_empty[q.index], q.parity ^ 1);
      if (ptx::elect_sync())
        (kVariant.quantized() ? load_quantized_queries : load_queries)(params, work, q.index, ready);
      if (posted == 0) ptx::mbarrier_wait(ready, 0);  // lets the first K overtake the second Q
    } else {
      ptx::mbarrier_arrive_elected(ready);
    }
    ptx::syncwarp();
  }
}

}  // namespace foveal::cuda::hopper
