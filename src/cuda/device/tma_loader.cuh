// The loader warp, which streams the tiles of K, or those of V, through the pipeline's stages.
#pragma once

#include "cuda/device/fill_rows.cuh"
#include "cuda/device/key_terms.cuh"
#include "cuda/device/tma_box.cuh"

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
    const char* quantized;  // in 8 bits: at first_key, or with a list at key 0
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
      const i64 first_tile = params_.quantized.first_tile(T::kFeatures, p_, work.sequence) +
                             (T::kFeatures.listed() ? 0 : quotient(source.first_key, T::kTileKeys));
      source.quantized =
          kIsKey ? params_.quantized.keys(source.kv_head, first_tile)
                 : params_.quantized.values(source.kv_head, first_tile) + params_.first_channel * kValuePanelBytes;
    }
    if (kIsKey && rules::has_bad_scale(T::kFeatures, p_, source.sequence, work.head, source.kv_head))
      fail(work, rules::kBadScale);
    const rules::KeyList list(T::kFeatures, p_, work.sequence, work.head,
                              params_.packed.by_heads.divide(max(work.first_row, 0)));
    if (kIsKey && T::kFeatures.listed() && list.has_bad_count()) fail(work, rules::kBadLength);
    if (T::kFeatures.listed()) prefetch_list(work, list);
    KeyRangeSource<T::kMasked, T::kBackwards> tiles({0, T::kMasked && source.keys.empty() ? 0 : count});
    const auto next_tile = [&] { return tiles.next([&](int tile) { return coverage_of(work, tile); }); };

    KeyTile tile = next_tile();
    if (T::kMasked && tile.index < 0)
      tile = {0, !source.keys.empty()};  // consumers need one tile, even if masks hide all
    FOVEAL_NO_UNROLL
    for (int left = count - 1; tile.index >= 0; --left) {
      const KeyTileInfo info{tile, next_tile()};
      if constexpr (T::kQuantized && T::kFeatures.listed()) {
        load_listed_halves(work, source, list, info, stages_.next());
      } else if constexpr (T::kQuantized) {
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
    const int first_place = source.first_key + info.tile.index * T::kTileKeys;
    const BoxKeys keys = T::kFeatures.listed() ? listed_box(work, source, list, first_place)
                                               : BoxKeys{first_place + own_row, source.keys};
    const float4 terms = find_terms(work, list, first_place, keys);
    const Box own = own_row < T::kTileKeys ? box_of(work, source, keys, rows) : Box{&maps().whole, {}};
    if (ptx::vote_any(own.map != &maps().whole)) {
      acquire(stage, info, sizeof tile);
      store_terms(stage, terms);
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
    store_terms(stage, terms);
  }

  // The first 1,024 entries, and what the terms of as many pooled keys need.
  FOVEAL_INLINE void prefetch_list(const WorkTile& work, const rules::KeyList& list) const {
    const int own = 32 * ptx::lane();
    prefetch_entry<T>(list, int(min<i64>(work.tiles.first_key + i64{own} * p_.list.keys, kMaxTokens)));
    if (kIsKey && T::kFeatures.list == rules::ListOf::kSol && own < p_.list.width) {
      ptx::prefetch_l1(&rules::log_size(p_, work.sequence.index, own));
      ptx::prefetch_l1(
          &rules::exact_word(p_, work.sequence.index, work.head, quotient(work.first_row, rules::kSolBlock), own));
    }
  }

  // This lane's box of the tile that starts at `first_place`.
  FOVEAL_INLINE BoxKeys listed_box(WorkTile& work, const Source& source, const rules::KeyList& list,
                                   int first_place) const {
    const int own_row = ptx::lane() * params_.box_keys, place = first_place + own_row;
    const bool exists = own_row < T::kTileKeys && place < source.keys.end;
    if (exists && list.holds_pooled_key(place)) {
      const int origin = rules::kFirstPooledKey - list.entry_places();
      return {origin + place, {rules::kFirstPooledKey, origin + source.keys.end}};
    }
    const int n = quotient(place, p_.list.keys), entry = exists ? list.entry(n) : -1;
    if (kIsKey && list.is_bad(entry)) fail(work, rules::kBadEntry);
    const Range live = list.keys_of(entry);
    const int first = live.begin + place - n * p_.list.keys;
    return first < live.end ? BoxKeys{first, live} : BoxKeys{0, {0, 0}};
  }

  FOVEAL_INLINE static int first_own_term() { return min(4 * ptx::lane(), T::kTileKeys - 4); }

  // Each lane gives its box, and gets the terms of four places. What lies past a box's keys is hidden.
  FOVEAL_INLINE float4 find_terms(const WorkTile& work, const rules::KeyList& list, int first_place,
                                  BoxKeys own) const {
    if constexpr (!kStoresTerms) return {};
    const int box = quotient(first_own_term(), params_.box_keys), end = ptx::shfl(own.live.end, box);
    const int first = ptx::shfl(own.first, box) + first_own_term() - box * params_.box_keys;
    const auto term = [&](int i) {
      if (first + i >= end) return -kInfinity;
      const bool is_exact = rules::is_pooled(T::kFeatures, first) &&
                            list.pooled_key_at(first_place + first_own_term() + i) == rules::KeyList::kNoKey;
      const float own_term = term_of_key<T>(params_, work, first + i);
      return is_exact ? -kInfinity : own_term;
    };
    return {term(0), term(1), term(2), term(3)};
  }

  // Once the stage is empty.
  FOVEAL_INLINE static void store_terms(Stage<T> stage, float4 terms) {
    if constexpr (kStoresTerms) {
      if (first_own_term() == 4 * ptx::lane()) *reinterpret_cast<float4*>(T::terms(stage) + first_own_term()) = terms;
      ptx::mbarrier_arrive(barriers_of(stage).full);
    }
  }

  FOVEAL_INLINE int half_value_bytes() const {
    return min(params_.quantized.sizes.value_rows() - params_.first_channel, T::kValueDim) * kValuePanelBytes;
  }
  FOVEAL_INLINE int quantized_bytes() const { return kIsKey ? T::kSizes.key_bytes() : 2 * half_value_bytes(); }
  FOVEAL_INLINE const char* quantized_tile(const Source& source, int tile) const {
    return source.quantized + i64{tile} * (kIsKey ? T::kSizes.key_pitch() : params_.quantized.sizes.value_bytes());
  }

  // Copies one half of a tile of codes to one half of the stage.
  FOVEAL_INLINE void copy_half(const char* tile, int half, Stage<T> stage, int to_half) const {
    const auto copy = [&](int to, int from, int bytes) {
      ptx::cp_async_bulk(ptx::shared_address(buffer_of(stage)) + to, tile + from, bytes, barriers_of(stage).full);
    };
    if constexpr (kIsKey) {
      constexpr int kCodeBytes = kHalfKeys * kQuantizedPanelBytes, kScaleBytes = 4 * rules::key_scale_index(kHalfKeys);
      FOVEAL_UNROLL
      for (int panel = 0; panel < T::kSizes.panels(); ++panel)
        copy((2 * panel + to_half) * kCodeBytes, (2 * panel + half) * kCodeBytes, kCodeBytes);
      constexpr int kScales = T::kSizes.key_code_bytes();
      copy(kScales + to_half * kScaleBytes, kScales + half * kScaleBytes, kScaleBytes);
    } else {
      copy(to_half * (T::kValueDim + 8) * kValuePanelBytes,
           half * params_.quantized.sizes.value_rows() * kValuePanelBytes, half_value_bytes());
    }
  }

  // With no keys the stage keeps its old contents, for which P is zero.
  FOVEAL_INLINE void load_quantized(const Source& source, KeyTileInfo info, Stage<T> stage) const {
    const int bytes = source.keys.empty() ? 0 : quantized_bytes();
    const char* from = quantized_tile(source, info.tile.index);
    if (!acquire(stage, info, bytes) || bytes == 0) return;
    if constexpr (kIsKey) {
      ptx::cp_async_bulk(ptx::shared_address(buffer_of(stage)), from, bytes, barriers_of(stage).full);
    } else {
      copy_half(from, 0, stage, 0), copy_half(from, 1, stage, 1);
    }
  }

  // A box is a half. An empty one gets the sequence's first keys, since a P of zero would not cancel the NaN of another
  // head's V.
  FOVEAL_INLINE void load_listed_halves(WorkTile& work, const Source& source, const rules::KeyList& list,
                                        KeyTileInfo info, Stage<T> stage) const {
    const int first_place = source.first_key + info.tile.index * T::kTileKeys;
    const BoxKeys keys = listed_box(work, source, list, first_place);
    const float4 terms = find_terms(work, list, first_place, keys);
    const bool is_pooled = rules::is_pooled(T::kFeatures, keys.first);
    const int own = keys.first + (is_pooled ? first_pooled_code(work.sequence) - rules::kFirstPooledKey : 0);
    const u32 halves[2] = {u32(ptx::shfl(own, 0)) / kHalfKeys, u32(ptx::shfl(own, 1)) / kHalfKeys};
    const int bytes =
        source.keys.empty() || rules::live_keys(T::kFeatures, p_, work.sequence).empty() ? 0 : quantized_bytes();
    if (acquire(stage, info, bytes) && bytes > 0) {
      FOVEAL_UNROLL
      for (int i = 0; i < 2; ++i) copy_half(quantized_tile(source, int(halves[i] / 2)), int(halves[i] % 2), stage, i);
    }
    ptx::syncwarp();
    store_terms(stage, terms);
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
    if (rules::is_pooled(T::kFeatures, keys.first)) {
      const rules::Slot block{source.sequence, keys.first - rules::kFirstPooledKey};
      return Box::of<T>(params_.pooled(kKv), kIsKey ? p_.sol.keys : p_.sol.values,
                        {block, source.kv_head, rows, wanted});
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
