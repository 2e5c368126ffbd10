// A warp that computes attention for 16 rows of every piece.
//
// Whatever decides a branch here is made uniform, and stores are predicated: one divergent branch moves every
// descriptor out of the uniform registers.
#pragma once

#include "cuda/kernels/hopper/partials.cuh"
#include "cuda/kernels/hopper/products.cuh"
#include "cuda/kernels/prefill/output.cuh"
#include "cuda/kernels/prefill/score_rules.cuh"

namespace foveal::cuda::hopper {

class Consumer {
 public:
  FOVEAL_INLINE Consumer(const HopperParams& params, int warp) : params_(params), p_(params.problem), warp_(warp) {}

  // The whole algorithm.
  FOVEAL_INLINE void attend() {
    if (group() == kVariant.groups - 1) pass_turn();
    Task task{};
    Scores scores;
    while (begin(task, scores)) {
      for (bool more = true; more;) {
        Rows rows;
        Weights weights;
        if (kVariant.masked()) request_mask(task, read_note(task.k).tile);
        accept(scores, task);
        rows.softmax.follow(scores, octaves());
        rows.softmax.weigh<0, kKeys / 2>(scores, octaves());
        pack_weights(weights, scores);
        while (!task.at_last_tile()) step(task, weights, rows);

        const int slot = task.slot;
        const Stage v = wait_for_values();
        take_turn();
        issue_values(rows.values, weights, v.index);
        if constexpr (kVariant.q_slots > 1) {
          // The next piece is fetched under this one's last P V, and this one ends under the next one's first Q K. That
          // is issued even if there is no piece: with a branch around it, ptxas serialises all products.
          more = take(task) > 0;
          issue_scores(scores, group(), task.q_slot, task.k.index);
          pass_turn();
          ptx::wait_products<1>();
          finish(slot, v, rows);
          ptx::wait_products<0>();
        } else {
          more = false;
          pass_turn();
          ptx::wait_products<0>();
          finish(slot, v, rows);
        }
      }
    }
  }

 private:
  static constexpr bool kHasDenseMask = kFeatures.mask != Element::kNone;

  // The piece in hand, and its current tile.
  struct Task {
    int slot, q_slot;
    Stage k;
    int first_key, last_key;  // where the current tile starts, and where the last one does
    Range clear;              // the keys that all the warp's rows see
    bool careful;

    FOVEAL_INLINE bool at_last_tile() const { return first_key == last_key; }
  };

  // Waits for a piece and computes its first scores, with nothing to overlap. Returns false at the end.
  FOVEAL_INLINE bool begin(Task& task, Scores& scores) {
    int tiles = Piece::kPause;
    while (tiles == Piece::kPause) tiles = take(task);
    if (tiles == Piece::kExit) return false;
    take_turn();
    issue_scores(scores, group(), task.q_slot, task.k.index);
    pass_turn();
    ptx::wait_products<0>();
    return true;
  }

  // Weighs the next tile while the tensor cores multiply the weights of this one by V.
  FOVEAL_INLINE void step(Task& task, Weights& weights, Rows& rows) {
    constexpr int kEarly = kVariant.overlap * kKeys / 64 * 4;
    Scores scores;
    task.first_key += kVariant.backwards() ? -kKeys : kKeys;
    task.k = wait_for_keys();
    take_turn();
    issue_scores(scores, group(), task.q_slot, task.k.index);
    const Stage v = wait_for_values();
    issue_values(rows.values, weights, v.index);
    pass_turn();

    ptx::wait_products<1>();
    accept(scores, task);
    Rescale rescale;
    if (!kVariant.hopeful() || task.careful || rows.softmax.far) rescale = rows.softmax.follow(scores, octaves());
    rows.softmax.weigh<0, kEarly>(scores, octaves());
    pin(scores, kEarly);
    pin(rows.softmax.sum);

    ptx::wait(shared().v_stages[v.index].full,
              v.parity);  // without a loop here, ptxas lifts the wait above the weights
    ptx::wait_products<0>();
    release_values(v, rows);
    rows.softmax.weigh<kEarly, kKeys / 2>(scores, octaves());
    pack_weights(weights, scores);
    rescale.apply_to(rows.values);
  }

  // Waits for the next piece and, if it has tiles, for its Q and its first K. Returns its count of tiles.
  FOVEAL_INLINE int take(Task& task) {
    const PieceSlot slot = slots_.next();
    ptx::wait(shared().ready[slot.index], slot.parity);
    const Piece& piece = shared().pieces[slot.index];
    const int tiles = ptx::uniform(piece.tiles.count);
    if (tiles <= 0) {
      ptx::arrive_once_per_warp(shared().done[slot.index]);
      return tiles;
    }
    const int first_row = first_row_in(piece);
    const Range clear = piece.tiles.band.seen_by_all(kFeatures, p_, {first_row, first_row + kWarpRows});
    task.slot = slot.index;
    task.q_slot = q_slots_.next().index;
    const int lowest_key = ptx::uniform(piece.tiles.first_key), highest_key = lowest_key + (tiles - 1) * kKeys;
    task.first_key = kVariant.backwards() ? highest_key : lowest_key;
    task.last_key = kVariant.backwards() ? lowest_key : highest_key;
    task.clear = {ptx::uniform(clear.begin), ptx::uniform(clear.end)};
    task.careful = kVariant.hopeful() && ptx::uniform(shared().duties[slot.index][warp_]) == kCare;
    task.k = wait_for_keys();
    return tiles;
  }

  // Once a tile's products q . k have arrived: frees what they were made of, and applies the rules.
  FOVEAL_INLINE void accept(Scores& scores, Task& task) const {
    const Piece& piece = shared().pieces[task.slot];
    Note note{};
    if constexpr (kVariant.masked()) {
      note = read_note(task.k);
      task.first_key = first_key_of(task, note.tile);
      task.last_key = note.next.index < 0 ? task.first_key : -1;
    }
    pin(scores);
    ptx::arrive_once_per_warp(shared().k_stages[task.k.index].empty);
    if (task.at_last_tile()) ptx::arrive_once_per_warp(shared().q_empty[task.q_slot]);

    if (kHasDenseMask && note.tile.mixed) {
      apply_mask(scores, shared().mask[warp_]);
    } else {
      to_logits<kType>(scores, kFeatures, p_);
    }
    request_mask(task, note.next);

    const int first_row = first_row_in(piece);
    if constexpr (kFeatures.biased()) {
      add_bias(scores, task.first_key, [&](int row) {
        return rules::RowBias<Math<kType>>(kFeatures, p_, piece.sequence, piece.head, first_row + row);
      });
    }
    if (kFeatures.patterned() && note.tile.mixed) {
      const rules::Pattern pattern(kFeatures, p_, piece.sequence, piece.head);
      hide_by_pattern(scores, task.first_key,
                      [&](int row, int key) { return pattern.shown_from(first_row + row, key); });
    }
    hide_outside_band(scores, kFeatures, p_, piece.tiles.band, task.clear, first_row, task.first_key);
  }

  // Writes the warp's rows, unless they must be done again or another CTA will merge them.
  FOVEAL_INLINE void finish(int slot, Stage v, Rows& rows) const {
    release_values(v, rows);
    const Piece& piece = shared().pieces[slot];
    bool writes = !kVariant.hopeful() || settle(shared().duties[slot][warp_], rows);
    if constexpr (!kVariant.queued()) {
      const int first_cta = ptx::uniform(piece.first_cta), last_cta = ptx::uniform(piece.last_cta);
      if (writes && first_cta != last_cta) writes = Partials(params_, warp_).merge(rows, first_cta, last_cta);
    }
    if (writes) {
      const int first_row = first_row_in(piece);
      const Destination to{.sequence = piece.sequence.index,
                           .head = piece.head,
                           .first_token = piece.sequence.q_start + first_row,
                           .rows = {-first_row, piece.sequence.q_len - first_row},
                           .channels = {0, p_.v_dim},
                           .faulty = kFeatures.paged && piece.fault != 0};
      rows.softmax.total_up();
      store_rows<kType, true>(kFeatures, p_, to, rows.softmax, rows.values);
    }
    ptx::sync_warp();
    ptx::arrive_once_per_warp(shared().done[slot]);
  }

  // Returns whether the rows are a result, and leaves the dispatcher word of what remains to do.
  FOVEAL_INLINE static bool settle(Duty& duty, const Rows& rows) {
    const int asked = ptx::uniform(duty);
    const bool overflowed = !rows.in_range() && asked == kHope;
    duty = overflowed ? kCare : kNothing;
    return asked != kNothing && !overflowed;
  }

  // ---- Masks ----

  FOVEAL_INLINE static Note read_note(Stage k) {
    const Note& note = shared().notes[k.index];
    return {{ptx::uniform(note.tile.index), ptx::any(note.tile.mixed)},
            {ptx::uniform(note.next.index), ptx::any(note.next.mixed)}};
  }

  FOVEAL_INLINE static int first_key_of(const Task& task, KeyTile tile) {
    return ptx::uniform(shared().pieces[task.slot].tiles.first_key) + tile.index * kKeys;
  }

  FOVEAL_INLINE void request_mask(const Task& task, KeyTile tile) const {
    if (!kHasDenseMask || !tile.mixed) return;
    const Piece& piece = shared().pieces[task.slot];
    const MaskRows rows =
        MaskRows::of(kFeatures, piece.sequence, piece.head, first_row_in(piece), piece.tiles.band.keys.end);
    shared().mask[warp_].request(p_, rows, first_key_of(task, tile), params_.summary.aligned);
    ptx::commit_copies();
  }

  FOVEAL_INLINE void apply_mask(Scores& scores, const StagedMask<kFeatures.mask, kKeys>& mask) const {
    ptx::wait_copies<0>();
    ptx::sync_warp();
    mask.apply<kType>(scores, kFeatures, p_);
  }

  // ---- Rings and turns ----

  FOVEAL_INLINE Stage wait_for_keys() {
    ptx::wait(shared().k_stages[k_stages_.index].full, k_stages_.parity);
    return k_stages_.next();
  }
  FOVEAL_INLINE Stage wait_for_values() {
    ptx::wait(shared().v_stages[v_stages_.index].full, v_stages_.parity);
    return v_stages_.next();
  }
  FOVEAL_INLINE static void release_values(Stage v, Rows& rows) {
    pin(rows.values);
    ptx::arrive_once_per_warp(shared().v_stages[v.index].empty);
  }

  // Warpgroups issue their products in rotation, so that one's exponentials run under another's products.
  FOVEAL_INLINE void take_turn() const { ptx::sync_named(1 + group(), 256); }
  FOVEAL_INLINE void pass_turn() const { ptx::arrive_named(group() == kVariant.groups - 1 ? 1 : 2 + group(), 256); }

  FOVEAL_INLINE int group() const { return warp_ / 4; }
  FOVEAL_INLINE int first_row_in(const Piece& piece) const { return piece.first_row + kWarpRows * warp_; }
  FOVEAL_INLINE float octaves() const { return rules::octaves_per_score(kFeatures, p_); }

  const HopperParams& params_;
  const rules::Problem& p_;
  int warp_;  // among the consumers
  PieceSlot slots_;
  QuerySlot q_slots_;
  Stage k_stages_, v_stages_;
};

}  // namespace foveal::cuda::hopper
