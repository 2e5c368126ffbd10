// The pipeline of a persistent kernel: the mbarriers and work tiles in shared memory through which its warps talk.
//
// The scheduler warp posts work tiles, two loader warps fill stages of K and V, and the consumer warps empty them. This
// and the other parts of such a kernel (tile_scheduler, tma_loader, split_kv, tma_epilogue) take a traits type T like
// that of cuda/kernels/hopper/traits.cuh.
#pragma once

#include "cuda/device/key_source.cuh"
#include "cuda/device/persistent.h"
#include "cuda/device/ptx/mbarrier.cuh"

namespace foveal::cuda {

// One tile of one head's queries, or of packed rows, with all of its key tiles or one split of them.
struct WorkTile {
  static constexpr int kPause = 0, kExit = -1;   // as tiles.count: no work now, and none ever
  static constexpr int kWhole = kMaxTokens * 2;  // as first_partial

  KeyTiles tiles;
  rules::Sequence sequence;
  int head, first_row;
  int first_cta = 0, last_cta = 0;  // that have a split of the same queries
  bool faulty[2] = {};              // a page or a scale of K, and of V, is bad

  // With packed rows, of which `head` is the first's.
  int row_end = 0;
  int first_partial = kWhole;      // the row of the workspace that stands for row 0
  float k_scale = 1, v_scale = 1;  // of a cache whose codes are multiplied as they are

  FOVEAL_INLINE bool is_faulty() const { return faulty[0] | faulty[1]; }
  FOVEAL_INLINE bool has_rows_for(int warpgroup) const {
    return Range{0, row_end}.contains(first_row + warpgroup * kWarpgroupRows);
  }
};

// With masks, K's loader says which tile of keys is in a stage, and which will follow.
struct KeyTileInfo {
  KeyTile tile, next;  // counted from the work tile's first
};

// A slot of a circular buffer, and the phase of its mbarriers on this lap.
template <int kSlots>
struct PipelineState {
  int index = 0, parity = 0;

  FOVEAL_INLINE PipelineState next() {
    const PipelineState current = *this;
    if (++index == kSlots) {
      index = 0;
      parity ^= 1;
    }
    return current;
  }
};

template <class T>
using WorkSlot = PipelineState<T::kWorkSlots>;
template <class T>
using QuerySlot = PipelineState<T::kQuerySlots>;
template <class T>
using Stage = PipelineState<T::kStages>;

// Full when the copy has landed; empty when every consumer warp has read the stage.
struct StageBarriers {
  ptx::Mbarrier full, empty;
};

// With T::kFetchesLate, a CTA fetches its next work tile only when the last has this many key tiles left to load.
constexpr int kLastTiles = 3;

template <class T>
struct Pipeline {
  StageBarriers k[T::kStages], v[T::kStages];
  ptx::Mbarrier q_empty[T::kQuerySlots];
  // A work tile is posted for the loaders, ready for the consumers once its Q has landed, and done when all have read
  // it.
  ptx::Mbarrier posted[T::kWorkSlots], ready[T::kWorkSlots], done[T::kWorkSlots];
  ptx::Mbarrier nearly_loaded[T::kWorkSlots];  // with T::kFetchesLate
  ptx::Mbarrier all_saved;                     // with packed rows: the merge may begin
  KeyTileInfo key_tiles[T::kStages];
  WorkTile work[T::kWorkSlots];

  // One thread calls this.
  FOVEAL_INLINE void init() {
    constexpr int kGatherers = 32 * T::kGatherWarps, kLanesWithTerms = T::kFeatures.listed() ? 32 : 0;
    for (int stage = 0; stage < T::kStages; ++stage) {
      ptx::mbarrier_init(k[stage].full, T::kConsumersUpcast ? 32 * T::kValueWarps
                                        : T::kGathers       ? kGatherers
                                                            : kLanesWithTerms + 1);
      ptx::mbarrier_init(v[stage].full, T::kGathers ? kGatherers : 1);
      ptx::mbarrier_init(k[stage].empty, T::kSharesTiles ? T::kConsumerWarps : T::kScoreWarps);
      ptx::mbarrier_init(v[stage].empty, T::kValueWarps);
    }
    for (ptx::Mbarrier& empty : q_empty) ptx::mbarrier_init(empty, T::kScoreWarps);
    if (T::kPacked) ptx::mbarrier_init(all_saved, 1);
    // Every lane that touches a work tile arrives itself, since racecheck does not let one lane stand for its warp.
    for (int slot = 0; slot < T::kWorkSlots; ++slot) {
      ptx::mbarrier_init(posted[slot], 32);
      ptx::mbarrier_init(ready[slot], 32 + max(kGatherers, 1));  // and the copy of Q
      if (T::kFetchesLate) ptx::mbarrier_init(nearly_loaded[slot], 1);
      ptx::mbarrier_init(done[slot], 32 * (T::kConsumerWarps + T::kLoaderWarps));
    }
    ptx::fence_mbarrier_init();
  }
};

}  // namespace foveal::cuda
