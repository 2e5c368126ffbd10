// Which tiles of keys a prefill kernel visits, when it has_masks.
#pragma once

#include "cuda/device/ptx/math.cuh"
#include "cuda/device/ptx/thread.cuh"
#include "cuda/kernels/mask_summary/variant.h"
#include "rules/pattern.h"

namespace foveal::cuda {

struct KeyTile {
  int index;        // negative if there is none
  bool needs_mask;  // its scores need the dense mask and the pattern
};

// What all the masks do to a tile. `scanned` is its entry of the summary, which is read only if there is one.
FOVEAL_INLINE rules::Coverage coverage_of_tile(const rules::Features& f, const rules::Pattern& pattern,
                                               const u8* scanned, Range rows, Range keys) {
  const bool has_entries = f.mask != rules::Element::kNone || f.bits != rules::BitLayout::kNone;
  const auto coverage = has_summary(f) ? rules::Coverage(*scanned) : has_entries ? rules::kPartial : rules::kFull;
  return f.patterned() ? rules::both(coverage, pattern.coverage(rows, keys)) : coverage;
}

// The tiles of a range that are not hidden, in order. A whole warp walks together, and each lane judges one tile.
class TileWalk {
 public:
  FOVEAL_INLINE explicit TileWalk(Range tiles) : first_(tiles.begin - 32), end_(tiles.end) {}

  template <class CoverOf>
  FOVEAL_INLINE KeyTile next(CoverOf coverage_of) {
    while (ahead_ == 0) {
      first_ += 32;
      if (first_ >= end_) return {-1, false};
      const int tile = first_ + ptx::lane();
      const rules::Coverage coverage = coverage_of(min(tile, end_ - 1));
      ahead_ = ptx::vote_ballot(tile < end_ && coverage != rules::kEmpty);
      needs_mask_ = ptx::vote_ballot(coverage == rules::kPartial);
    }
    const int bit = ptx::lowest_bit(ahead_);
    ahead_ &= ahead_ - 1;
    return {first_ + bit, (needs_mask_ >> bit & 1) != 0};
  }

 private:
  int first_, end_;                 // of the 32 tiles in hand, and of the range
  u32 ahead_ = 0, needs_mask_ = 0;  // a bit for each
};

}  // namespace foveal::cuda
