// A warp that streams the tiles of K, or those of V, through a ring of stages.
#pragma once

#include "cuda/kernels/blank_rows.cuh"
#include "cuda/kernels/hopper/box.cuh"

namespace foveal::cuda::hopper {

template <rules::Half kHalf>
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
      ptx::Barrier& closing = shared().closing[slot.index];
      if (kDrawsLate && kIsKey) ptx::arrive_once_per_warp(closing, count <= kLastTiles);
      if (count > 0) load(piece, count, closing);
      ptx::arrive(shared().done[slot.index]);
    }
  }

 private:
  static constexpr bool kIsKey = kHalf == rules::Half::kKey;

  // What each tile needs of its piece, in uniform registers: the consumers feel every instruction that is spent here.
  struct Source {
    int sequence, kv_start, kv_head, first_key;
    Range keys;
    const char* codes;  // in 8 bits, at first_key
  };

  FOVEAL_INLINE void load(Piece& piece, int count, ptx::Barrier& closing) {
    Source source{.sequence = ptx::uniform(piece.sequence.index),
                  .kv_start = ptx::uniform(piece.sequence.kv_start),
                  .kv_head = ptx::uniform(quotient(piece.head, p_.group)),
                  .first_key = ptx::uniform(piece.tiles.first_key),
                  .keys = {ptx::uniform(piece.tiles.band.keys.begin), ptx::uniform(piece.tiles.band.keys.end)},
                  .codes = nullptr};
    if constexpr (kVariant.quantized()) {
      const i64 first_tile =
          params_.quantized.first_tile(kFeatures, p_, piece.sequence) + quotient(source.first_key, kKeys);
      source.codes = kIsKey ? params_.quantized.keys(source.kv_head, first_tile)
                            : params_.quantized.values(source.kv_head, first_tile) + params_.first_channel * kKeys;
    }
    if (kIsKey && rules::has_bad_scale(kFeatures, p_, source.sequence, piece.head, source.kv_head)) {
      piece.faulty[0] = true;
      report(p_, rules::kBadScale);
    }
    TileWalk walk({0, source.keys.empty() ? 0 : count});
    const auto after = [&](int index) {
      if (kVariant.masked()) return walk.next([&](int tile) { return cover_of(piece, tile); });
      return KeyTile{kVariant.backwards() ? index - 1 : index + 1 < count ? index + 1 : -1, false};
    };

    KeyTile tile = after(kVariant.backwards() ? count : -1);
    if (kVariant.masked() && tile.index < 0) tile = {0, !source.keys.empty()};  // though masks hide the piece whole
    FOVEAL_NO_UNROLL
    for (int left = count - 1; tile.index >= 0; --left) {
      const Note note{tile, after(tile.index)};
      if constexpr (kVariant.quantized()) {
        load_codes(source, note, stages_.next());
      } else if constexpr (kVariant.boxed()) {
        load_boxes(piece, source, note, stages_.next());
      } else {
        load_one_box(piece, source, note, stages_.next());
      }
      if (kDrawsLate && kIsKey) ptx::arrive_once_per_warp(closing, left == kLastTiles);
      tile = note.next;
    }
  }

  FOVEAL_INLINE rules::Cover cover_of(const Piece& piece, int tile) const {
    const int first_key = piece.tiles.first_key + tile * kKeys;
    const u8* scanned =
        params_.summary.row_of_tiles(piece.sequence.index, piece.head, quotient(piece.first_row, kRows));
    return cover_of_tile(kFeatures, {kFeatures, p_, piece.sequence, piece.head}, scanned + quotient(first_key, kKeys),
                         {piece.first_row, piece.first_row + kRows}, {first_key, first_key + kKeys});
  }

  // Waits until the stage is free. Returns whether this lane has told its barrier of the bytes.
  FOVEAL_INLINE static bool claim(Stage stage, Note note, int bytes) {
    ptx::wait(handover_of(stage).empty, stage.parity ^ 1);
    ptx::sync_warp();
    if (!ptx::elect()) return false;
    if (kIsKey && kVariant.masked()) shared().notes[stage.index] = note;
    ptx::arrive_expecting(handover_of(stage).full, bytes);
    return true;
  }

  FOVEAL_INLINE void load_one_box(Piece& piece, const Source& source, Note note, Stage stage) const {
    auto& tile = buffer_of(stage);
    const Box box = box_of(piece, source, source.first_key + note.tile.index * kKeys, kKeys);
    if (claim(stage, note, sizeof tile)) box.load(tile, kKeyPanelBytes, 0, handover_of(stage).full);
  }

  // Each lane finds one.
  FOVEAL_INLINE void load_boxes(Piece& piece, const Source& source, Note note, Stage stage) const {
    auto& tile = buffer_of(stage);
    ptx::Barrier& full = handover_of(stage).full;
    const int rows = params_.box_keys, own_row = ptx::lane() * rows;
    const int key = source.first_key + note.tile.index * kKeys + own_row;
    const Box own = own_row < kKeys ? box_of(piece, source, key, rows) : Box{&maps().whole, {}};
    claim(stage, note, sizeof tile);
    if (ptx::any(own.map != &maps().whole)) {
      if (own_row < kKeys) own.load(tile, kKeyPanelBytes, own_row, full);
      return;
    }
    // The same in fewer instructions, since the copy engine takes its operands from uniform registers.
    FOVEAL_NO_UNROLL
    for (int lane = 0, row = 0; row < kKeys; ++lane, row += rows) {
      const Box box{&maps().whole, {ptx::shuffle(own.at[0], lane), source.kv_head, ptx::shuffle(own.at[2], lane)}};
      if (ptx::elect()) box.load(tile, kKeyPanelBytes, row, full);
    }
  }

  // With no keys the stage keeps what it has, which gets weights of zero.
  FOVEAL_INLINE void load_codes(const Source& source, Note note, Stage stage) const {
    const int value_bytes = params_.quantized.sizes.value_bytes();
    const int most = kIsKey ? kVariant.sizes().key_bytes()
                            : min(value_bytes - params_.first_channel * kKeys, kVariant.v_dim * kKeys);
    const int bytes = source.keys.empty() ? 0 : most;
    const char* from = source.codes + i64(note.tile.index) * (kIsKey ? kVariant.sizes().key_pitch() : value_bytes);
    if (claim(stage, note, bytes) && bytes > 0) {
      ptx::load_bytes(ptx::shared_address(buffer_of(stage)), from, bytes, handover_of(stage).full);
    }
  }

  FOVEAL_INLINE static Handover& handover_of(Stage stage) {
    return (kIsKey ? shared().k_stages : shared().v_stages)[stage.index];
  }

  FOVEAL_INLINE const TensorMaps& maps() const { return kIsKey ? params_.k : params_.v; }

  FOVEAL_INLINE static auto& buffer_of(Stage stage) {
    if constexpr (kIsKey) {
      return shared().k[stage.index];
    } else {
      return shared().v[stage.index];
    }
  }

  FOVEAL_INLINE Box box_of(Piece& piece, const Source& source, int key, int rows) const {
    const Range wanted{source.keys.begin - key, source.keys.end - key};
    if (kVariant.boxed() && kVariant.cuts() && (wanted.begin >= rows || wanted.end <= 0)) {
      return Box::of_zeros(maps(), rows);  // its page may be gone
    }
    const rules::Slot slot = rules::slot_of(kFeatures, p_, source.sequence, source.kv_start, key, kHalf);
    if (rules::exists(kFeatures, p_, slot)) {
      const char* start = rules::stored_row(kFeatures, p_, slot, source.kv_head, kHalf);
      return Box::of(maps(), kIsKey ? p_.k : p_.v, start, {slot, source.kv_head, rows, wanted});
    }
    piece.faulty[int(kHalf)] = true;
    report(params_.problem, rules::kBadPage);
    return Box::of_zeros(maps(), rows);
  }

  const HopperParams& params_;
  const rules::Problem& p_;
  Stage stages_;
};

}  // namespace foveal::cuda::hopper
