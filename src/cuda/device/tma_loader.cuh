// A warp that streams the tiles of K, or those of V, through a ring of stages.
#pragma once

#include "cuda/device/fill_rows.cuh"
#include "cuda/device/tma_box.cuh"

namespace foveal::cuda::hopper {

template <rules::Kv kKv>
class Loader {
 public:
  FOVEAL_INLINE explicit Loader(const HopperParams& params) : params_(params), p_(params.problem) {}

  FOVEAL_INLINE void run() {
    WorkSlot slots;
    for (int count = 0; count != WorkTile::kExit;) {
      const WorkSlot slot = slots.next();
      ptx::mbarrier_wait(shared().posted[slot.index], slot.parity);
      WorkTile& work = shared().work_tiles[slot.index];
      count = ptx::warp_uniform(work.tiles.count);
      ptx::Mbarrier& closing = shared().closing[slot.index];
      if (kFetchesLate && kIsKey) ptx::mbarrier_arrive_elected(closing, count <= kLastTiles);
      if (count > 0) load(work, count, closing);
      ptx::mbarrier_arrive(shared().done[slot.index]);
    }
  }

 private:
  static constexpr bool kIsKey = kKv == rules::Kv::kKey;

  // What each tile needs of its piece, in uniform registers: the consumers feel every instruction that is spent here.
  struct Source {
    int sequence, kv_start, kv_head, first_key;
    Range keys;
    const char* codes;  // in 8 bits, at first_key
  };

  FOVEAL_INLINE void load(WorkTile& work, int count, ptx::Mbarrier& closing) {
    Source source{.sequence = ptx::warp_uniform(work.sequence.index),
                  .kv_start = ptx::warp_uniform(work.sequence.kv_start),
                  .kv_head = ptx::warp_uniform(quotient(work.head, p_.group)),
                  .first_key = ptx::warp_uniform(work.tiles.first_key),
                  .keys = {ptx::warp_uniform(work.tiles.band.keys.begin), ptx::warp_uniform(work.tiles.band.keys.end)},
                  .codes = nullptr};
    if constexpr (kVariant.quantized()) {
      const i64 first_tile =
          params_.quantized.first_tile(kFeatures, p_, work.sequence) + quotient(source.first_key, kKeys);
      source.codes = kIsKey ? params_.quantized.keys(source.kv_head, first_tile)
                            : params_.quantized.values(source.kv_head, first_tile) + params_.first_channel * kKeys;
    }
    if (kIsKey && rules::has_bad_scale(kFeatures, p_, source.sequence, work.head, source.kv_head)) {
      work.faulty[0] = true;
      report(p_, rules::kBadScale);
    }
    TileWalk walk({0, source.keys.empty() ? 0 : count});
    const auto after = [&](int index) {
      if (kVariant.masked()) return walk.next([&](int tile) { return coverage_of(work, tile); });
      return KeyTile{kVariant.backwards() ? index - 1 : index + 1 < count ? index + 1 : -1, false};
    };

    KeyTile tile = after(kVariant.backwards() ? count : -1);
    if (kVariant.masked() && tile.index < 0) tile = {0, !source.keys.empty()};  // though masks hide the piece whole
    FOVEAL_NO_UNROLL
    for (int left = count - 1; tile.index >= 0; --left) {
      const KeyTileInfo info{tile, after(tile.index)};
      if constexpr (kVariant.quantized()) {
        load_codes(source, info, stages_.next());
      } else if constexpr (kVariant.boxed()) {
        load_boxes(work, source, info, stages_.next());
      } else {
        load_one_box(work, source, info, stages_.next());
      }
      if (kFetchesLate && kIsKey) ptx::mbarrier_arrive_elected(closing, left == kLastTiles);
      tile = info.next;
    }
  }

  FOVEAL_INLINE rules::Coverage coverage_of(const WorkTile& work, int tile) const {
    const int first_key = work.tiles.first_key + tile * kKeys;
    const u8* scanned = params_.summary.row_of_tiles(work.sequence.index, work.head, quotient(work.first_row, kRows));
    return coverage_of_tile(kFeatures, {kFeatures, p_, work.sequence, work.head}, scanned + quotient(first_key, kKeys),
                            {work.first_row, work.first_row + kRows}, {first_key, first_key + kKeys});
  }

  // Waits until the stage is free. Returns whether this lane has told its barrier of the bytes.
  FOVEAL_INLINE static bool claim(Stage stage, KeyTileInfo info, int bytes) {
    ptx::mbarrier_wait(barriers_of(stage).empty, stage.parity ^ 1);
    ptx::syncwarp();
    if (!ptx::elect_sync()) return false;
    if (kIsKey && kVariant.masked()) shared().key_tile_infos[stage.index] = info;
    ptx::mbarrier_arrive_expect_tx(barriers_of(stage).full, bytes);
    return true;
  }

  FOVEAL_INLINE void load_one_box(WorkTile& work, const Source& source, KeyTileInfo info, Stage stage) const {
    auto& tile = buffer_of(stage);
    const Box box = box_of(work, source, source.first_key + info.tile.index * kKeys, kKeys);
    if (claim(stage, info, sizeof tile)) box.load(tile, kKeyPanelBytes, 0, barriers_of(stage).full);
  }

  // Each lane finds one.
  FOVEAL_INLINE void load_boxes(WorkTile& work, const Source& source, KeyTileInfo info, Stage stage) const {
    auto& tile = buffer_of(stage);
    ptx::Mbarrier& full = barriers_of(stage).full;
    const int rows = params_.box_keys, own_row = ptx::lane() * rows;
    const int key = source.first_key + info.tile.index * kKeys + own_row;
    const Box own = own_row < kKeys ? box_of(work, source, key, rows) : Box{&maps().whole, {}};
    claim(stage, info, sizeof tile);
    if (ptx::vote_any(own.map != &maps().whole)) {
      if (own_row < kKeys) own.load(tile, kKeyPanelBytes, own_row, full);
      return;
    }
    // The same in fewer instructions, since the copy engine takes its operands from uniform registers.
    FOVEAL_NO_UNROLL
    for (int lane = 0, row = 0; row < kKeys; ++lane, row += rows) {
      const Box box{&maps().whole, {ptx::shfl(own.at[0], lane), source.kv_head, ptx::shfl(own.at[2], lane)}};
      if (ptx::elect_sync()) box.load(tile, kKeyPanelBytes, row, full);
    }
  }

  // With no keys the stage keeps what it has, which gets weights of zero.
  FOVEAL_INLINE void load_codes(const Source& source, KeyTileInfo info, Stage stage) const {
    const int value_bytes = params_.quantized.sizes.value_bytes();
    const int most = kIsKey ? kVariant.sizes().key_bytes()
                            : min(value_bytes - params_.first_channel * kKeys, kVariant.v_dim * kKeys);
    const int bytes = source.keys.empty() ? 0 : most;
    const char* from = source.codes + i64(info.tile.index) * (kIsKey ? kVariant.sizes().key_pitch() : value_bytes);
    if (claim(stage, info, bytes) && bytes > 0) {
      ptx::cp_async_bulk(ptx::shared_address(buffer_of(stage)), from, bytes, barriers_of(stage).full);
    }
  }

  FOVEAL_INLINE static StageBarriers& barriers_of(Stage stage) {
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

  FOVEAL_INLINE Box box_of(WorkTile& work, const Source& source, int key, int rows) const {
    const Range wanted{source.keys.begin - key, source.keys.end - key};
    if (kVariant.boxed() && kVariant.cuts() && (wanted.begin >= rows || wanted.end <= 0)) {
      return Box::of_zeros(maps(), rows);  // its page may be gone
    }
    const rules::Slot slot = rules::slot_of(kFeatures, p_, source.sequence, source.kv_start, key, kKv);
    if (rules::exists(kFeatures, p_, slot)) {
      const char* start = rules::stored_row(kFeatures, p_, slot, source.kv_head, kKv);
      return Box::of(maps(), kIsKey ? p_.k : p_.v, start, {slot, source.kv_head, rows, wanted});
    }
    work.faulty[int(kKv)] = true;
    report(params_.problem, rules::kBadPage);
    return Box::of_zeros(maps(), rows);
  }

  const HopperParams& params_;
  const rules::Problem& p_;
  Stage stages_;
};

}  // namespace foveal::cuda::hopper
