// Where a key and its value are stored. Dense, packed, linear, paged and cyclic storage differ only here.
#pragma once

#include "rules/sequence.h"

namespace foveal::rules {

enum class Kv { kKey, kValue };

// The first two indices of Problem::k or Problem::v. Ask `exists` before touching it.
struct Slot {
  static constexpr int kNoBeam = -1;  // as the token

  int page, token;
};

FOVEAL_INLINE int page_index(const PageTable& table, int place) {
  return table.page_shift >= 0 ? place >> table.page_shift : quotient(place, table.page_size);
}

// A sequence's slots are its *places*, which are below kv_rows.
FOVEAL_INLINE Slot slot_of(const Features& f, const Problem& p, int sequence, int kv_start, int place,
                           Kv kv = Kv::kKey) {
  if (!f.paged) return {sequence, kv_start + place};
  const PageTable& table = p.page_table;
  if (f.borrows_pages) sequence = p.table_rows[sequence];
  const int index = page_index(table, place);
  const int page = f.two_tables && kv == Kv::kValue
                       ? p.cache.v_table[sequence * p.cache.v_sequence_stride + index * p.cache.v_entry_stride]
                       : table.data[sequence * table.sequence_stride + index * table.entry_stride];
  return {page, place - index * table.page_size};
}

// Left padding has no place in a ring: it counts as the first token.
FOVEAL_INLINE int place_of(const Features& f, const Problem& p, const Sequence& s, int index) {
  if (!f.cyclic) return index;
  const int position = max(index - s.keys.begin, 0), past_sinks = position - p.pattern.sink_tokens;
  return past_sinks < 0 ? position : p.cache.ring_start + int(u32(past_sinks) % u32(p.cache.ring_size));
}

// Where a key below s.keys.end is read. In a ring that the call wraps around, new tokens must be read from new_k.
FOVEAL_INLINE Slot slot_of(const Features& f, const Problem& p, const Sequence& s, int key, Kv kv = Kv::kKey) {
  if (f.staged) return {s.index, s.kv_start + key};
  if (f.lists_slots()) {
    const int page = page_index(p.page_table, key);
    return {page, key - page * p.page_table.page_size};
  }
  const int index = s.index_of(f, key), place = place_of(f, p, s, index);
  int holder = s.index;
  if (f.beams && !(p.new_k.data && index >= s.first_new_index())) {
    const int request = quotient(s.index, p.cache.beam_width), first = request * p.cache.beam_width;
    const bool in_prompt = p.cache.prompt_lengths && index - s.keys.begin < p.cache.prompt_lengths[s.index];
    const int beam =
        in_prompt ? 0 : *reinterpret_cast<const int*>(p.cache.indirection.row(request, place, s.index - first));
    if (u32(beam) >= u32(p.cache.beam_width)) return {0, Slot::kNoBeam};
    holder = first + beam;
  }
  return slot_of(f, p, holder, s.kv_start, place, kv);
}

// A ring stores no padding, and no token that a later one of the same call overwrites.
FOVEAL_INLINE bool is_stored(const Features& f, const Problem& p, const Sequence& s, int token) {
  if (f.by_slots) return p.cache.slots[token] >= 0;
  if (!f.cyclic) return true;
  const int position = s.first_new_index() + token - s.keys.begin;
  return position >= 0 && (position < p.pattern.sink_tokens || s.new_len - token <= p.cache.ring_size);
}

// A slot past the pool's end gets the first page that does not exist.
FOVEAL_INLINE Slot given_slot(const Problem& p, int token) {
  const PageTable& table = p.page_table;
  const i64 slot = p.cache.slots[token];
  const i64 page = table.page_shift >= 0 ? slot >> table.page_shift : slot / table.page_size;
  return {int(min<i64>(page, table.pages)), int(slot - page * table.page_size)};
}

// Where a new token is written, if it is_stored.
FOVEAL_INLINE Slot new_slot_of(const Features& f, const Problem& p, const Sequence& s, int token, Kv kv = Kv::kKey) {
  if (f.by_slots) return given_slot(p, token);
  return slot_of(f, p, s.index, 0, place_of(f, p, s, s.first_new_index() + token), kv);
}

FOVEAL_INLINE bool in_second_pool(const Features& f, Slot slot) { return f.two_pools && slot.page < 0; }
FOVEAL_INLINE int page_in_pool(const Features& f, Slot slot) {
  return f.two_pools ? slot.page & 0x7fffffff : slot.page;
}

FOVEAL_INLINE bool exists(const Features& f, const Problem& p, Slot slot) {
  if (f.beams && slot.token == Slot::kNoBeam) return false;
  const int pages = in_second_pool(f, slot) ? p.cache.second_pages : p.page_table.pages;
  return !f.paged || u32(page_in_pool(f, slot)) < u32(pages);
}

// Why a slot does not exist.
FOVEAL_INLINE int fault_of(const Features& f, Slot slot) {
  return f.beams && slot.token == Slot::kNoBeam ? kBadBeam : kBadPage;
}

FOVEAL_INLINE View pool_of(const Features& f, const Problem& p, Slot slot, Kv kv) {
  View view = kv == Kv::kKey ? p.k : p.v;
  if (in_second_pool(f, slot)) view.data = kv == Kv::kKey ? p.cache.second_k : p.cache.second_v;
  return view;
}

FOVEAL_INLINE char* stored_row(const Features& f, const Problem& p, Slot slot, int kv_head, Kv kv) {
  return pool_of(f, p, slot, kv).row(page_in_pool(f, slot), slot.token, kv_head);
}

// How many places, from this slot on, lie one token stride apart.
FOVEAL_INLINE int run_from(const Features& f, const Problem& p, Slot slot) {
  return f.paged ? p.page_table.page_size - slot.token : kMaxTokens;
}

// The same for the keys from `key`, which lies in that slot.
FOVEAL_INLINE int run_from(const Features& f, const Problem& p, const Sequence& s, int key, Slot slot) {
  if (f.staged) return kMaxTokens;
  if (f.beams) return 1;
  const int run = run_from(f, p, slot);
  if (f.sink_tokens && key < s.sink_end) return min(run, s.sink_end - key);
  return f.cyclic ? min(run, p.cache.ring_start + p.cache.ring_size - place_of(f, p, s, s.index_of(f, key))) : run;
}

}  // namespace foveal::rules
