// The warps that feed the consumers: the dispatcher posts pieces with their Q, and the loader streams K and V.
#pragma once

#include "cuda/kernels/blank_rows.cuh"
#include "cuda/kernels/hopper/schedule.cuh"
#include "cuda/kernels/ptx/tma.cuh"
#include "rules/address.h"

namespace foveal::cuda::hopper {

// The corner of a box of `rows` rows from `first` on, of which only those in `wanted`, counted from `first`, are read.
// The others arrive as zeros. `wanted` may not both begin and end inside the box.
struct Box {
  int row, near, far;

  FOVEAL_INLINE static Box of(const rules::View& tensor, const char* first, int rows, Range wanted) {
    const int row = wanted.begin > 0 ? -wanted.begin : max(rows - wanted.end, 0);
    const u64 distance = u64(first) - u64(tensor.data) - row * tensor.token;
    return {row, int(distance >> kNearStrideBits & ((1 << kDigitBits) - 1)), int(distance >> kFarStrideBits)};
  }

  template <int kPanels, int kPanelBytes>
  FOVEAL_INLINE void load(char (&tile)[kPanels][kPanelBytes], int first_row, const TensorMap& map,
                          ptx::Barrier& barrier) const {
    FOVEAL_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::load_box(ptx::shared_address(tile[panel]) + first_row * kPanelRowBytes, map,
                    {panel * kPanelChannels, row, near, far}, barrier);
    }
  }
};

// ---- Dispatcher ----

FOVEAL_INLINE void load_queries(const HopperParams& params, const Piece& piece, int slot, ptx::Barrier& ready) {
  const rules::View& q = params.problem.q;
  ptx::arrive_expecting(ready, sizeof(shared().q[slot]));
  FOVEAL_NO_UNROLL
  for (int row = 0; row < kRows; row += kGroupRows) {
    const int first = piece.first_row + row;
    const char* from = q.row(piece.sequence.index, piece.sequence.q_start + first, piece.head);
    Box::of(q, from, kGroupRows, {-first, piece.sequence.q_len - first}).load(shared().q[slot], row, params.q, ready);
  }
}

// A piece that some warp could not finish is posted again when its slot comes round. So the CTA ends only after a whole
// lap with no work.
template <class Schedule>
FOVEAL_INLINE void dispatch(const HopperParams& params) {
  Schedule schedule(params);
  PieceSlot slots;
  QuerySlot q_slots;
  for (int posted = 0, pauses = 0; pauses < kPieces; ++posted) {
    const PieceSlot slot = slots.next();
    Piece& piece = shared().pieces[slot.index];
    Duty& duty = shared().duties[slot.index][ptx::lane() % kWarps];
    ptx::wait(shared().done[slot.index], slot.parity ^ 1);

    const bool again = kVariant.hopeful() && posted >= kPieces && ptx::any(duty == kCare);
    const bool has_work = again || schedule.next(piece);
    pauses = has_work ? 0 : pauses + 1;
    if (!again) duty = has_work ? kHope : kNothing;
    if (!has_work) piece.tiles.count = pauses < kPieces ? Piece::kPause : Piece::kExit;
    ptx::sync_warp();
    ptx::arrive_once_per_warp(shared().posted[slot.index]);

    ptx::Barrier& ready = shared().ready[slot.index];
    if (has_work) {
      const QuerySlot q = q_slots.next();
      ptx::wait(shared().q_empty[q.index], q.parity ^ 1);
      if (ptx::elect()) load_queries(params, piece, q.index, ready);
      if (posted == 0) ptx::wait(ready, 0);  // lets the first K overtake the second Q
    } else {
      ptx::arrive_once_per_warp(ready);
    }
    ptx::sync_warp();
  }
}

// ---- Loader ----

class Loader {
 public:
  FOVEAL_INLINE explicit Loader(const HopperParams& params) : params_(params), p_(params.problem) {}

  FOVEAL_INLINE void run() {
    PieceSlot slots;
    for (int count = 0; count != Piece::kExit;) {
      const PieceSlot slot = slots.next();
      ptx::wait(shared().posted[slot.index], slot.parity);
      Piece& piece = shared().pieces[slot.index];
      count = piece.tiles.count;
      if (count > 0) load(piece);
      ptx::sync_warp();
      ptx::arrive_once_per_warp(shared().done[slot.index]);
    }
  }

 private:
  using Half = rules::Half;

  // In the order of use, in which V runs one tile behind K.
  FOVEAL_INLINE void load(Piece& piece) {
    const int count = piece.tiles.count, kv_head = quotient(piece.head, p_.group);
    const bool has_keys = !piece.tiles.band.keys.empty();
    TileWalk walk({0, has_keys ? count : 0});
    const auto after = [&](int index) {
      if (kVariant.masked()) return walk.next([&](int tile) { return cover_of(piece, tile); });
      return KeyTile{kVariant.backwards() ? index - 1 : index + 1 < count ? index + 1 : -1, false};
    };

    KeyTile tile = after(kVariant.backwards() ? count : -1);
    if (kVariant.masked() && tile.index < 0) tile = {0, has_keys};  // a piece has a tile, though masks hide it whole
    FOVEAL_NO_UNROLL
    for (int before = -1; tile.index >= 0 || before >= 0;) {
      KeyTile next{-1, false};
      if (tile.index >= 0) {
        next = after(tile.index);
        load_tile<Half::kKey>(piece, kv_head, {tile, next});
      }
      if (before >= 0) load_tile<Half::kValue>(piece, kv_head, {{before, false}, {}});
      before = tile.index;
      tile = next;
    }
  }

  FOVEAL_INLINE rules::Cover cover_of(const Piece& piece, int tile) const {
    const int first_key = piece.tiles.first_key + tile * kKeys;
    const u8* scanned =
        params_.summary.row_of_tiles(piece.sequence.index, piece.head, quotient(piece.first_row, kRows));
    return cover_of_tile(kFeatures, {kFeatures, p_, piece.sequence, piece.head}, scanned + quotient(first_key, kKeys),
                         {piece.first_row, piece.first_row + kRows}, {first_key, first_key + kKeys});
  }

  template <Half kHalf>
  FOVEAL_INLINE void load_tile(Piece& piece, int kv_head, Note note) {
    constexpr bool kIsKey = kHalf == Half::kKey, kBoxed = kVariant.boxed();
    const int rows = kBoxed ? params_.box_keys : kKeys, first_row = kBoxed ? ptx::lane() * rows : 0;
    const int key = piece.tiles.first_key + note.tile.index * kKeys + first_row;
    const Box box = box_of(piece, kv_head, kHalf, key, rows, first_row < kKeys);
    const Stage stage = (kIsKey ? k_stages_ : v_stages_).next();
    Handover& handover = (kIsKey ? shared().k_stages : shared().v_stages)[stage.index];
    ptx::wait(handover.empty, stage.parity ^ 1);
    ptx::sync_warp();

    const bool leads = ptx::elect();
    if (leads) {
      if (kIsKey && kVariant.masked()) shared().notes[stage.index] = note;
      ptx::arrive_expecting(handover.full, kIsKey ? sizeof(shared().k[0]) : sizeof(shared().v[0]));
    }
    if (kBoxed) ptx::sync_warp();
    if (kBoxed ? first_row < kKeys : leads) {
      if constexpr (kIsKey) {
        box.load(shared().k[stage.index], first_row, params_.k, handover.full);
      } else {
        box.load(shared().v[stage.index], first_row, params_.v, handover.full);
      }
    }
  }

  FOVEAL_INLINE Box box_of(Piece& piece, int kv_head, Half half, int key, int rows, bool in_tile) const {
    const Range wanted{piece.tiles.band.keys.begin - key, piece.tiles.band.keys.end - key};
    const Box zeros{rows, 0, 0};
    if (kVariant.boxed() && (!in_tile || wanted.begin >= rows || wanted.end <= 0))
      return zeros;  // its page may be gone

    const rules::Slot slot = rules::slot_of(kFeatures, p_, piece.sequence.index, piece.sequence.kv_start, key, half);
    if (rules::exists(kFeatures, p_, slot)) {
      return Box::of(half == Half::kKey ? p_.k : p_.v, rules::stored_row(kFeatures, p_, slot, kv_head, half), rows,
                     wanted);
    }
    piece.fault = rules::kBadPage;
    report(params_.state, rules::kBadPage);
    return zeros;
  }

  const HopperParams& params_;
  const rules::Problem& p_;
  Stage k_stages_, v_stages_;
};

// ---- The producers' two spare warps ----

FOVEAL_INLINE void blank_rows_without_queries(const HopperParams& params, Crew crew) {
  const rules::Problem& p = params.problem;
  FOVEAL_NO_UNROLL
  for (int pair = ptx::cta(); pair < p.batch * p.heads; pair += ptx::ctas()) {
    const rules::Sequence s = rules::sequence_of(kFeatures, p, quotient(pair, p.heads));
    const int head = pair - s.index * p.heads;
    if (params.q_lens.contains(s.q_len)) blank_padding<kType>(p, s, {head, head + 1}, params.state, crew);
  }
  if (params.q_lens.contains(0)) {
    blank_unowned_rows<kType>(p, {ptx::cta() * crew.threads + crew.thread, ptx::ctas() * crew.threads});
  }
}

}  // namespace foveal::cuda::hopper
