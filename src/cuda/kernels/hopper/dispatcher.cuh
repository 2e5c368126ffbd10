// The warp that posts pieces of work, and loads their Q.
#pragma once

#include "cuda/kernels/hopper/box.cuh"
#include "cuda/kernels/hopper/schedule.cuh"

namespace foveal::cuda::hopper {

FOVEAL_INLINE void load_queries(const HopperParams& params, const Piece& piece, int slot, ptx::Barrier& ready) {
  const rules::Sequence& s = piece.sequence;
  ptx::arrive_expecting(ready, sizeof(shared().q[slot]));
  FOVEAL_NO_UNROLL
  for (int group = 0; group < kVariant.groups; ++group) {
    const int first = piece.first_row + group * kGroupRows;
    const BoxRows rows{{s.index, s.q_start + first}, piece.head, kGroupRows, {-first, s.q_len - first}};
    Box::of(params.q, params.problem.q, rows).load(shared().q[slot][group], kQueryPanelBytes, 0, ready);
  }
}

// A warpgroup that has no queries gets the nearest block.
FOVEAL_INLINE void load_quantized_queries(const HopperParams& params, const Piece& piece, int slot,
                                          ptx::Barrier& ready) {
  constexpr int kBytes = kVariant.sizes().query_bytes();
  ptx::arrive_expecting(ready, kVariant.groups * kBytes);
  FOVEAL_NO_UNROLL
  for (int group = 0; group < kVariant.groups; ++group) {
    const int row = clamp(piece.first_row + group * kGroupRows, 0, piece.sequence.q_len - 1);
    const i64 block = params.quantized.first_block(piece.sequence) + quotient(row, kQuantizedRows);
    ptx::load_bytes(ptx::shared_address(shared().q[slot][group]), params.quantized.queries(piece.head, block), kBytes,
                    ready);
  }
}

// A piece that some warp could not finish is posted again when its slot comes round. So the CTA ends only after a whole
// lap with no work.
template <class Schedule>
FOVEAL_INLINE void dispatch(const HopperParams& params) {
  Schedule schedule(params);
  PieceSlot slots, last_slots;
  QuerySlot q_slots;
  for (int posted = 0, pauses = 0; pauses < kPieces; ++posted) {
    const PieceSlot slot = slots.next();
    Piece& piece = shared().pieces[slot.index];
    Duty& duty = shared().duties[slot.index][ptx::lane() % kWarps];
    ptx::wait(shared().done[slot.index], slot.parity ^ 1);
    if (kDrawsLate && posted > 0) {
      const PieceSlot last = last_slots.next();
      ptx::wait(shared().closing[last.index], last.parity);
    }

    const bool again = kVariant.hopeful() && posted >= kPieces && ptx::any(duty == kCare);
    const bool has_work = again || schedule.next(piece);
    pauses = has_work ? 0 : pauses + 1;
    ptx::sync_warp();
    if (!again) duty = has_work ? kHope : kNothing;
    if (!has_work) piece.tiles.count = pauses < kPieces ? Piece::kPause : Piece::kExit;
    ptx::sync_warp();
    ptx::arrive(shared().posted[slot.index]);

    ptx::Barrier& ready = shared().ready[slot.index];
    ptx::arrive(ready);
    if (has_work) {
      const QuerySlot q = q_slots.next();
      ptx::wait(shared().q_empty[q.index], q.parity ^ 1);
      if (ptx::elect()) (kVariant.quantized() ? load_quantized_queries : load_queries)(params, piece, q.index, ready);
      if (posted == 0) ptx::wait(ready, 0);  // lets the first K overtake the second Q
    } else {
      ptx::arrive_once_per_warp(ready);
    }
    ptx::sync_warp();
  }
}

}  // namespace foveal::cuda::hopper
