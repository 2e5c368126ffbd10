// A warp that computes attention for 16 rows of every piece. `Steps` is its arithmetic.
#pragma once

#include "cuda/kernels/hopper/steps_16_bit.cuh"
#include "cuda/kernels/hopper/steps_8_bit.cuh"

namespace foveal::cuda::hopper {

// Waits for a piece and computes its first products q . k, with nothing to overlap. Returns false at the end.
template <class Steps>
FOVEAL_INLINE bool begin(Warp& warp, Task& task, typename Steps::Dots& dots) {
  int tiles = Piece::kPause;
  while (tiles == Piece::kPause) tiles = warp.take(task);
  if (tiles == Piece::kExit) return false;
  warp.take_turn();
  Steps::issue_dots(dots, warp, task);
  warp.pass_turn();
  ptx::wait_products<0>();
  return true;
}

// The whole algorithm.
template <class Steps>
FOVEAL_INLINE void attend(Warp warp) {
  if (warp.group() == kVariant.groups - 1) warp.pass_turn();
  Task task{};
  RowsCarry carry;
  typename Steps::Dots dots;
  while (begin<Steps>(warp, task, dots)) {
    for (bool more = true; more;) {
      Steps steps(warp, task);
      if (!task.is_later_segment()) warp.request_mask(task, task.note.tile);
      steps.weigh_first_tile(task, dots);
      while (!task.at_last_tile()) steps.weigh_next_tile(task);

      const Task ended = task;
      warp.wait_for_values(ended.stage);
      warp.take_turn();
      steps.issue_values(ended.stage);
      if constexpr (kVariant.q_slots > 1 && kVariant.overlap > 0) {
        // The next piece is fetched under this one's last P V, and this one ends under the next one's first Q K. That
        // is issued even if there is no piece: with a branch around it, ptxas serialises all products.
        more = warp.take(task) > 0;
        Steps::issue_dots(dots, warp, task);
        warp.pass_turn();
        ptx::wait_products<1>();
        warp.finish(ended, steps.end(ended.stage), carry);
        ptx::wait_products<0>();
      } else {
        more = false;
        warp.pass_turn();
        ptx::wait_products<0>();
        warp.finish(ended, steps.end(ended.stage), carry);
      }
    }
  }
  if (kVariant.out_panels > 0) ptx::wait_until_boxes_are_read();
}

}  // namespace foveal::cuda::hopper
