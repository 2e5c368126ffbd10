// Which tiles of keys a prefill kernel visits, when it has_masks.
#pragma once

#include "cuda/kernels/mask_summary.h"
#include "cuda/kernels/ptx/math.cuh"
#include "cuda/kernels/ptx/thread.cuh"
#include "rules/pattern.h"

namespace foveal::cuda {

struct KeyTile {
  int index;   // negative if there is none
  bool mixed;  // its scores need the dense mask and the pattern
};

// What all the masks do to a tile. `scanned` is its entry of the summary, which is read only if there is one.
FOVEAL_INLINE rules::Cover cover_of_tile(const rules::Features& f, const rules::Pattern& pattern, const u8* scanned,
                                         Range rows, Range keys) {
  const bool has_entries = f.mask != rules::Element::kNone || f.bits != rules::BitLayout::kNone;
  const auto cover = has_summary(f) ? rules::Cover(*scanned) : has_entries ? rules::kMixed : rules::kShown;
  return f.patterned() ? rules::both(cover, pattern.cover(rows, keys)) : cover;
}

// The tiles of a range that are not hidden, in order. A whole warp walks together, and each lane judges one tile.
class TileWalk {
 public:
  FOVEAL_INLINE explicit TileWalk(Range tiles) : first_(tiles.begin - 32), end_(tiles.end) {}

  template <class CoverOf>
  FOVEAL_INLINE KeyTile next(CoverOf cover_of) {
    while (ahead_ == 0) {
      first_ += 32;
      if (first_ >= end_) return {-1, false};
      const int tile = first_ + ptx::lane();
      const rules::Cover cover = cover_of(min(tile, end_ - 1));
      ahead_ = ptx::ballot(tile < end_ && cover != rules::kHidden);
      mixed_ = ptx::ballot(cover == rules::kMixed);
    }
    const int bit = ptx::lowest_bit(ahead_);
    ahead_ &= ahead_ - 1;
    return {first_ + bit, (mixed_ >> bit & 1) != 0};
  }

 private:
  int first_, end_;            // of the 32 tiles in hand, and of the range
  u32 ahead_ = 0, mixed_ = 0;  // a bit for each
};

}  // namespace foveal::cuda
