// What a consuming warp does in any arithmetic: it takes pieces, keeps step with the others, applies the rules, and
// ends its rows.
//
// Whatever decides a branch here is made uniform, and stores are predicated: one divergent branch moves every
// descriptor out of the uniform registers.
#pragma once

#include "cuda/device/carry.cuh"
#include "cuda/device/score_steps.cuh"
#include "cuda/device/split_kv.cuh"
#include "cuda/device/tma_epilogue.cuh"

namespace foveal::cuda::hopper {

using Scores = float[kKeys / 2];
using Bias = ThreadBias<kType>;
using WarpMask = StagedMask<kFeatures.mask, kKeys>;

using RowsCarry = Carry<kVariant.v_dim / 2>;
constexpr int kSegmentTiles = kVariant.segment_tiles();

// The piece in hand, and its current tile. With long_sums, each segment of the piece runs like a piece of its own.
struct Cursor {
  int slot, q_slot;
  Stage stage;
  int lowest_key;           // where the piece starts
  int first_key, last_key;  // where the current tile starts, and where the last one does
  Range clear;              // the keys that all the warp's rows see
  bool running_max;
  KeyTileInfo info;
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

class Consumer {
 public:
  FOVEAL_INLINE Consumer(const HopperParams& params, int warp) : params_(params), p_(params.problem), warp_(warp) {}

  FOVEAL_INLINE const rules::Problem& problem() const { return p_; }
  FOVEAL_INLINE int group() const { return warp_ / 4; }
  FOVEAL_INLINE int first_row_in_group() const { return warp_ % 4 * kWarpRows; }
  FOVEAL_INLINE float scale_log2() const { return rules::scale_log2(kFeatures, p_); }

  // Waits for the next piece and, if it has tiles, for its Q and its first K. Returns its count of tiles.
  FOVEAL_INLINE int take(Cursor& cursor) {
    if (cursor.goes_on()) {
      advance(cursor);
      cursor.follows_other = true;
      begin_segment(cursor, cursor.tiles_left);
      read_key_tile_info(cursor);
      return 1;
    }
    const WorkSlot slot = slots_.next();
    ptx::mbarrier_wait(shared().ready[slot.index], slot.parity);
    const WorkTile& work = shared().work_tiles[slot.index];
    const int tiles = ptx::warp_uniform(work.tiles.count);
    if (tiles <= 0) {
      ptx::mbarrier_arrive(shared().done[slot.index]);
      return tiles;
    }
    const int first_row = first_row_in(work);
    const Range clear = work.tiles.band.seen_by_all(kFeatures, p_, {first_row, first_row + kWarpRows});
    cursor.slot = slot.index;
    cursor.q_slot = q_slots_.next().index;
    const int lowest_key = ptx::warp_uniform(work.tiles.first_key), highest_key = lowest_key + (tiles - 1) * kKeys;
    cursor.lowest_key = lowest_key;
    cursor.first_key = kVariant.backwards() ? highest_key : lowest_key;
    cursor.follows_other = false;
    begin_segment(cursor, tiles);
    cursor.clear = {ptx::warp_uniform(clear.begin), ptx::warp_uniform(clear.end)};
    cursor.running_max = kVariant.fixed_max() && ptx::warp_uniform(shared().modes[slot.index][warp_]) == kRunningMax;
    if (kHasDenseMask) cursor.whole_mask = WholeTiles::of(p_, mask_rows_of(work), params_.summary.aligned);
    cursor.stage = wait_for_keys();
    read_key_tile_info(cursor);
    return tiles;
  }

  // Waits for the next tile's K. Returns the stage of the tile that it leaves.
  FOVEAL_INLINE Stage advance(Cursor& cursor) {
    const Stage left = cursor.stage;
    cursor.first_key += kVariant.backwards() ? -kKeys : kKeys;
    cursor.stage = wait_for_keys();
    return left;
  }

  // With masks, K's loader says which tile has come. Call it while the tile's products q . k are under way.
  FOVEAL_INLINE static void read_key_tile_info(Cursor& cursor) {
    if (!kVariant.masked()) return;
    const KeyTileInfo info = ptx::lane() == 0 ? shared().key_tile_infos[cursor.stage.index]
                                              : KeyTileInfo{};  // the lane that releases the stage
    cursor.info = {{ptx::warp_uniform(info.tile.index), ptx::vote_any(info.tile.needs_mask)},
                   {ptx::warp_uniform(info.next.index), ptx::vote_any(info.next.needs_mask)}};
    cursor.first_key = cursor.key_of(cursor.info.tile);
    const int next = cursor.info.next.index;
    cursor.tiles_left = next + 1;
    const bool ends_segment = kVariant.long_sums && next / kSegmentTiles != cursor.info.tile.index / kSegmentTiles;
    cursor.last_key = next < 0 || ends_segment ? cursor.first_key : -1;
  }

  // Once those products have arrived.
  FOVEAL_INLINE static void release_keys(const Cursor& cursor) {
    ptx::mbarrier_arrive_elected(shared().k_stages[cursor.stage.index].empty);
    ptx::mbarrier_arrive_elected(shared().q_empty[cursor.q_slot], cursor.at_last_tile() && !cursor.goes_on());
  }

  FOVEAL_INLINE Bias bias_of(const Cursor& cursor) const {
    const WorkTile& work = shared().work_tiles[cursor.slot];
    const int row = first_row_in(work) + thread_row();
    return {{kFeatures, p_, work.sequence, work.head, row}, {kFeatures, p_, work.sequence, work.head, row + 8}};
  }

  FOVEAL_INLINE static LinearBiases linear_biases_of(const Bias& bias, const Cursor& cursor) {
    if (!kFeatures.biased()) return {};
    return bias.lines({cursor.first_key, cursor.first_key + kKeys});
  }

  // From q . k to what the softmax takes, but for the band's edges.
  FOVEAL_INLINE void apply_rules(Scores& scores, const Cursor& cursor, const Bias& bias,
                                 const LinearBiases& lines) const {
    const WorkTile& work = shared().work_tiles[cursor.slot];
    if (kHasDenseMask && cursor.info.tile.needs_mask) {
      apply_mask(scores, shared().mask[warp_]);
    } else {
      to_logits<kType>(scores, kFeatures, p_);
    }
    request_mask(cursor, cursor.info.next);

    const int first_row = first_row_in(work);
    if (kFeatures.biased()) bias.add_to(scores, cursor.first_key, lines);
    if (kFeatures.patterned() && cursor.info.tile.needs_mask) {
      const rules::Pattern pattern(kFeatures, p_, work.sequence, work.head);
      hide_by_pattern(scores, cursor.first_key,
                      [&](int row, int key) { return pattern.shown_from(first_row + row, key); });
    }
  }

  FOVEAL_INLINE void hide_edges(Scores& scores, const Cursor& cursor) const {
    const WorkTile& work = shared().work_tiles[cursor.slot];
    hide_outside_band(scores, kFeatures, p_, work.tiles.band, cursor.clear, first_row_in(work), cursor.first_key);
  }

  FOVEAL_INLINE void request_mask(const Cursor& cursor, KeyTile tile) const {
    if (!kHasDenseMask || !tile.needs_mask) return;
    WarpMask& mask = shared().mask[warp_];
    const int first_key = cursor.key_of(tile);
    if (cursor.whole_mask.include({first_key, first_key + kKeys})) {
      mask.request(p_, cursor.whole_mask, first_key);
    } else {
      mask.request(p_, mask_rows_of(shared().work_tiles[cursor.slot]), first_key, params_.summary.aligned);
    }
    ptx::cp_async_commit();
  }

  FOVEAL_INLINE static void wait_for_values(Stage v) { ptx::mbarrier_wait(shared().v_stages[v.index].full, v.parity); }
  FOVEAL_INLINE static void release_values(Stage v) { ptx::mbarrier_arrive_elected(shared().v_stages[v.index].empty); }

  // Warpgroups issue their products in rotation, so that one's exponentials run under another's products. In 8 bits
  // that gains nothing.
  FOVEAL_INLINE void ping_pong_sync() const {
    if (!kVariant.quantized()) ptx::bar_sync(1 + group(), 256);
  }
  FOVEAL_INLINE void ping_pong_arrive() const {
    if (!kVariant.quantized()) ptx::bar_arrive(group() == kVariant.warpgroups - 1 ? 1 : 2 + group(), 256);
  }

  // Writes the warp's rows, unless they must be done again or another CTA will merge them.
  FOVEAL_INLINE void finish(const Cursor& cursor, Rows& rows, RowsCarry& carry) {
    overflowed_ =
        (kVariant.fixed_max() && !rows.bring_into_range(scale_log2())) || (cursor.is_later_segment() && overflowed_);
    carry.end_segment(kFeatures, p_, rows.softmax, rows.values, !cursor.is_later_segment(), !cursor.goes_on());
    if (cursor.goes_on()) return;

    const int slot = cursor.slot;
    const WorkTile& work = shared().work_tiles[slot];
    bool writes = !kVariant.fixed_max() || record_overflow(shared().modes[slot][warp_]);
    if ((kFeatures.paged || rules::has_scales(kFeatures)) && (work.faulty[0] | work.faulty[1]))
      rows.softmax.poison_with_nan();
    if constexpr (kVariant.splits()) {
      const int first_cta = ptx::warp_uniform(work.first_cta), last_cta = ptx::warp_uniform(work.last_cta);
      if (writes && first_cta != last_cta) writes = Partials(params_, warp_).merge(rows, first_cta, last_cta);
    }
    if (writes) {
      const int first_row = ptx::warp_uniform(first_row_in(work));
      const int first_channel = kVariant.quantized() ? params_.first_channel : 0;
      const Destination to{
          .sequence = ptx::warp_uniform(work.sequence.index),
          .head = ptx::warp_uniform(work.head),
          .first_token = (kFeatures.ragged ? ptx::warp_uniform(work.sequence.q_start) : 0) + first_row,
          .rows = {-first_row, (kFeatures.ragged ? ptx::warp_uniform(work.sequence.q_len) : p_.q_rows) - first_row},
          .channels = {first_channel, min(first_channel + kVariant.v_dim, p_.v_dim)},
          .faulty = false};
      rows.softmax.reduce_row_sum();
      if constexpr (kVariant.quantized()) {
        scale_columns(rows.values,
                      params_.quantized.value_scales(p_, to.sequence, quotient(to.head, p_.group)) + first_channel);
      }
      write_rows(params_, warp_, to, rows.softmax, rows.values);
    }
    ptx::mbarrier_arrive(shared().done[slot]);
  }

 private:
  static constexpr bool kHasDenseMask = kFeatures.mask != Element::kNone;

  // Returns whether the rows are a result, and leaves the dispatcher word of what remains to do.
  FOVEAL_INLINE bool record_overflow(SoftmaxMode& mode) const {
    const int asked = ptx::warp_uniform(mode);
    const bool overflowed = overflowed_ && asked == kFixedMax;
    ptx::syncwarp();
    mode = overflowed ? kRunningMax : kSkip;
    return asked != kSkip && !overflowed;
  }

  // The piece has this many tiles from the current one on. With masks, read_note corrects both results.
  FOVEAL_INLINE static void begin_segment(Cursor& cursor, int tiles) {
    const int own = kVariant.long_sums ? min(tiles, kSegmentTiles) : tiles;
    cursor.last_key = cursor.first_key + (own - 1) * (kVariant.backwards() ? -kKeys : kKeys);
    cursor.tiles_left = tiles - own;
  }

  FOVEAL_INLINE MaskRows mask_rows_of(const WorkTile& work) const {
    return MaskRows::of(kFeatures, work.sequence, work.head, first_row_in(work), work.tiles.band.keys.end);
  }

  FOVEAL_INLINE void apply_mask(Scores& scores, const WarpMask& mask) const {
    ptx::cp_async_wait<0>();
    ptx::syncwarp();
    mask.apply<kType>(scores, kFeatures, p_);
  }

  FOVEAL_INLINE Stage wait_for_keys() {
    ptx::mbarrier_wait(shared().k_stages[stages_.index].full, stages_.parity);
    return stages_.next();
  }

  FOVEAL_INLINE int first_row_in(const WorkTile& work) const { return work.first_row + kWarpRows * warp_; }

  const HopperParams& params_;
  const rules::Problem& p_;
  int warp_;  // among the consumers
  WorkSlot slots_;
  QuerySlot q_slots_;
  Stage stages_;
  bool overflowed_ = false;  // in any segment of the piece
};

}  // namespace foveal::cuda::hopper
