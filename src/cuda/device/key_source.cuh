// A key source says which tiles of keys a tile of rows visits. KeyRangeSource is a range, less the tiles that masks
// hide.
#pragma once

#include "cuda/device/mask_summary.h"
#include "cuda/device/ptx/math.cuh"
#include "cuda/device/ptx/thread.cuh"
#include "rules/pattern.h"

namespace foveal::cuda {

struct KeyTile {
  int index;        // negative if there is none
  bool needs_mask;  // the dense mask or the pattern changes some of its scores
};

// What all the masks do to a tile. `scanned` is the tile's entry of the summary, which is read only if there is one.
FOVEAL_INLINE rules::Coverage coverage_of_tile(const rules::Features& f, const rules::Pattern& pattern,
                                               const u8* scanned, Range rows, Range keys) {
  const bool has_entries = f.mask != rules::Element::kNone || f.bits != rules::BitLayout::kNone;
  const auto coverage = has_summary(f) ? rules::Coverage(*scanned) : has_entries ? rules::kPartial : rules::kFull;
  return f.patterned() ? rules::both(coverage, pattern.coverage(rows, keys)) : coverage;
}

// A whole warp iterates together. With masks each lane finds the coverage of one tile, 32 tiles at a time.
template <bool kMasked, bool kBackwards = false>
class KeyRangeSource {
 public:
  static_assert(!kMasked || !kBackwards);

  FOVEAL_INLINE explicit KeyRangeSource(Range tiles) : left_{tiles.begin - (kMasked ? 32 : 0), tiles.end} {}

  template <class CoverageOf>
  FOVEAL_INLINE KeyTile next(CoverageOf coverage_of) {
    if constexpr (kMasked) return next_shown(coverage_of);
    return {left_.empty() ? -1 : kBackwards ? --left_.end : left_.begin++, false};
  }

 private:
  template <class CoverageOf>
  FOVEAL_INLINE KeyTile next_shown(CoverageOf coverage_of) {
    while (ahead_ == 0) {
      left_.begin += 32;
      if (left_.empty()) return {-1, false};
      const int tile = left_.begin + ptx::lane();
      const rules::Coverage coverage = coverage_of(min(tile, left_.end - 1));
      ahead_ = ptx::vote_ballot(tile < left_.end && coverage != rules::kEmpty);
      needs_mask_ = ptx::vote_ballot(coverage == rules::kPartial);
    }
    const int bit = ptx::lowest_bit(ahead_);
    ahead_ &= ahead_ - 1;
    return {left_.begin + bit, (needs_mask_ >> bit & 1) != 0};
  }

  Range left_;
  u32 ahead_ = 0, needs_mask_ = 0;  // a bit for each of the 32 tiles from left_.begin on
};

}  // namespace foveal::cuda
