// Brings one warp's tiles into its ring of stages. It runs kStages ahead of the arithmetic, also across sequences.
#pragma once

#include "cuda/kernels/decode/dense_mask.cuh"
#include "cuda/kernels/decode/schedule.cuh"
#include "cuda/kernels/ptx/copy.cuh"
#include "rules/address.h"

namespace foveal::cuda::decoding {

class TileStream {
 public:
  enum Content : u32 { kNothing, kKeys, kMissingPage };

  // Comes before the schedule, so that the first page ids, if they can, load beside the length rather than after it.
  FOVEAL_INLINE explicit TileStream(const Column& column) : column_(column) {
    if constexpr (kEarlyPages) {
      run_.slot = slot_at(Striped::sequence_index(), 0, Striped::keys_before(own_step()) + own_key());
      ptx::sync_warp();
    }
  }

  FOVEAL_INLINE void start(const Schedule& schedule) { look_up(schedule, 0, kEarlyPages); }

  // Starts to copy the tile of a step. Steps come in order, and may lie past the end.
  FOVEAL_INLINE void request(const Schedule& schedule, u32 step, Tile& tile) {
    const int first_lane = step % kStepsPerLookup * kRunsPerTile;
    const auto any_run = [&](bool x) { return (ptx::ballot(x) >> first_lane & ((1 << kRunsPerTile) - 1)) != 0; };
    Content content = any_run(run_.shown) ? kKeys : kNothing;
    if (kFeatures.paged && any_run(run_.live && !rules::exists(kFeatures, column_.p, run_.slot))) {
      content = kMissingPage;
    }
    if (content == kKeys) copy(first_lane, tile);
    ptx::commit_copies();
    contents_ = contents_ << 2 | content;
    if ((step + 1) % kStepsPerLookup == 0) look_up(schedule, step + 1, false);
  }

  // Waits for the oldest tile. Exactly kStages must have been requested and not yet waited for.
  Content wait() const {
    ptx::wait_copies<kStages - 1>();
    ptx::sync_warp();
    return static_cast<Content>(contents_ >> 2 * (kStages - 1) & 3);
  }

 private:
  // A run is keys that are sure to share a page. Each lane looks up one, so the warp knows several steps ahead.
  static constexpr int kRunKeys = kVariant.scattered ? 1 : kTileKeys;
  static constexpr int kRunsPerTile = kTileKeys / kRunKeys, kStepsPerLookup = 32 / kRunsPerTile;
  static constexpr bool kEarlyPages = kFeatures.paged && kCluster > 1 && !kFeatures.left_bound;

  struct Run {
    rules::Slot slot;
    u32 live;    // a bit for each key
    bool shown;  // some row may see one of them
  };

  static int own_step() { return ptx::lane() / kRunsPerTile; }
  static int own_key() { return warp() * kTileKeys + ptx::lane() % kRunsPerTile; }

  rules::Slot slot_at(int sequence, int kv_start, int key) const {
    return rules::slot_of(kFeatures, column_.p, sequence, kv_start, min(key, column_.p.kv_rows - 1));
  }

  // Nothing here uses the page id, so nothing waits for it.
  FOVEAL_INLINE void look_up(const Schedule& schedule, int first_step, bool has_slot) {
    const auto [s, first_key] = schedule.position(first_step + own_step());
    const int key = first_key + own_key();
    if (!has_slot) run_.slot = slot_at(s.index, s.kv_start, key);
    const Range stored = column_.stored_keys(s);
    const int begin = clamp(stored.begin - key, 0, kRunKeys), end = clamp(stored.end - key, begin, kRunKeys);
    run_.live = (1 << end) - (1 << begin);
    run_.shown = begin < end;
    if (kMasked && run_.shown && column_.attends(s))
      run_.shown = !hides<kRunKeys>(column_, s, {key + begin, key + end});
  }

  // Eight lanes take 128 bytes of a key. Keys that are not live arrive as zeros: a weight of 0 would not cancel a NaN.
  FOVEAL_INLINE void copy(int first_lane, Tile& tile) const {
    const rules::Problem& p = column_.p;
    const int of_four = ptx::lane() / 8, byte = ptx::lane() % 8 * 16;
    const char *k = nullptr, *v = nullptr;
    u32 live = 0;
    FOVEAL_UNROLL
    for (int key = 0; key < kTileKeys; key += 4) {
      if (key % kRunKeys == 0) {
        const int lane = first_lane + (key + of_four) / kRunKeys, in_run = of_four % kRunKeys;
        const int page = ptx::shuffle(run_.slot.page, lane), token = ptx::shuffle(run_.slot.token, lane) + in_run;
        live = ptx::shuffle(run_.live, lane) >> in_run;
        k = row_of(p.k, page, token, column_.kv_head) + byte;
        v = row_of(p.v, page, token, column_.kv_head) + byte;
      } else {
        live >>= 4, k += 4 * p.k.token, v += 4 * p.v.token;
      }
      ptx::pin(k), ptx::pin(v);  // keeps the offsets of the panels as immediates
      copy_row<Keys>(Keys::moved(tile.k.address(of_four, byte), key, 0), k, byte, live & 1);
      copy_row<Values>(Values::moved(tile.v.address(of_four, byte), key, 0), v, byte, live & 1);
    }
  }

  template <class To>
  static void copy_row(u32 to, const char* from, int byte, bool live) {
    FOVEAL_UNROLL
    for (int panel = 0; panel < To::kPanels; ++panel) {
      const bool in_row = 128 * (panel + 1) <= To::kRowBytes || 128 * panel + byte < To::kRowBytes;
      ptx::stream_async(to + To::offset(0, 128 * panel), from + 128 * panel, live && in_row ? 16 : 0);
    }
  }

  const Column& column_;
  Run run_{};
  u32 contents_ = 0;  // two bits for each tile, the newest lowest
};

}  // namespace foveal::cuda::decoding
