// The shared memory of the Hopper kernel, through which its three roles talk.
#pragma once

#include "cuda/kernels/hopper.h"
#include "cuda/kernels/prefill/dense_mask.cuh"
#include "cuda/kernels/prefill/tile_walk.cuh"
#include "cuda/kernels/ptx/mbarrier.cuh"

namespace foveal::cuda::hopper {

constexpr rules::Features kFeatures = kVariant.features;
constexpr Element kType = kFeatures.element;
constexpr int kRows = kVariant.rows(), kKeys = kVariant.keys, kWarps = kRows / kWarpRows;
constexpr int kQueryPanelBytes = kGroupRows * kPanelRowBytes, kKeyPanelBytes = kKeys * kPanelRowBytes;

// Pieces that are posted and not yet done. Work that waits in one CTA is lost to the others, so a queue gets few.
constexpr int kPieces = kVariant.queued() ? 2 : 3;

// For the same reason, a CTA draws only when its last piece has this many tiles left to load. Masks hide how many.
constexpr bool kDrawsLate = kVariant.queued() && !kVariant.masked();
constexpr int kLastTiles = 3;

static_assert(kVariant.dim % 16 == 0 && kKeys % 16 == 0 && kVariant.groups >= 2 && kVariant.groups <= 4);
static_assert(kVariant.stages >= 2 && kVariant.overlap >= 0 && kVariant.overlap <= 8);

// What a warp has to do for a piece.
enum Duty : int {
  kNothing,  // its rows are written; it only keeps step with the others
  kHope,     // keep each row's first reference
  kCare,     // follow the maximum, since hoping overflowed
};

// Some or all of the key tiles of one item.
struct Piece {
  static constexpr int kPause = 0, kExit = -1;  // as tiles.count, they stand for no work now, and none ever

  KeyTiles tiles;
  rules::Sequence sequence;
  int head, first_row;
  int first_cta, last_cta;  // that hold a part of the item
  bool faulty[2];           // a page or a scale of K, and of V, is bad
};

// With masks, K's loader says which tile of keys is in a stage, and which will follow.
struct Note {
  KeyTile tile, next;  // counted from the piece's first
};

// Full when the copy has landed; empty when every warp has read it.
struct Handover {
  ptx::Barrier full, empty;
};

struct Shared {
  char q[kVariant.q_slots][kVariant.groups][kVariant.q_bytes()];
  char k[kVariant.stages][kVariant.k_bytes()];
  char v[kVariant.stages][kVariant.v_bytes()];
  char out[max(kVariant.out_panels * kRows * kPanelRowBytes, kVariant.quantized() ? 1024 : 16)];
  // Products read only the first eight rows, but compute-sanitizer expects a whole operand behind them.
  char all_255[kVariant.quantized() ? 32 * kKeys : 16];
  StagedMask<kFeatures.mask, kKeys> mask[kWarps];

  Handover k_stages[kVariant.stages], v_stages[kVariant.stages];
  ptx::Barrier q_empty[kVariant.q_slots];
  ptx::Barrier posted[kPieces], ready[kPieces], done[kPieces];  // a piece is ready when its Q has landed
  ptx::Barrier closing[kPieces];                                // with kDrawsLate
  Note notes[kVariant.stages];
  Piece pieces[kPieces];
  Duty duties[kPieces][kWarps];
};
static_assert(sizeof(Shared) <= kVariant.shared_bytes());

FOVEAL_INLINE Shared& shared() { return ptx::shared_memory<Shared>(); }

// A place in a ring of buffers, and the phase of its barriers on this lap.
template <int kSize>
struct Ring {
  int index = 0, parity = 0;

  FOVEAL_INLINE Ring next() {
    const Ring current = *this;
    if (++index == kSize) {
      index = 0;
      parity ^= 1;
    }
    return current;
  }
};
using PieceSlot = Ring<kPieces>;
using QuerySlot = Ring<kVariant.q_slots>;
using Stage = Ring<kVariant.stages>;

// One thread calls it.
FOVEAL_INLINE void init_barriers() {
  for (int stage = 0; stage < kVariant.stages; ++stage) {
    ptx::init_barrier(shared().k_stages[stage].full, 1);
    ptx::init_barrier(shared().v_stages[stage].full, 1);
    ptx::init_barrier(shared().k_stages[stage].empty, kWarps);
    ptx::init_barrier(shared().v_stages[stage].empty, kWarps);
  }
  for (ptx::Barrier& empty : shared().q_empty) ptx::init_barrier(empty, kWarps);
  // Every lane that touches a piece arrives itself, since racecheck does not let one lane stand for its warp.
  for (int slot = 0; slot < kPieces; ++slot) {
    ptx::init_barrier(shared().posted[slot], 32);
    ptx::init_barrier(shared().ready[slot], 32 + 1);  // and the copy of Q
    if (kDrawsLate) ptx::init_barrier(shared().closing[slot], 1);
    ptx::init_barrier(shared().done[slot], 32 * (kWarps + 2));  // and the loaders
  }
  ptx::publish_barriers();
}

}  // namespace foveal::cuda::hopper
