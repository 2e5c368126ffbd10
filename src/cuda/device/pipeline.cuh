// The shared memory of the Hopper kernel, through which its three roles talk.
#pragma once

#include "cuda/device/dense_mask.cuh"
#include "cuda/device/key_source.cuh"
#include "cuda/device/ptx/mbarrier.cuh"
#include "cuda/kernels/hopper/variant.h"

namespace foveal::cuda::hopper {

constexpr rules::Features kFeatures = kVariant.features;
constexpr Element kType = kFeatures.element;
constexpr int kRows = kVariant.rows(), kKeys = kVariant.keys, kWarps = kRows / kWarpRows;
constexpr int kQueryPanelBytes = kWarpgroupRows * kPanelRowBytes, kKeyPanelBytes = kKeys * kPanelRowBytes;

// Pieces that are posted and not yet done. Work that waits in one CTA is lost to the others, so a queue gets few.
constexpr int kWorkSlots = kVariant.dynamic() ? 2 : 3;

// For the same reason, a CTA draws only when its last piece has this many tiles left to load. Masks hide how many.
constexpr bool kFetchesLate = kVariant.dynamic() && !kVariant.masked();
constexpr int kLastTiles = 3;

static_assert(kVariant.dim % 16 == 0 && kKeys % 16 == 0 && kVariant.warpgroups >= 2 && kVariant.warpgroups <= 4);
static_assert(kVariant.stages >= 2 && kVariant.overlap >= 0 && kVariant.overlap <= 8);

// What a warp has to do for a piece.
enum SoftmaxMode : int {
  kSkip,        // its rows are written; it only keeps step with the others
  kFixedMax,    // keep each row's first reference
  kRunningMax,  // follow the maximum, since hoping overflowed
};

// Some or all of the key tiles of one item.
struct WorkTile {
  static constexpr int kPause = 0, kExit = -1;  // as tiles.count, they stand for no work now, and none ever

  KeyTiles tiles;
  rules::Sequence sequence;
  int head, first_row;
  int first_cta, last_cta;  // that hold a part of the item
  bool faulty[2];           // a page or a scale of K, and of V, is bad
};

// With masks, K's loader says which tile of keys is in a stage, and which will follow.
struct KeyTileInfo {
  KeyTile tile, next;  // counted from the piece's first
};

// Full when the copy has landed; empty when every warp has read it.
struct StageBarriers {
  ptx::Mbarrier full, empty;
};

struct Shared {
  char q[kVariant.q_slots][kVariant.warpgroups][kVariant.q_bytes()];
  char k[kVariant.stages][kVariant.k_bytes()];
  char v[kVariant.stages][kVariant.v_bytes()];
  char out[max(kVariant.out_panels * kRows * kPanelRowBytes, kVariant.quantized() ? 1024 : 16)];
  // Products read only the first eight rows, but compute-sanitizer expects a whole operand behind them.
  char all_255[kVariant.quantized() ? 32 * kKeys : 16];
  StagedMask<kFeatures.mask, kKeys> mask[kWarps];

  StageBarriers k_stages[kVariant.stages], v_stages[kVariant.stages];
  ptx::Mbarrier q_empty[kVariant.q_slots];
  ptx::Mbarrier posted[kWorkSlots], ready[kWorkSlots], done[kWorkSlots];  // a piece is ready when its Q has landed
  ptx::Mbarrier closing[kWorkSlots];                                      // with kDrawsLate
  KeyTileInfo key_tile_infos[kVariant.stages];
  WorkTile work_tiles[kWorkSlots];
  SoftmaxMode modes[kWorkSlots][kWarps];
};
static_assert(sizeof(Shared) <= kVariant.shared_bytes());

FOVEAL_INLINE Shared& shared() { return ptx::shared_memory<Shared>(); }

// A place in a ring of buffers, and the phase of its barriers on this lap.
template <int kSize>
struct PipelineState {
  int index = 0, parity = 0;

  FOVEAL_INLINE PipelineState next() {
    const PipelineState current = *this;
    if (++index == kSize) {
      index = 0;
      parity ^= 1;
    }
    return current;
  }
};
using WorkSlot = PipelineState<kWorkSlots>;
using QuerySlot = PipelineState<kVariant.q_slots>;
using Stage = PipelineState<kVariant.stages>;

// One thread calls it.
FOVEAL_INLINE void init_barriers() {
  for (int stage = 0; stage < kVariant.stages; ++stage) {
    ptx::mbarrier_init(shared().k_stages[stage].full, 1);
    ptx::mbarrier_init(shared().v_stages[stage].full, 1);
    ptx::mbarrier_init(shared().k_stages[stage].empty, kWarps);
    ptx::mbarrier_init(shared().v_stages[stage].empty, kWarps);
  }
  for (ptx::Mbarrier& empty : shared().q_empty) ptx::mbarrier_init(empty, kWarps);
  // Every lane that touches a piece arrives itself, since racecheck does not let one lane stand for its warp.
  for (int slot = 0; slot < kWorkSlots; ++slot) {
    ptx::mbarrier_init(shared().posted[slot], 32);
    ptx::mbarrier_init(shared().ready[slot], 32 + 1);  // and the copy of Q
    if (kFetchesLate) ptx::mbarrier_init(shared().closing[slot], 1);
    ptx::mbarrier_init(shared().done[slot], 32 * (kWarps + 2));  // and the loaders
  }
  ptx::fence_mbarrier_init();
}

}  // namespace foveal::cuda::hopper
