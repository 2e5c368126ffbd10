// The warps that feed the consumers: the dispatcher posts pieces with their Q, and the loader streams K and V.
#pragma once

#include "cuda/kernels/blank_rows.cuh"
#include "cuda/kernels/hopper/box.cuh"
#include "cuda/kernels/hopper/schedule.cuh"

namespace foveal::cuda::hopper {

// ---- Dispatcher ----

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
      if (ptx::elect()) (kVariant.quantized() ? load_quantized_queries : load_queries)(params, piece, q.index, ready);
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
      count = ptx::uniform(piece.tiles.count);
      if (count > 0) load(piece, count);
      ptx::sync_warp();
      ptx::arrive_once_per_warp(shared().done[slot.index]);
    }
  }

 private:
  using Half = rules::Half;

  // What each tile needs of its piece, in uniform registers: the consumers feel every instruction that is spent here.
  struct Source {
    int sequence, kv_start, kv_head, first_key;
    Range keys;
    const char *quantized_keys, *quantized_values;  // at first_key
  };

  // In the order of use, in which V runs one tile behind K.
  FOVEAL_INLINE void load(Piece& piece, int count) {
    Source source{.sequence = ptx::uniform(piece.sequence.index),
                  .kv_start = ptx::uniform(piece.sequence.kv_start),
                  .kv_head = ptx::uniform(quotient(piece.head, p_.group)),
                  .first_key = ptx::uniform(piece.tiles.first_key),
                  .keys = {ptx::uniform(piece.tiles.band.keys.begin), ptx::uniform(piece.tiles.band.keys.end)},
                  .quantized_keys = nullptr,
                  .quantized_values = nullptr};
    if constexpr (kVariant.quantized()) {
      const i64 first_tile =
          params_.quantized.first_tile(kFeatures, p_, piece.sequence) + quotient(source.first_key, kKeys);
      source.quantized_keys = params_.quantized.keys(source.kv_head, first_tile);
      source.quantized_values = params_.quantized.values(source.kv_head, first_tile) + params_.first_channel * kKeys;
    }
    TileWalk walk({0, source.keys.empty() ? 0 : count});
    const auto after = [&](int index) {
      if (kVariant.masked()) return walk.next([&](int tile) { return cover_of(piece, tile); });
      return KeyTile{kVariant.backwards() ? index - 1 : index + 1 < count ? index + 1 : -1, false};
    };

    KeyTile tile = after(kVariant.backwards() ? count : -1);
    if (kVariant.masked() && tile.index < 0) tile = {0, !source.keys.empty()};  // though masks hide the piece whole
    Stage stage_before;
    FOVEAL_NO_UNROLL
    for (int before = -1; tile.index >= 0 || before >= 0;) {
      KeyTile next{-1, false};
      const Stage stage = stages_;
      if (tile.index >= 0) {
        next = after(tile.index);
        load_tile<Half::kKey>(piece, source, {tile, next}, stages_.next());
      }
      if (before >= 0) load_tile<Half::kValue>(piece, source, {{before, false}, {}}, stage_before);
      before = tile.index;
      stage_before = stage;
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
  FOVEAL_INLINE void load_tile(Piece& piece, const Source& source, Note note, Stage stage) const {
    constexpr bool kIsKey = kHalf == Half::kKey, kBoxed = kVariant.boxed();
    auto& tile = stage_of<kHalf>(stage);
    Handover& handover = (kIsKey ? shared().k_stages : shared().v_stages)[stage.index];
    const auto claim = [&](int bytes) {  // returns whether this lane has told the barrier of them
      ptx::wait(handover.empty, stage.parity ^ 1);
      ptx::sync_warp();
      if (!ptx::elect()) return false;
      if (kIsKey && kVariant.masked()) shared().notes[stage.index] = note;
      ptx::arrive_expecting(handover.full, bytes);
      return true;
    };

    if constexpr (kVariant.quantized()) {
      // With no keys the stage keeps what it has, which gets weights of zero.
      const int value_bytes = params_.quantized.sizes.value_bytes();
      const int most = kIsKey ? kVariant.sizes().key_bytes()
                              : min(value_bytes - params_.first_channel * kKeys, kVariant.v_dim * kKeys);
      const int bytes = source.keys.empty() ? 0 : most;
      const char* from = kIsKey ? source.quantized_keys + i64(note.tile.index) * kVariant.sizes().key_pitch()
                                : source.quantized_values + i64(note.tile.index) * value_bytes;
      if (claim(bytes) && bytes > 0) ptx::load_bytes(ptx::shared_address(tile), from, bytes, handover.full);
    } else {
      const int rows = kBoxed ? params_.box_keys : kKeys, first_row = kBoxed ? ptx::lane() * rows : 0;
      const int key = source.first_key + note.tile.index * kKeys + first_row;
      const Box box = first_row < kKeys ? box_of(piece, source, kHalf, key, rows) : Box{};
      const bool leads = claim(sizeof tile);
      if (kBoxed) ptx::sync_warp();
      if (kBoxed ? first_row < kKeys : leads) box.load(tile, kKeyPanelBytes, first_row, handover.full);
    }
  }

  template <Half kHalf>
  FOVEAL_INLINE static auto& stage_of(Stage stage) {
    if constexpr (kHalf == Half::kKey) {
      return shared().k[stage.index];
    } else {
      return shared().v[stage.index];
    }
  }

  FOVEAL_INLINE Box box_of(Piece& piece, const Source& source, Half half, int key, int rows) const {
    const TensorMaps& maps = half == Half::kKey ? params_.k : params_.v;
    const Range wanted{source.keys.begin - key, source.keys.end - key};
    if (kVariant.boxed() && kVariant.cuts() && (wanted.begin >= rows || wanted.end <= 0)) {
      return Box::of_zeros(maps, rows);  // its page may be gone
    }
    const rules::Slot slot = rules::slot_of(kFeatures, p_, source.sequence, source.kv_start, key, half);
    if (rules::exists(kFeatures, p_, slot)) {
      const char* start = rules::stored_row(kFeatures, p_, slot, source.kv_head, half);
      return Box::of(maps, half == Half::kKey ? p_.k : p_.v, start, {slot, source.kv_head, rows, wanted});
    }
    piece.fault = rules::kBadPage;
    report(params_.state, rules::kBadPage);
    return Box::of_zeros(maps, rows);
  }

  const HopperParams& params_;
  const rules::Problem& p_;
  Stage stages_;  // of K; a tile's V has the same
};

// ---- The producers' two spare warps ----

FOVEAL_INLINE void blank_rows_without_queries(const HopperParams& params, Crew crew) {
  const rules::Problem& p = params.problem;
  FOVEAL_NO_UNROLL
  for (int pair = ptx::cta(); pair < p.batch * p.heads; pair += ptx::ctas()) {
    const rules::Sequence s = rules::sequence_of(kFeatures, p, quotient(pair, p.heads));
    const int head = pair - s.index * p.heads;
    if (params.q_lens.contains(s.q_len))
      blank_padding<output_type(kFeatures)>(p, s, {head, head + 1}, params.state, crew);
  }
  if (params.q_lens.contains(0)) {
    blank_unowned_rows<output_type(kFeatures)>(p,
                                               {ptx::cta() * crew.threads + crew.thread, ptx::ctas() * crew.threads});
  }
}

}  // namespace foveal::cuda::hopper
