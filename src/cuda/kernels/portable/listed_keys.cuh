// The key source of a call with a key list. Its tiles are tiles of the list's places.
#pragma once

#include "cuda/device/key_source.cuh"
#include "cuda/kernels/portable/scheduler.cuh"
#include "rules/key_list.h"

namespace foveal::cuda::portable {

// Where one thread's key of a tile is stored, and which of the rows that the thread copies have a key.
struct FoundKey {
  rules::Slot key, value;
  PresentPasses present;
};

template <class T>
class ListedKeys {
 public:
  // In shared memory: the key at each place of the stages' tiles.
  using Table = int[T::kFeatures.listed() ? T::kStages * T::kTileKeys : 1];

  FOVEAL_INLINE ListedKeys(const rules::Problem& p, const WorkTile<T>& work, Table& table)
      : p_(p),
        sequence_(work.sequence),
        list_(T::kFeatures, p, work.sequence, work.heads.begin, work.tokens.begin),
        table_(table),
        fault_(list_.has_bad_count() ? rules::kBadLength : 0) {}

  FOVEAL_INLINE Range places() const { return {0, list_.places()}; }

  // Blocks are whole tiles, so no tile has keys of both kinds.
  FOVEAL_INLINE bool is_pooled(KeyTile tile) const {
    static_assert(rules::kSolBlock % T::kTileKeys == 0);
    return list_.holds_pooled_key(tile.index * T::kTileKeys);
  }

  // The whole CTA calls this. Only listed pages are checked, so that time follows the entries.
  FOVEAL_INLINE FoundKey find(KeyTile tile) {
    const int row = ScatteredRows<T>::row_to_find(), place = tile.index * T::kTileKeys + row;
    int key = row < T::kTileKeys && place < list_.places() ? list_.key_at(place, fault_) : rules::KeyList::kNoKey;
    const auto slot_of = [&](rules::Kv kv) {
      if (key == rules::KeyList::kNoKey) return rules::Slot{};
      if (rules::is_pooled(T::kFeatures, key)) return rules::Slot{sequence_.index, key - rules::kFirstPooledKey};
      const rules::Slot slot = rules::slot_of(T::kFeatures, p_, sequence_, key, kv);
      if (rules::exists(T::kFeatures, p_, slot)) return slot;
      fault_ |= rules::kBadPage;
      key = rules::KeyList::kNoKey;
      return rules::Slot{};
    };
    const rules::Slot of_key = slot_of(rules::Kv::kKey);
    const rules::Slot of_value = T::kFeatures.two_tables ? slot_of(rules::Kv::kValue) : of_key;
    if (row < T::kTileKeys) table_[first_of(tile) + row] = key;
    return {of_key, of_value, PresentPasses::vote(key != rules::KeyList::kNoKey)};
  }

  // These two need a barrier after `find`.
  FOVEAL_INLINE const int* keys_of(KeyTile tile) const { return table_ + first_of(tile); }
  FOVEAL_INLINE bool has_keys(KeyTile tile) const {
    bool has_key = false;
    FOVEAL_UNROLL
    for (int first = 0; first < T::kTileKeys; first += 32) {
      has_key |= keys_of(tile)[(first + ptx::lane()) % T::kTileKeys] != rules::KeyList::kNoKey;
    }
    return ptx::vote_any(has_key);
  }

  // The whole CTA calls this, after its last tile. Returns whether any thread had a fault to report.
  FOVEAL_INLINE bool report_faults() const {
    if (fault_ != 0) report(p_, fault_);
    return ptx::syncthreads_or(fault_ != 0);
  }

 private:
  FOVEAL_INLINE static int first_of(KeyTile tile) { return u32(tile.index) % T::kStages * T::kTileKeys; }

  const rules::Problem& p_;
  const rules::Sequence& sequence_;
  rules::KeyList list_;
  Table& table_;
  int fault_;
};

}  // namespace foveal::cuda::portable
