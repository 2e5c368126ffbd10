// Loads one warp group's tiles into its stages by cp.async. The loader runs kStages ahead of the arithmetic, also
// across sequences.
#pragma once

#include "cuda/device/ptx/copy.cuh"
#include "cuda/kernels/decode/coverage.cuh"
#include "cuda/kernels/decode/scheduler.cuh"

namespace foveal::cuda::decode {

template <class T>
class Loader {
 public:
  // kMissing: a page, a beam or a listed key does not exist. kKeysToMask: the pattern may hide some of the keys.
  enum Content : u32 { kNothing, kWholeKeys, kMissing, kKeysToMask };

  static bool has_keys(Content content) {
    return content == kWholeKeys || (T::kFeatures.patterned() && content == kKeysToMask);
  }

  // Comes before the schedule, so that the first page ids, if they can, load beside the length rather than after it.
  FOVEAL_INLINE explicit Loader(const RowBlock<T>& block) : block_(block) {
    if constexpr (kEarlyPages) {
      find_slots(FixedSplitScheduler<T>::sequence_index(block), 0,
                 FixedSplitScheduler<T>::keys_before(own_step()) + own_key());
      ptx::syncwarp();
    }
  }

  FOVEAL_INLINE void start(const Scheduler<T>& scheduler) { look_up(scheduler, 0, kEarlyPages); }

  // Starts to copy the tile of a step. Steps come in order, and may lie past the end.
  FOVEAL_INLINE void request(const Scheduler<T>& scheduler, u32 step, Tile<T>& tile) {
    const int first_lane = step % kStepsPerLookup * kRunsPerTile;
    const auto any_run = [&](bool x) { return (ptx::vote_ballot(x) >> first_lane & ((1 << kRunsPerTile) - 1)) != 0; };
    Content content = any_run(run_.shown) ? kWholeKeys : kNothing;
    if (T::kFeatures.patterned() && content == kWholeKeys && any_run(run_.needs_mask)) content = kKeysToMask;
    if ((T::kFeatures.paged || kNamesFaults) && any_run(fault() != 0)) content = kMissing;
    if (kNamesFaults) faults_ |= fault();
    if (T::kListed) listed_ = listed_ << kTileKeys | (ptx::vote_ballot(run_.live) >> first_lane & 0xffff);
    if (has_keys(content)) copy(first_lane, tile);
    ptx::cp_async_commit();
    contents_ = contents_ << 2 | content;
    if ((step + 1) % kStepsPerLookup == 0) look_up(scheduler, step + 1, false);
  }

  // Waits for the oldest tile. Exactly kStages must have been requested and not yet waited for.
  Content wait() const {
    ptx::cp_async_wait<T::kStages - 1>();
    sync_warp_group<T>();
    return static_cast<Content>(contents_ >> 2 * (T::kStages - 1) & 3);
  }

  // With a key list, a bit for each place of that tile that holds a key.
  u32 listed() const { return T::kListed ? u32(listed_ >> kTileKeys * min(T::kStages - 1, 3)) : 0; }

  // Why tiles were kMissing, as far as this lane knows.
  int faults() const { return kNamesFaults ? faults_ : rules::kBadPage; }

 private:
  // A run is keys that are sure to be adjacent. Each lane looks up one, so the warp knows several steps ahead.
  static constexpr int kRunKeys = T::kVariant.scattered ? 1 : kTileKeys;
  static constexpr int kRunsPerTile = kTileKeys / kRunKeys, kStepsPerLookup = 32 / kRunsPerTile;
  static constexpr bool kKeysArePlaces =
      !T::kFeatures.sink_tokens && !T::kFeatures.cyclic && !T::kFeatures.beams && !T::kListed;
  static constexpr bool kNamesFaults = T::kFeatures.beams || T::kListed;
  static_assert(!T::kListed || (kRunKeys == 1 && T::kStages <= 4));
  static constexpr bool kEarlyPages =
      T::kFeatures.paged && T::kSplits > 1 && !T::kFeatures.left_bound && kKeysArePlaces;

  struct Run {
    rules::Slot slot, v_slot;
    u32 live;         // a bit for each key
    bool shown;       // some row may see one of them
    bool needs_mask;  // the pattern may hide one from some row
    int fault;        // of the list's entry
  };

  static int own_step() { return ptx::lane() / kRunsPerTile; }
  static int own_key() { return warp_group<T>() * kTileKeys + ptx::lane() % kRunsPerTile; }

  // `where` is what rules::slot_of takes before the Kv.
  template <class... Where>
  FOVEAL_INLINE void set_slots(const Where&... where) {
    run_.slot = rules::slot_of(T::kFeatures, block_.p, where..., rules::Kv::kKey);
    if (T::kFeatures.two_tables) run_.v_slot = rules::slot_of(T::kFeatures, block_.p, where..., rules::Kv::kValue);
  }
  FOVEAL_INLINE void find_slots(int sequence, int kv_start, int place) {
    set_slots(sequence, kv_start, min(place, block_.p.kv_rows - 1));
  }
  FOVEAL_INLINE void find_slots(const rules::Sequence& s, int key) {
    kKeysArePlaces ? find_slots(s.index, s.kv_start, key) : set_slots(s, max(min(key, s.keys.end - 1), 0));
  }

  FOVEAL_INLINE int fault() const {
    const auto lacks = [&](rules::Slot slot) { return !rules::exists(T::kFeatures, block_.p, slot); };
    const bool is_missing = run_.live && (lacks(run_.slot) || (T::kFeatures.two_tables && lacks(run_.v_slot)));
    return is_missing ? rules::fault_of(T::kFeatures, run_.slot) : T::kListed ? run_.fault : 0;
  }

  // The next lookups' entries are prefetched, since this one waits for its own.
  FOVEAL_INLINE void look_up_listed(const rules::Sequence& s, int place) {
    const rules::KeyList list = block_.list(s);
    const int places = block_.stored_keys(s).end, ahead = place + 2 * kStepsPerLookup * Scheduler<T>::kKeyStride;
    run_ = {};
    if (ahead < places) ptx::prefetch_l1(list.entry_at(ahead));
    const int key = place < places ? list.key_at(place, run_.fault) : rules::KeyList::kNoKey;
    run_.live = run_.shown = key != rules::KeyList::kNoKey;
    if (run_.live) set_slots(s, key);
  }

  // Nothing here uses the page id, so nothing waits for it.
  FOVEAL_INLINE void look_up(const Scheduler<T>& scheduler, int first_step, bool has_slot) {
    const auto [s, first_key] = scheduler.position(first_step + own_step());
    const int key = first_key + own_key();
    if constexpr (T::kListed) return look_up_listed(s, key);
    if (!has_slot) find_slots(s, key);
    const Range stored = block_.stored_keys(s);
    const int begin = clamp(stored.begin - key, 0, kRunKeys), end = clamp(stored.end - key, begin, kRunKeys);
    run_.live = (1 << end) - (1 << begin);
    run_.shown = begin < end;
    run_.needs_mask = false;
    const Range keys{key + begin, key + end};
    if (T::kFeatures.patterned() && run_.shown && block_.attends(s)) {
      const rules::Coverage coverage = pattern_coverage(block_, s, keys);
      run_.shown = coverage != rules::kEmpty;
      run_.needs_mask = coverage != rules::kFull;
    }
    if (T::kMasked && run_.shown && block_.attends(s)) run_.shown = !hides<T, kRunKeys>(block_, s, keys);
  }

  // One key of the tile, and whether each key of its run from there on is live.
  struct Place {
    rules::Slot slot, v_slot;
    u32 live;
  };

  FOVEAL_INLINE Place place_of(int first_lane, int key) const {
    const int lane = first_lane + u32(key) / kRunKeys, in_run = u32(key) % kRunKeys;
    const int page = ptx::shfl(run_.slot.page, lane), token = ptx::shfl(run_.slot.token, lane) + in_run;
    const u32 live = ptx::shfl(run_.live, lane) >> in_run;
    return {{page, token}, {T::kFeatures.two_tables ? ptx::shfl(run_.v_slot.page, lane) : page, token}, live};
  }

  // Eight lanes take 128 bytes of a key. Keys that are not live arrive as zeros: a P of 0 would not cancel a NaN.
  template <class Rows>
  FOVEAL_INLINE void copy(int first_lane, Rows& tile) const {
    const rules::Problem& p = block_.p;
    const int own = 4 * warp_in_group<T>() + ptx::lane() / 8, byte = ptx::lane() % 8 * 16;
    const char *k = nullptr, *v = nullptr;
    u32 live = 0;
    FOVEAL_UNROLL
    for (int key = 0; key < kTileKeys; key += 4 * T::kGroupWarps) {
      if (key % kRunKeys == 0) {
        const Place place = place_of(first_lane, key + own);
        live = place.live;
        k = block_.stored_row(place.slot, rules::Kv::kKey) + byte;
        v = block_.stored_row(place.v_slot, rules::Kv::kValue) + byte;
        if constexpr (T::kRecords) {
          const char* scales = rules::BlockRow::of(p, place.slot, block_.kv_head, rules::Kv::kKey).scales;
          if (byte / 4 < Cache<T>::kScaleBytes)
            ptx::cp_async_word(ptx::shared_address(&tile.scales[key + own][byte / 16]), scales + byte / 4, live & 1);
        }
      } else {
        live >>= 4 * T::kGroupWarps, k += 4 * T::kGroupWarps * p.k.token, v += 4 * T::kGroupWarps * p.v.token;
      }
      ptx::fence_operand(k), ptx::fence_operand(v);  // keeps the offsets of the panels as immediates
      copy_row<Keys<T>>(Keys<T>::moved(tile.k.address(own, byte), key, 0), k, byte, live & 1);
      if constexpr (!T::kFeatures.latent)
        copy_row<Values<T>>(Values<T>::moved(tile.v.address(own, byte), key, 0), v, byte, live & 1);
    }
  }

  // Two lanes take a unit's codes, and four lanes take the scales of a key's units in turn.
  FOVEAL_INLINE void copy(int first_lane, Nvfp4Tile<T>& tile) const {
    using Codes = typename Nvfp4Tile<T>::Codes;
    constexpr int kUnits = Nvfp4Tile<T>::kUnits, kKeyUnits = Nvfp4Tile<T>::kKeyUnits;
    const rules::Problem& p = block_.p;
    const int own = ptx::lane() / 8, byte = ptx::lane() % 8 * 16;
    // `copy_unit` takes this lane's key, the unit's address in a tensor like k or v, and whether to read it.
    const auto for_each_key = [&](int own_key, int step, int unit, rules::View k, rules::View v, int unit_bytes,
                                  auto copy_unit) {
      const bool is_v = unit >= kKeyUnits;
      const rules::View view = rules::View::either(is_v, v, k);
      const char* from = nullptr;
      u32 live = 0;
      FOVEAL_UNROLL
      for (int key = 0; key < kTileKeys; key += step) {
        if (key % kRunKeys == 0) {
          const Place place = place_of(first_lane, key + own_key);
          live = unit < kUnits ? place.live : 0;
          from = row_of(view, is_v ? place.v_slot.page : place.slot.page, place.slot.token, block_.kv_head) +
                 unit_bytes * (is_v ? unit - kKeyUnits : unit);
        } else {
          live >>= step, from += step * view.token;
        }
        copy_unit(key, from, live & 1);
      }
    };
    FOVEAL_UNROLL
    for (int first = 0; first < kUnits; first += 4) {
      for_each_key(own, 4, first + byte / 32, p.k, p.v, 32, [&](int key, const char* from, bool live) {
        ptx::cp_async_evict_first(Codes::moved(tile.codes.address(own, byte), key, 32 * first), from + byte % 32,
                                  live ? 16 : 0);
      });
      const int unit = first + ptx::lane() % 4;
      for_each_key(ptx::lane() / 4, 8, unit, p.k_blocks, p.v_blocks, 4, [&](int key, const char* from, bool live) {
        if (first + 4 <= kUnits || unit < kUnits)
          ptx::cp_async_word(ptx::shared_address(&tile.scales[unit][key + ptx::lane() / 4]), from, live);
      });
    }
  }

  template <class To>
  static void copy_row(u32 to, const char* from, int byte, bool live) {
    FOVEAL_UNROLL
    for (int panel = 0; panel < To::kPanels; ++panel) {
      const bool in_row = 128 * (panel + 1) <= To::kRowBytes || 128 * panel + byte < To::kRowBytes;
      // Other lists are likely to name the same key.
      (T::kListed ? ptx::cp_async : ptx::cp_async_evict_first)(to + To::offset(0, 128 * panel), from + 128 * panel,
                                                               live && in_row ? 16 : 0);
    }
  }

  const RowBlock<T>& block_;
  Run run_{};
  u32 contents_ = 0;  // two bits for each tile, the newest lowest
  u64 listed_ = 0;    // likewise, sixteen
  int faults_ = 0;
};

}  // namespace foveal::cuda::decode
