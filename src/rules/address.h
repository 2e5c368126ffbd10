// Where a key and its value are stored. Dense, packed, linear and paged storage differ only here.
#pragma once

#include "rules/sequence.h"

namespace foveal::rules {

// The first two indices of Problem::k and Problem::v.
struct Slot {
  int page, token;
};

FOVEAL_INLINE int page_index(const PageTable& table, int key) {
  return table.page_shift >= 0 ? key >> table.page_shift : int(u32(key) / u32(table.page_size));
}

// The key must be below kv_rows. The page may not exist: ask `exists` before touching it.
FOVEAL_INLINE Slot slot_of(Features f, const Problem& p, int sequence, int kv_start, int key) {
  if (!f.paged) return {sequence, kv_start + key};
  const PageTable& table = p.page_table;
  const int index = page_index(table, key);
  return {table.data[sequence * table.sequence_stride + index * table.entry_stride], key - index * table.page_size};
}
FOVEAL_INLINE Slot slot_of(Features f, const Problem& p, const Sequence& s, int key) {
  return slot_of(f, p, s.index, s.kv_start, key);
}

FOVEAL_INLINE bool exists(Features f, const Problem& p, Slot slot) {
  return !f.paged || u32(slot.page) < u32(p.page_table.pages);
}

// How many keys, from this slot on, lie one token stride apart.
FOVEAL_INLINE int run_from(Features f, const Problem& p, Slot slot) {
  return f.paged ? p.page_table.page_size - slot.token : kMaxTokens;
}

}  // namespace foveal::rules
