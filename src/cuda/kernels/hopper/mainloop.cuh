// A warp that computes attention for 16 rows of every piece. `Steps` is its arithmetic.
#pragma once

#include "cuda/kernels/hopper/attention_16_bit.cuh"
#include "cuda/kernels/hopper/attention_8_bit.cuh"

namespace foveal::cuda::hopper {

// Waits for a piece and computes its first products q . k, with nothing to overlap. Returns false at the end.
template <class Attention>
FOVEAL_INLINE bool begin(Consumer& warp, Cursor& cursor, typename Attention::Dots& dots) {
  int tiles = WorkTile::kPause;
  while (tiles == WorkTile::kPause) tiles = warp.take(cursor);
  if (tiles == WorkTile::kExit) return false;
  warp.ping_pong_sync();
  Attention::issue_qk(dots, warp, cursor);
  warp.ping_pong_arrive();
  ptx::wgmma_wait<0>();
  return true;
}

// The whole algorithm.
template <class Attention>
FOVEAL_INLINE void attend(Consumer warp) {
  if (warp.group() == kVariant.warpgroups - 1) warp.ping_pong_arrive();
  Cursor cursor{};
  RowsCarry carry;
  typename Attention::Dots dots;
  while (begin<Attention>(warp, cursor, dots)) {
    for (bool more = true; more;) {
      Attention steps(warp, cursor);
      if (!cursor.is_later_segment()) warp.request_mask(cursor, cursor.info.tile);
      steps.weigh_first_tile(cursor, dots);
      while (!cursor.at_last_tile()) steps.weigh_next_tile(cursor);

      const Cursor ended = cursor;
      warp.wait_for_values(ended.stage);
      warp.ping_pong_sync();
      steps.issue_pv(ended.stage);
      if constexpr (kVariant.q_slots > 1 && kVariant.overlap > 0) {
        // The next piece is fetched under this one's last P V, and this one ends under the next one's first Q K. That
        // is issued even if there is no piece: with a branch around it, ptxas serialises all products.
        more = warp.take(cursor) > 0;
        Attention::issue_qk(dots, warp, cursor);
        warp.ping_pong_arrive();
        ptx::wgmma_wait<1>();
        warp.finish(ended, steps.end(ended.stage), carry);
        ptx::wgmma_wait<0>();
      } else {
        more = false;
        warp.ping_pong_arrive();
        ptx::wgmma_wait<0>();
        warp.finish(ended, steps.end(ended.stage), carry);
      }
    }
  }
  if (kVariant.out_panels > 0) ptx::tma_store_wait_read();
}

}  // namespace foveal::cuda::hopper
