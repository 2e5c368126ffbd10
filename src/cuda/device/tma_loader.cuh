// The loader warp, which streams the tiles of K, or those of V, through the pipeline's stages.
#pragma once

#include "cuda/device/fill_rows.cuh"
#include "cuda/device/pipeline.cuh"
#include "cuda/device/tma_box.cuh"
#include "rules/key_list.h"

namespace foveal::cuda {

template <class T, rules::Kv kKv>
class TmaLoader {
 public:
  FOVEAL_INLINE explicit TmaLoader(const PersistentParams& params) : params_(params), p_(params.problem) {}

  FOVEAL_INLINE void run() {
    WorkSlot<T> slots;
    for (int count = 0; count != WorkTile::kExit;) {
      const WorkSlot<T> slot = slots.next();
      ptx::mbarrier_wait(T::pipeline().posted[slot.index], slot.parity);
      WorkTile& work = T::pipeline().work[slot.index];
      count = ptx::warp_uniform(work.tiles.count);
      ptx::Mbarrier& nearly_loaded = T::pipeline().nearly_loaded[slot.index];
      if (T::kFetchesLate && kIsKey) ptx::mbarrier_arrive_elected(nearly_loaded, count <= kLastTiles);
      if (count > 0) load(work, count, nearly_loaded);
      ptx::mbarrier_arrive(T::pipeline().done[slot.index]);
    }
  }

 private:
  static constexpr bool kIsKey = kKv == rules::Kv::kKey, kStoresTerms = kIsKey && T::kFeatures.listed();

  // What each key tile needs of its work tile, in uniform registers: each instruction here takes an issue slot from
  // the consumers.
  struct Source {
    int sequence, kv_start, kv_head, first_key;
    Range keys;
    const char* quantized;  // in 8 bits, at first_key
  };

  struct BoxKeys {
    int first;
    Range live;  // the box's other keys arrive as zeros
  };

  FOVEAL_INLINE void load(WorkTile& work, int count, ptx::Mbarrier& nearly_loaded) {
    Source source{.sequence = ptx::warp_uniform(work.sequence.index),
                  .kv_start = ptx::warp_uniform(work.sequence.kv_start),
                  .kv_head = ptx::warp_uniform(quotient(work.head, p_.group)),
                  .first_key = ptx::warp_uniform(work.tiles.first_key),
                  .keys = {ptx::warp_uniform(work.tiles.band.keys.begin), ptx::warp_uniform(work.tiles.band.keys.end)},
                  .quantized = nullptr};
    if constexpr (T::kQuantized) {
      const i64 first_tile =
          params_.quantized.first_tile(T::kFeatures, p_, work.sequence) + quotient(source.first_key, T::kTileKeys);
      source.quantized =
          kIsKey ? params_.quantized.keys(source.kv_head, first_tile)
                 : params_.quantized.values(source.kv_head, first_tile) + params_.first_channel * T::kTileKeys;
    }
    if (kIsKey && rules::has_bad_scale(T::kFeatures, p_, source.sequence, work.head, source.kv_head))
      fail(work, rules::kBadScale);
    const rules::KeyList list(T::kFeatures, p_, work.sequence, work.head,
                              params_.packed.by_heads.divide(max(work.first_row, 0)));
    if (kIsKey && T::kFeatures.listed() && list.has_bad_count()) fail(work, rules::kBadLength);
    KeyRangeSource<T::kMasked, T::kBackwards> tiles({0, T::kMasked && source.keys.empty() ? 0 : count});
    const auto next_tile = [&] { return tiles.next([&](int tile) { return coverage_of(work, tile); }); };

    KeyTile tile = next_tile();
    if (T::kMasked && tile.index < 0)
      tile = {0, !source.keys.empty()};  // consumers need one tile, even if masks hide all
    FOVEAL_NO_UNROLL
    for (int left = count - 1; tile.index >= 0; --left) {
      const KeyTileInfo info{tile, next_tile()};
      if constexpr (T::kQuantized) {
        load_quantized(source, info, stages_.next());
      } else if constexpr (T::kBoxed) {
        load_boxes(work, source, list, info, stages_.next());
      } else {
        load_one_box(work, source, info, stages_.next());
      }
      if (T::kFetchesLate && kIsKey) ptx::mbarrier_arrive_elected(nearly_loaded, left == kLastTiles);
      tile = info.next;
    }
  }

  FOVEAL_INLINE rules::Coverage coverage_of(const WorkTile& work, int tile) const {
    const int first_key = work.tiles.first_key + tile * T::kTileKeys;
    const u8* scanned =
        params_.summary.row_of_tiles(work.sequence.index, work.head, quotient(work.first_row, T::kTileRows));
    return coverage_of_tile(T::kFeatures, {T::kFeatures, p_, work.sequence, work.head},
                            scanned + quotient(first_key, T::kTileKeys),
                            {work.first_row, work.first_row + T::kTileRows}, {first_key, first_key + T::kTileKeys});
  }

  FOVEAL_INLINE void fail(WorkTile& work, int fault) const {
    work.faulty[int(kKv)] = true;
    report(p_, fault);
  }

  // Waits until the stage is empty. Returns true in the one lane that has told the full barrier to expect the bytes.
  FOVEAL_INLINE static bool acquire(Stage<T> stage, KeyTileInfo info, int bytes) {
    ptx::mbarrier_wait(barriers_of(stage).empty, stage.parity ^ 1);
    ptx::syncwarp();
    if (!ptx::elect_sync()) return false;
    if (kIsKey && T::kMasked) T::pipeline().key_tiles[stage.index] = info;
    ptx::mbarrier_arrive_expect_tx(barriers_of(stage).full, bytes);
    return true;
  }

  FOVEAL_INLINE void load_one_box(WorkTile& work, const Source& source, KeyTileInfo info, Stage<T> stage) const {
    auto& tile = buffer_of(stage);
    const int key = source.first_key + info.tile.index * T::kTileKeys;
    const Box box = box_of(work, source, {key, source.keys}, T::kTileKeys);
    if (acquire(stage, info, sizeof tile)) box.load(tile, T::kKeyPanelBytes, 0, barriers_of(stage).full);
  }

  // Each lane looks up the page of one TMA box.
  FOVEAL_INLINE void load_boxes(WorkTile& work, const Source& source, const rules::KeyList& list, KeyTileInfo info,
                                Stage<T> stage) const {
    auto& tile = buffer_of(stage);
    ptx::Mbarrier& full = barriers_of(stage).full;
    const int rows = params_.box_keys, own_row = ptx::lane() * rows;
    const int place = source.first_key + info.tile.index * T::kTileKeys + own_row;
    const BoxKeys keys = T::kFeatures.listed()
                             ? listed_box(work, list, place, own_row < T::kTileKeys && place < source.keys.end)
                             : BoxKeys{place, source.keys};
    const Box own = own_row < T::kTileKeys ? box_of(work, source, keys, rows) : Box{&maps().whole, {}};
    if (ptx::vote_any(own.map != &maps().whole)) {
      acquire(stage, info, sizeof tile);
      if constexpr (kStoresTerms) store_terms(stage, keys.live.end - keys.first);
      if (own_row < T::kTileKeys) own.load(tile, T::kKeyPanelBytes, own_row, full);
      return;
    }
    // The same in fewer instructions, since TMA takes its operands from uniform registers. The consumers wait for these
    // boxes, so the lanes exchange the coordinates of several before the stage is empty. On an H100, two or eight at
    // once cost 3% more than four.
    constexpr int kAtOnce = 4;
    FOVEAL_NO_UNROLL
    for (int first = 0; first * rows < T::kTileKeys; first += kAtOnce) {
      int tokens[kAtOnce], pages[kAtOnce];
      FOVEAL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        tokens[i] = ptx::shfl(own.at[0], first + i);
        pages[i] = ptx::shfl(own.at[2], first + i);
      }
      if (first == 0) acquire(stage, info, sizeof tile);
      FOVEAL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int row = (first + i) * rows;
        if (row >= T::kTileKeys) break;
        const Box box{&maps().whole, {tokens[i], source.kv_head, pages[i]}};
        if (ptx::elect_sync()) box.load(tile, T::kKeyPanelBytes, row, full);
      }
    }
    if constexpr (kStoresTerms) store_terms(stage, rows);
  }

  FOVEAL_INLINE BoxKeys listed_box(WorkTile& work, const rules::KeyList& list, int place, bool exists) const {
    const int n = quotient(place, p_.list.keys), entry = exists ? list.entry(n) : -1;
    if (kIsKey && list.is_bad(entry)) fail(work, rules::kBadEntry);
    const Range live = list.keys_of(entry);
    return live.empty() ? BoxKeys{0, {0, 0}} : BoxKeys{live.begin + place - n * p_.list.keys, live};
  }

  // Each lane gives how many keys its box has. The rest of a box is hidden.
  FOVEAL_INLINE void store_terms(Stage<T> stage, int own_keys) const {
    const int first = min(4 * ptx::lane(), T::kTileKeys - 4), box = quotient(first, params_.box_keys);
    const int left = ptx::shfl(own_keys, box) - (first - box * params_.box_keys);
    const auto term = [&](int i) { return i < left ? 0 : -kInfinity; };
    if (first == 4 * ptx::lane())
      *reinterpret_cast<float4*>(T::terms(stage) + first) = {term(0), term(1), term(2), term(3)};
    ptx::mbarrier_arrive(barriers_of(stage).full);
  }

  // With no keys the stage keeps its old contents, for which P is zero.
  FOVEAL_INLINE void load_quantized(const Source& source, KeyTileInfo info, Stage<T> stage) const {
    const int value_bytes = params_.quantized.sizes.value_bytes();
    const int most = kIsKey ? T::kSizes.key_bytes()
                            : min(value_bytes - params_.first_channel * T::kTileKeys, T::kValueDim * T::kTileKeys);
    const int bytes = source.keys.empty() ? 0 : most;
    const char* from = source.quantized + i64(info.tile.index) * (kIsKey ? T::kSizes.key_pitch() : value_bytes);
    if (acquire(stage, info, bytes) && bytes > 0) {
      ptx::cp_async_bulk(ptx::shared_address(buffer_of(stage)), from, bytes, barriers_of(stage).full);
    }
  }

  FOVEAL_INLINE static StageBarriers& barriers_of(Stage<T> stage) {
    return (kIsKey ? T::pipeline().k : T::pipeline().v)[stage.index];
  }

  FOVEAL_INLINE const TensorMaps& maps() const { return kIsKey ? params_.k : params_.v; }

  FOVEAL_INLINE static auto& buffer_of(Stage<T> stage) {
    if constexpr (kIsKey) {
      return T::shared().k[stage.index];
    } else {
      return T::shared().v[stage.index];
    }
  }

  FOVEAL_INLINE Box box_of(WorkTile& work, const Source& source, BoxKeys keys, int rows) const {
    const Range wanted{keys.live.begin - keys.first, keys.live.end - keys.first};
    if (T::kBoxed && T::kClips && (wanted.begin >= rows || wanted.end <= 0)) {
      return Box::of_zeros(maps(), rows);  // the page may have been freed
    }
    const rules::Slot slot = rules::slot_of(T::kFeatures, p_, source.sequence, source.kv_start, keys.first, kKv);
    if (rules::exists(T::kFeatures, p_, slot)) {
      const char* start = rules::stored_row(T::kFeatures, p_, slot, source.kv_head, kKv);
      return Box::of<T>(maps(), kIsKey ? p_.k : p_.v, start, {slot, source.kv_head, rows, wanted});
    }
    fail(work, rules::kBadPage);
    return Box::of_zeros(maps(), rows);
  }

  const PersistentParams& params_;
  const rules::Problem& p_;
  Stage<T> stages_;
};

}  // namespace foveal::cuda
