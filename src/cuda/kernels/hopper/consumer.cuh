// What a consumer warp does in any arithmetic: it takes work tiles, keeps step with the pipeline, applies the score
// steps, and runs the epilogue.
//
// Whatever decides a branch here is made uniform, and stores are predicated: one divergent branch moves every
// descriptor out of the uniform registers.
#pragma once

#include "cuda/device/carry.cuh"
#include "cuda/device/score_steps.cuh"
#include "cuda/device/split_kv.cuh"
#include "cuda/device/step_merge.cuh"
#include "cuda/device/tma_epilogue.cuh"
#include "cuda/kernels/hopper/traits.cuh"

namespace foveal::cuda::hopper {

// The current work tile, and its current key tile. With long_sums, each segment runs like a work tile of its own.
template <class T>
struct Cursor {
  // As unmasked.end, this marks a work tile in kRunningMax mode, which saves a register. All its key tiles are edges.
  static constexpr int kRunningMaxMark = -4 * kMaxTokens;

  int slot, q_slot;
  Stage<T> stage;
  int lowest_key;           // where the work tile starts
  int first_key, last_key;  // where the current tile starts, and where the last one does
  Range unmasked;           // the keys that all the warp's rows see
  KeyTileInfo info;
  WholeTiles whole_mask;
  int tiles_left;  // with long_sums: not 0 if the work tile goes on after this segment
  bool is_later;   // this is not the work tile's first segment

  FOVEAL_INLINE bool running_max() const { return unmasked.end == kRunningMaxMark; }
  FOVEAL_INLINE bool goes_on() const { return T::kVariant.long_sums && tiles_left > 0; }
  FOVEAL_INLINE bool is_later_segment() const { return T::kVariant.long_sums && is_later; }

  FOVEAL_INLINE int key_of(KeyTile tile) const { return lowest_key + tile.index * T::kTileKeys; }
  FOVEAL_INLINE bool at_last_tile() const { return first_key == last_key; }
  FOVEAL_INLINE bool at_edge() const {
    return (first_key + T::kTileKeys > unmasked.end) |
           ((T::kFeatures.left_bound || T::kFeatures.ragged) && first_key < unmasked.begin);
  }
};

template <class T>
class Consumer {
 public:
  using Bias = ThreadBias<T::kType>;

  FOVEAL_INLINE Consumer(const Params& params, int warp) : params_(params), p_(params.problem), warp_(warp) {}

  FOVEAL_INLINE const rules::Problem& problem() const { return p_; }
  FOVEAL_INLINE int warpgroup() const { return warp_ / 4; }
  FOVEAL_INLINE int first_row_in_warpgroup() const { return warp_ % 4 * MmaLayout::kRows; }
  FOVEAL_INLINE float scale_log2() const { return rules::scale_log2(T::kFeatures, p_); }

  // Waits for the next work tile and, if it has key tiles, for its Q and its first K. Returns the number of key tiles.
  // A work tile that has no rows for the warpgroup counts as a pause, and waits until the warp `holds_values` no more.
  FOVEAL_INLINE int take_work(Cursor<T>& cursor, bool holds_values = false) {
    if (cursor.goes_on()) {
      advance(cursor);
      cursor.is_later = true;
      begin_segment(cursor, cursor.tiles_left);
      read_key_tile_info(cursor);
      return 1;
    }
    const WorkSlot<T> slot = slots_;
    ptx::mbarrier_wait(T::pipeline().ready[slot.index], slot.parity);
    const WorkTile& work = T::pipeline().work[slot.index];
    const int tiles = ptx::warp_uniform(work.tiles.count);
    const bool is_idle = kMayIdle && ptx::vote_any(tiles > 0 && !work.has_rows_for(warpgroup()));
    if (is_idle && holds_values) return WorkTile::kPause;
    slots_.next();
    if (is_idle) pass_on(tiles);
    if (tiles <= 0 || is_idle) {
      ptx::mbarrier_arrive(T::pipeline().done[slot.index]);
      return is_idle ? WorkTile::kPause : tiles;
    }
    const Range tokens{row_map(work).at(0).token, row_map(work).at(MmaLayout::kRows - 1).token + 1};
    const Range unmasked =
        T::kFeatures.listed() ? Range{0, 2 * kMaxTokens} : work.tiles.band.seen_by_all(T::kFeatures, p_, tokens);
    cursor.slot = slot.index;
    cursor.q_slot = q_slots_.next().index;
    const int lowest_key = ptx::warp_uniform(work.tiles.first_key),
              highest_key = lowest_key + (tiles - 1) * T::kTileKeys;
    cursor.lowest_key = lowest_key;
    cursor.first_key = T::kBackwards ? highest_key : lowest_key;
    cursor.is_later = false;
    begin_segment(cursor, tiles);
    const bool running_max = T::kVariant.fixed_max() && T::shared().modes[slot.index][warp_] == kRunningMax;
    cursor.unmasked = {ptx::warp_uniform(unmasked.begin),
                       ptx::warp_uniform(running_max ? Cursor<T>::kRunningMaxMark : unmasked.end)};
    if (kHasDenseMask) cursor.whole_mask = WholeTiles::of(p_, mask_rows_of(work), params_.summary.aligned);
    cursor.stage = wait_for_keys();
    read_key_tile_info(cursor);
    return tiles;
  }

  // Comes after the epilogue of the work tile before, which take_work may precede.
  FOVEAL_INLINE void begin_work(const Cursor<T>& cursor) {
    const WorkTile& work = T::pipeline().work[cursor.slot];
    if (kMayIdle && !T::kQuantized)
      takes_turns_ = ptx::vote_any(work.has_rows_for(0) & work.has_rows_for(T::kWarpgroups - 1));
    if constexpr (T::kVariant.folds_scales()) p_.scale = params_.problem.scale * work.k_scale;
  }

  // Waits for the next tile's K. Returns the stage of the tile before.
  FOVEAL_INLINE Stage<T> advance(Cursor<T>& cursor) {
    const Stage<T> left = cursor.stage;
    cursor.first_key += T::kBackwards ? -T::kTileKeys : T::kTileKeys;
    cursor.stage = wait_for_keys();
    return left;
  }

  // With masks, K's loader says which tile has arrived. Call this while the tile's Q K^T is under way.
  FOVEAL_INLINE static void read_key_tile_info(Cursor<T>& cursor) {
    if constexpr (T::kFeatures.listed()) {
      bool has_term = false;
      FOVEAL_UNROLL
      for (int first = 0; first < T::kTileKeys; first += 32) {
        has_term |= T::terms(cursor.stage)[min(first + ptx::lane(), T::kTileKeys - 1)] != 0;
      }
      cursor.info.tile.needs_mask = ptx::vote_any(has_term);
    }
    if (!T::kMasked) return;
    // Lane 0 reads, since it releases the stage.
    const KeyTileInfo info = ptx::lane() == 0 ? T::pipeline().key_tiles[cursor.stage.index] : KeyTileInfo{};
    cursor.info = {{ptx::warp_uniform(info.tile.index), ptx::vote_any(info.tile.needs_mask)},
                   {ptx::warp_uniform(info.next.index), ptx::vote_any(info.next.needs_mask)}};
    cursor.first_key = cursor.key_of(cursor.info.tile);
    const int next = cursor.info.next.index;
    cursor.tiles_left = next + 1;
    const bool ends_segment = T::kVariant.long_sums && next / kSegmentTiles != cursor.info.tile.index / kSegmentTiles;
    cursor.last_key = next < 0 || ends_segment ? cursor.first_key : -1;
  }

  // Once S has arrived.
  FOVEAL_INLINE static void release_keys(const Cursor<T>& cursor) {
    ptx::mbarrier_arrive_elected(T::pipeline().k[cursor.stage.index].empty);
    ptx::mbarrier_arrive_elected(T::pipeline().q_empty[cursor.q_slot], cursor.at_last_tile() && !cursor.goes_on());
  }

  FOVEAL_INLINE Bias bias_of(const Cursor<T>& cursor) const {
    const WorkTile& work = T::pipeline().work[cursor.slot];
    const auto of = [&](int row) {
      const Query query = row_map(work).at(MmaLayout::row(row));
      return rules::RowBias<Math<T::kType>>(T::kFeatures, p_, work.sequence, query.head, query.token);
    };
    return {of(0), of(1)};
  }

  FOVEAL_INLINE static LinearBiases linear_biases_of(const Bias& bias, const Cursor<T>& cursor) {
    if (!T::kFeatures.biased()) return {};
    return bias.linear({cursor.first_key, cursor.first_key + T::kTileKeys});
  }

  // All the score steps but the band. Also requests the next tile's mask.
  FOVEAL_INLINE void apply_scores(Scores<T>& s, const Cursor<T>& cursor, const Bias& bias,
                                  const LinearBiases& linear) const {
    const WorkTile& work = T::pipeline().work[cursor.slot];
    const auto wait_for_mask = [] {
      ptx::cp_async_wait<0>();
      ptx::syncwarp();
    };
    const auto add_dense_mask = [&] { T::shared().mask[warp_].apply(s); };
    const auto hide = [&] {
      const RowMap<T::kPacking> rows = row_map(work);
      const rules::Pattern pattern(T::kFeatures, p_, work.sequence, work.head);
      hide_by_pattern(s, cursor.first_key,
                      [&](int row, int key) { return pattern.shown_from(rows.at(row).token, key); });
    };
    apply_score_steps<T>(
        cursor.info.tile.needs_mask, [&] { to_logits<T>(s, p_); }, add_dense_mask,
        [&] { bias.add_to(s, cursor.first_key, linear); }, hide, wait_for_mask);
    if (T::kFeatures.listed() && cursor.info.tile.needs_mask)
      add_key_terms<T::kQuantized || T::kFeatures.list == rules::ListOf::kSol>(s, T::terms(cursor.stage));
    request_mask(cursor, cursor.info.next);
  }

  FOVEAL_INLINE void hide_edges(Scores<T>& s, const Cursor<T>& cursor) const {
    if (T::kFeatures.listed()) return;
    const WorkTile& work = T::pipeline().work[cursor.slot];
    hide_outside_band(s, T::kFeatures, p_, work.tiles.band, cursor.unmasked, row_map(work), cursor.first_key);
  }

  FOVEAL_INLINE void request_mask(const Cursor<T>& cursor, KeyTile tile) const {
    if (!kHasDenseMask || !tile.needs_mask) return;
    auto& mask = T::shared().mask[warp_];
    const int first_key = cursor.key_of(tile);
    if (cursor.whole_mask.include({first_key, first_key + T::kTileKeys})) {
      mask.request(p_, cursor.whole_mask, first_key);
    } else {
      mask.request(p_, mask_rows_of(T::pipeline().work[cursor.slot]), first_key, params_.summary.aligned);
    }
    ptx::cp_async_commit();
  }

  FOVEAL_INLINE static void wait_for_values(Stage<T> v) { ptx::mbarrier_wait(T::value_barriers(v).full, v.parity); }
  FOVEAL_INLINE static void release_values(Stage<T> v) { ptx::mbarrier_arrive_elected(T::value_barriers(v).empty); }

  // Warpgroups issue their GEMMs in rotation, so that one's exponentials run under another's GEMMs. In 8 bits
  // that gains nothing, and a work tile that leaves a warpgroup idle has no rotation.
  FOVEAL_INLINE void ping_pong_sync() const {
    if (takes_turns_) ptx::bar_sync(1 + warpgroup(), 256);
  }
  FOVEAL_INLINE void ping_pong_arrive() const {
    if (takes_turns_) ptx::bar_arrive(warpgroup() == T::kWarpgroups - 1 ? 1 : 2 + warpgroup(), 256);
  }

  // Stores the warp's rows, unless they overflowed and must be computed again, or another CTA will merge them.
  FOVEAL_INLINE void epilogue(const Cursor<T>& cursor, Accumulator<T>& rows, Carry<T::kValueDim / 2>& carry) {
    overflowed_ =
        (T::kVariant.fixed_max() && !rows.bring_into_range(scale_log2())) || (cursor.is_later_segment() && overflowed_);
    carry.end_segment(T::kFeatures, p_, rows.softmax, rows.o, !cursor.is_later_segment(), !cursor.goes_on());
    if (cursor.goes_on()) return;

    const int slot = cursor.slot;
    const WorkTile& work = T::pipeline().work[slot];
    bool writes = !T::kVariant.fixed_max() || record_overflow(T::shared().modes[slot][warp_]);
    if ((T::kFeatures.paged || T::kFeatures.listed() || rules::has_scales(T::kFeatures)) && work.is_faulty())
      rows.softmax.poison_with_nan();
    if constexpr (T::kSplits) {
      const int first_cta = ptx::warp_uniform(work.first_cta), last_cta = ptx::warp_uniform(work.last_cta);
      if (writes && first_cta != last_cta) writes = SplitKv<T, Params>(params_, warp_).merge(rows, first_cta, last_cta);
    }
    const int first_channel = T::kQuantized ? params_.first_channel : 0;
    const auto scale_values = [&](int sequence, int head) {
      if constexpr (T::kQuantized)
        scale_columns(rows.o, params_.quantized.value_scales(p_, sequence, quotient(head, p_.group)) + first_channel);
    };
    if constexpr (T::kPacked) {
      rows.softmax.reduce_row_sum();
      scale_values(work.sequence.index, work.head);
      if (writes) store_piece<T>(params_, work, first_row_in(work), 0, rows.softmax, rows.o);
    } else if (writes) {
      const int first_row = ptx::warp_uniform(first_row_in(work));
      const int sequence = ptx::warp_uniform(work.sequence.index), head = ptx::warp_uniform(work.head);
      const Destination<Packing::kTokens> to{
          .sequence = sequence,
          .map = {{T::kFeatures.ragged ? ptx::warp_uniform(work.sequence.q_start) : 0, head}, first_row},
          .rows = {-first_row, (T::kFeatures.ragged ? ptx::warp_uniform(work.sequence.q_len) : p_.q_rows) - first_row},
          .channels = {first_channel, min(first_channel + T::kValueDim, p_.v_dim)},
          .faulty = false};
      rows.softmax.reduce_row_sum();
      scale_values(sequence, head);
      store_rows_by_tma<T>(params_, warp_, to, rows.softmax, rows.o);
    }
    ptx::mbarrier_arrive(T::pipeline().done[slot]);
  }

 private:
  static constexpr int kSegmentTiles = T::kVariant.segment_tiles();
  static constexpr bool kHasDenseMask = T::kFeatures.mask != Element::kNone;
  static constexpr bool kMayIdle = T::kPacked && !T::kWide && T::kWarpgroups > 1;

  // Releases a work tile's Q and each of its stages, unread.
  FOVEAL_INLINE void pass_on(int tiles) {
    ptx::mbarrier_arrive_elected(T::pipeline().q_empty[q_slots_.next().index]);
    FOVEAL_NO_UNROLL
    for (; tiles > 0; --tiles) {
      const Stage<T> stage = wait_for_keys();
      ptx::mbarrier_arrive_elected(T::pipeline().k[stage.index].empty);
      wait_for_values(stage);
      release_values(stage);
    }
  }

  // Returns whether the rows are a valid result. Tells the scheduler warp whether to post the work tile again.
  FOVEAL_INLINE bool record_overflow(SoftmaxMode& mode) const {
    const int asked = ptx::warp_uniform(mode);
    const bool overflowed = overflowed_ && asked == kFixedMax;
    ptx::syncwarp();
    mode = overflowed ? kRunningMax : kSkip;
    return asked != kSkip && !overflowed;
  }

  // The work tile has this many key tiles from the current one on. With masks, read_key_tile_info corrects both
  // results.
  FOVEAL_INLINE static void begin_segment(Cursor<T>& cursor, int tiles) {
    const int own = T::kVariant.long_sums ? min(tiles, kSegmentTiles) : tiles;
    cursor.last_key = cursor.first_key + (own - 1) * (T::kBackwards ? -T::kTileKeys : T::kTileKeys);
    cursor.tiles_left = tiles - own;
  }

  FOVEAL_INLINE MaskRows mask_rows_of(const WorkTile& work) const {
    return MaskRows::of(T::kFeatures, work.sequence, work.head, first_row_in(work), work.tiles.band.keys.end);
  }

  FOVEAL_INLINE Stage<T> wait_for_keys() {
    ptx::mbarrier_wait(T::pipeline().k[stages_.index].full, stages_.parity);
    return stages_.next();
  }

  FOVEAL_INLINE int first_row_in(const WorkTile& work) const { return work.first_row + MmaLayout::kRows * warp_; }

  FOVEAL_INLINE RowMap<T::kPacking> row_map(const WorkTile& work) const {
    return {{0, work.head}, first_row_in(work), params_.packed.heads, params_.packed.by_heads};
  }

  const Params& params_;
  Select<T::kVariant.folds_scales(), rules::Problem, const rules::Problem&> p_;  // its scale includes K's
  int warp_;                                                                     // among the consumers
  bool takes_turns_ = !T::kQuantized && T::kWarpgroups > 1;
  WorkSlot<T> slots_;
  QuerySlot<T> q_slots_;
  Stage<T> stages_;
  bool overflowed_ = false;  // in any segment of the work tile
};

}  // namespace foveal::cuda::hopper
