// What a consuming warp does in any arithmetic: it takes pieces, keeps step with the others, applies the rules, and
// ends its rows.
//
// Whatever decides a branch here is made uniform, and stores are predicated: one divergent branch moves every
// descriptor out of the uniform registers.
#pragma once

#include "cuda/kernels/hopper/output.cuh"
#include "cuda/kernels/hopper/partials.cuh"
#include "cuda/kernels/prefill/carry.cuh"
#include "cuda/kernels/prefill/score_rules.cuh"

namespace foveal::cuda::hopper {

using Scores = float[kKeys / 2];
using Bias = ThreadBias<kType>;
using WarpMask = StagedMask<kFeatures.mask, kKeys>;

using RowsCarry = Carry<kVariant.v_dim / 2>;
constexpr int kSegmentTiles = kVariant.segment_tiles();

// The piece in hand, and its current tile. With long_sums, each segment of the piece runs like a piece of its own.
struct Task {
  int slot, q_slot;
  Stage stage;
  int lowest_key;           // where the piece starts
  int first_key, last_key;  // where the current tile starts, and where the last one does
  Range clear;              // the keys that all the warp's rows see
  bool careful;
  Note note;
  WholeTiles whole_mask;
  int tiles_left;      // with long_sums: not 0 if the piece goes on after this segment
  bool follows_other;  // a segment of the piece

  FOVEAL_INLINE bool goes_on() const { return kVariant.long_sums && tiles_left > 0; }
  FOVEAL_INLINE bool is_later_segment() const { return kVariant.long_sums && follows_other; }

  FOVEAL_INLINE int key_of(KeyTile tile) const { return lowest_key + tile.index * kKeys; }
  FOVEAL_INLINE bool at_last_tile() const { return first_key == last_key; }
  FOVEAL_INLINE bool at_edge() const {
    return (first_key + kKeys > clear.end) | ((kFeatures.left_bound || kFeatures.ragged) && first_key < clear.begin);
  }
};

class Warp {
 public:
  FOVEAL_INLINE Warp(const HopperParams& params, int warp) : params_(params), p_(params.problem), warp_(warp) {}

  FOVEAL_INLINE const rules::Problem& problem() const { return p_; }
  FOVEAL_INLINE int group() const { return warp_ / 4; }
  FOVEAL_INLINE int first_row_in_group() const { return warp_ % 4 * kWarpRows; }
  FOVEAL_INLINE float octaves() const { return rules::octaves_per_score(kFeatures, p_); }

  // Waits for the next piece and, if it has tiles, for its Q and its first K. Returns its count of tiles.
  FOVEAL_INLINE int take(Task& task) {
    if (task.goes_on()) {
      advance(task);
      task.follows_other = true;
      begin_segment(task, task.tiles_left);
      read_note(task);
      return 1;
    }
    const PieceSlot slot = slots_.next();
    ptx::wait(shared().ready[slot.index], slot.parity);
    const Piece& piece = shared().pieces[slot.index];
    const int tiles = ptx::uniform(piece.tiles.count);
    if (tiles <= 0) {
      ptx::arrive(shared().done[slot.index]);
      return tiles;
    }
    const int first_row = first_row_in(piece);
    const Range clear = piece.tiles.band.seen_by_all(kFeatures, p_, {first_row, first_row + kWarpRows});
    task.slot = slot.index;
    task.q_slot = q_slots_.next().index;
    const int lowest_key = ptx::uniform(piece.tiles.first_key), highest_key = lowest_key + (tiles - 1) * kKeys;
    task.lowest_key = lowest_key;
    task.first_key = kVariant.backwards() ? highest_key : lowest_key;
    task.follows_other = false;
    begin_segment(task, tiles);
    task.clear = {ptx::uniform(clear.begin), ptx::uniform(clear.end)};
    task.careful = kVariant.hopeful() && ptx::uniform(shared().duties[slot.index][warp_]) == kCare;
    if (kHasDenseMask) task.whole_mask = WholeTiles::of(p_, mask_rows_of(piece), params_.summary.aligned);
    task.stage = wait_for_keys();
    read_note(task);
    return tiles;
  }

  // Waits for the next tile's K. Returns the stage of the tile that it leaves.
  FOVEAL_INLINE Stage advance(Task& task) {
    const Stage left = task.stage;
    task.first_key += kVariant.backwards() ? -kKeys : kKeys;
    task.stage = wait_for_keys();
    return left;
  }

  // With masks, K's loader says which tile has come. Call it while the tile's products q . k are under way.
  FOVEAL_INLINE static void read_note(Task& task) {
    if (!kVariant.masked()) return;
    const Note note = ptx::lane() == 0 ? shared().notes[task.stage.index] : Note{};  // the lane that releases the stage
    task.note = {{ptx::uniform(note.tile.index), ptx::any(note.tile.mixed)},
                 {ptx::uniform(note.next.index), ptx::any(note.next.mixed)}};
    task.first_key = task.key_of(task.note.tile);
    const int next = task.note.next.index;
    task.tiles_left = next + 1;
    const bool ends_segment = kVariant.long_sums && next / kSegmentTiles != task.note.tile.index / kSegmentTiles;
    task.last_key = next < 0 || ends_segment ? task.first_key : -1;
  }

  // Once those products have arrived.
  FOVEAL_INLINE static void release_keys(const Task& task) {
    ptx::arrive_once_per_warp(shared().k_stages[task.stage.index].empty);
    ptx::arrive_once_per_warp(shared().q_empty[task.q_slot], task.at_last_tile() && !task.goes_on());
  }

  FOVEAL_INLINE Bias bias_of(const Task& task) const {
    const Piece& piece = shared().pieces[task.slot];
    const int row = first_row_in(piece) + thread_row();
    return {{kFeatures, p_, piece.sequence, piece.head, row}, {kFeatures, p_, piece.sequence, piece.head, row + 8}};
  }

  FOVEAL_INLINE static BiasLines lines_of(const Bias& bias, const Task& task) {
    if (!kFeatures.biased()) return {};
    return bias.lines({task.first_key, task.first_key + kKeys});
  }

  // From q . k to what the softmax takes, but for the band's edges.
  FOVEAL_INLINE void apply_rules(Scores& scores, const Task& task, const Bias& bias, const BiasLines& lines) const {
    const Piece& piece = shared().pieces[task.slot];
    if (kHasDenseMask && task.note.tile.mixed) {
      apply_mask(scores, shared().mask[warp_]);
    } else {
      to_logits<kType>(scores, kFeatures, p_);
    }
    request_mask(task, task.note.next);

    const int first_row = first_row_in(piece);
    if (kFeatures.biased()) bias.add_to(scores, task.first_key, lines);
    if (kFeatures.patterned() && task.note.tile.mixed) {
      const rules::Pattern pattern(kFeatures, p_, piece.sequence, piece.head);
      hide_by_pattern(scores, task.first_key,
                      [&](int row, int key) { return pattern.shown_from(first_row + row, key); });
    }
  }

  FOVEAL_INLINE void hide_edges(Scores& scores, const Task& task) const {
    const Piece& piece = shared().pieces[task.slot];
    hide_outside_band(scores, kFeatures, p_, piece.tiles.band, task.clear, first_row_in(piece), task.first_key);
  }

  FOVEAL_INLINE void request_mask(const Task& task, KeyTile tile) const {
    if (!kHasDenseMask || !tile.mixed) return;
    WarpMask& mask = shared().mask[warp_];
    const int first_key = task.key_of(tile);
    if (task.whole_mask.include({first_key, first_key + kKeys})) {
      mask.request(p_, task.whole_mask, first_key);
    } else {
      mask.request(p_, mask_rows_of(shared().pieces[task.slot]), first_key, params_.summary.aligned);
    }
    ptx::commit_copies();
  }

  FOVEAL_INLINE static void wait_for_values(Stage v) { ptx::wait(shared().v_stages[v.index].full, v.parity); }
  FOVEAL_INLINE static void release_values(Stage v) { ptx::arrive_once_per_warp(shared().v_stages[v.index].empty); }

  // Warpgroups issue their products in rotation, so that one's exponentials run under another's products. In 8 bits
  // that gains nothing.
  FOVEAL_INLINE void take_turn() const {
    if (!kVariant.quantized()) ptx::sync_named(1 + group(), 256);
  }
  FOVEAL_INLINE void pass_turn() const {
    if (!kVariant.quantized()) ptx::arrive_named(group() == kVariant.groups - 1 ? 1 : 2 + group(), 256);
  }

  // Writes the warp's rows, unless they must be done again or another CTA will merge them.
  FOVEAL_INLINE void finish(const Task& task, Rows& rows, RowsCarry& carry) {
    overflowed_ = (kVariant.hopeful() && !rows.bring_into_range(octaves())) || (task.is_later_segment() && overflowed_);
    carry.end_segment(kFeatures, p_, rows.softmax, rows.values, !task.is_later_segment(), !task.goes_on());
    if (task.goes_on()) return;

    const int slot = task.slot;
    const Piece& piece = shared().pieces[slot];
    bool writes = !kVariant.hopeful() || settle(shared().duties[slot][warp_]);
    if ((kFeatures.paged || rules::has_scales(kFeatures)) && (piece.faulty[0] | piece.faulty[1])) rows.softmax.spoil();
    if constexpr (kVariant.splits()) {
      const int first_cta = ptx::uniform(piece.first_cta), last_cta = ptx::uniform(piece.last_cta);
      if (writes && first_cta != last_cta) writes = Partials(params_, warp_).merge(rows, first_cta, last_cta);
    }
    if (writes) {
      const int first_row = ptx::uniform(first_row_in(piece));
      const int first_channel = kVariant.quantized() ? params_.first_channel : 0;
      const Destination to{
          .sequence = ptx::uniform(piece.sequence.index),
          .head = ptx::uniform(piece.head),
          .first_token = (kFeatures.ragged ? ptx::uniform(piece.sequence.q_start) : 0) + first_row,
          .rows = {-first_row, (kFeatures.ragged ? ptx::uniform(piece.sequence.q_len) : p_.q_rows) - first_row},
          .channels = {first_channel, min(first_channel + kVariant.v_dim, p_.v_dim)},
          .faulty = false};
      rows.softmax.total_up();
      if constexpr (kVariant.quantized()) {
        scale_columns(rows.values,
                      params_.quantized.value_scales(p_, to.sequence, quotient(to.head, p_.group)) + first_channel);
      }
      write_rows(params_, warp_, to, rows.softmax, rows.values);
    }
    ptx::arrive(shared().done[slot]);
  }

 private:
  static constexpr bool kHasDenseMask = kFeatures.mask != Element::kNone;

  // Returns whether the rows are a result, and leaves the dispatcher word of what remains to do.
  FOVEAL_INLINE bool settle(Duty& duty) const {
    const int asked = ptx::uniform(duty);
    const bool overflowed = overflowed_ && asked == kHope;
    ptx::sync_warp();
    duty = overflowed ? kCare : kNothing;
    return asked != kNothing && !overflowed;
  }

  // The piece has this many tiles from the current one on. With masks, read_note corrects both results.
  FOVEAL_INLINE static void begin_segment(Task& task, int tiles) {
    const int own = kVariant.long_sums ? min(tiles, kSegmentTiles) : tiles;
    task.last_key = task.first_key + (own - 1) * (kVariant.backwards() ? -kKeys : kKeys);
    task.tiles_left = tiles - own;
  }

  FOVEAL_INLINE MaskRows mask_rows_of(const Piece& piece) const {
    return MaskRows::of(kFeatures, piece.sequence, piece.head, first_row_in(piece), piece.tiles.band.keys.end);
  }

  FOVEAL_INLINE void apply_mask(Scores& scores, const WarpMask& mask) const {
    ptx::wait_copies<0>();
    ptx::sync_warp();
    mask.apply<kType>(scores, kFeatures, p_);
  }

  FOVEAL_INLINE Stage wait_for_keys() {
    ptx::wait(shared().k_stages[stages_.index].full, stages_.parity);
    return stages_.next();
  }

  FOVEAL_INLINE int first_row_in(const Piece& piece) const { return piece.first_row + kWarpRows * warp_; }

  const HopperParams& params_;
  const rules::Problem& p_;
  int warp_;  // among the consumers
  PieceSlot slots_;
  QuerySlot q_slots_;
  Stage stages_;
  bool overflowed_ = false;  // in any segment of the piece
};

}  // namespace foveal::cuda::hopper
