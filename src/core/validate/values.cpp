// The checks that read host memory. The rules find a fault, and this file finds the value to blame.
#include "core/validate.h"

#include "core/errors.h"
#include "rules/address.h"
#include "rules/cache_format.h"
#include "rules/inputs.h"
#include "rules/key_list.h"
#include "rules/rope.h"
#include "rules/visibility.h"

namespace foveal::core {
namespace {

using rules::Kv;
using rules::Problem;
using rules::Sequence;

i64 packed_length(const char* name, rules::Indices offsets, int index, const char* tensor, int rows) {
  int fault = 0;
  const Range tokens = rules::packed_tokens(offsets, index, rows, fault);
  if (fault != 0) {
    refuse(name, "[", index, "] is ", offsets[index], " and ", name, "[", index + 1, "] is ", offsets[index + 1],
           "; offsets must not fall, and must lie from 0 to ", rows, ", the rows of ", tensor);
  }
  return tokens.size();
}

void check_length(const char* name, int index, i64 length, const char* unit, Limit limit) {
  if (length < 0 || length > limit.tokens) {
    refuse(name, " gives sequence ", index, " a length of ", length, "; ", limit.source, " allows from 0 to ",
           limit.tokens, " ", unit);
  }
}

i64 checked_q_len(const Problem& p, int index, Limit limit) {
  const i64 length = p.q_offsets   ? packed_length("q_offsets", p.q_offsets, index, "q", p.q_rows)
                     : p.q_lengths ? p.q_lengths[index]
                                   : p.q_rows;
  check_length(p.q_offsets ? "q_offsets" : p.q_lengths ? "q_lengths" : "q", index, length, "queries", limit);
  return length;
}

// A sequence's length in the call's own k, which has `rows` rows.
i64 checked_k_len(const Call& call, const Problem& p, int index, int rows, Limit limit) {
  const char* name = p.kv_lengths ? "kv_lengths" : call.options.sequences.kv_offsets ? "kv_offsets" : "q_offsets";
  const i64 length = p.kv_offsets   ? packed_length(name, p.kv_offsets, index, "k", rows)
                     : p.kv_lengths ? p.kv_lengths[index]
                                    : rows;
  check_length(name, index, length, "keys", limit);
  return length;
}

void check_cached_length(const Problem& p, int index, i64 new_len, Limit limit) {
  const i64 stored = p.cache_lengths[index], added = p.lengths_include_new ? 0 : new_len;
  if (stored < 0) refuse("cache.lengths[", index, "] is ", stored, "; it must be at least 0");
  if (stored + added > limit.tokens) {
    refuse("cache.lengths[", index, "] is ", stored, ", and the call adds ", added, "; ", limit.source,
           " allows at most ", limit.tokens, " keys");
  }
  if (p.new_k.data != nullptr && stored + added < new_len) {
    refuse("cache.lengths[", index, "] is ", stored, "; with lengths_include_new it must be at least ", new_len,
           ", the count of new tokens");
  }
  const int padding = p.left_padding ? p.left_padding[index] : 0, most = p.features.cyclic ? kMaxTokens : p.kv_rows;
  if (padding < 0 || padding > most) {
    refuse("cache.left_padding[", index, "] is ", padding, "; it must be from 0 to ", most,
           p.features.cyclic ? "" : ", the capacity of the cache");
  }
}

void check_lengths(const Call& call, const Sizes& sizes, const Problem& p, int index) {
  const i64 q_len = checked_q_len(p, index, query_limit(call, sizes));
  if (call.cache == nullptr) {
    checked_k_len(call, p, index, p.kv_rows, key_limit(call, sizes));
  } else {
    const int rows = p.cache.new_rows;
    const i64 new_len = p.features.own_new_len ? checked_k_len(call, p, index, rows, {rows, "the shape of k"}) : q_len;
    check_cached_length(p, index, new_len, key_limit(call, sizes));
  }
  if (p.features.prefix && p.pattern.prefix_lengths[index] < 0) {
    refuse("prefix_lengths[", index, "] is ", p.pattern.prefix_lengths[index], "; it must be at least 0");
  }
  if (const rules::Indices& first = p.pattern.first_bit_rows;
      first && (first[index] < 0 || first[index] + q_len > p.pattern.bit_rows)) {
    refuse("bit_mask.first_rows[", index, "] is ", first[index], "; it must be from 0 to ", p.pattern.bit_rows - q_len,
           ", for the sequence's ", q_len, " queries to lie within bit_mask.words");
  }
}

// A sequence with good lengths, as it would be if the ring and every table were long enough.
Sequence unbounded_sequence(Problem p, int index) {
  p.cache.ring_size = p.rope_positions = p.inputs.logn_positions = p.bias.table_rows = p.bias.table_keys = kMaxTokens;
  return rules::sequence_of(p.features, p, index);
}

const char* rope_name(const Problem& p) { return p.rope_cos.data ? "rope.cos" : "rope.table"; }

[[noreturn, gnu::cold]] void refuse_short_table(const Problem& p, const Sequence& s) {
  const rules::Features f = p.features;
  const int keys = s.keys.size() + (f.shift ? 0 : s.skipped);
  const int aligned_queries = p.top_left ? s.q_len - s.keys.begin : keys;
  const int queries = p.cache_lengths ? keys : aligned_queries;
  const auto check = [&](const char* name, int held, const char* unit, int needed) {
    if (held >= needed) return;
    refuse(name, " has ", held, " ", unit, "; it must have at least ", needed, " for sequence ", s.index);
  };
  if (f.rope != rules::RopeStyle::kNone && !f.own_positions) {
    check(rope_name(p), p.rope_positions, "positions", max(keys, queries));
  }
  if (f.logn) check("logn", p.inputs.logn_positions, "positions", queries);
  refuse("relative_bias.table has ", p.bias.table_rows, " query and ", p.bias.table_keys,
         " key positions; it must have at least ", aligned_queries, " and ", keys, " for sequence ", s.index);
}

// The rules have found a fault in this sequence. Finds the value to blame.
[[noreturn, gnu::cold]] void refuse_sequence(const Call& call, const Sizes& sizes, const Problem& p, int index) {
  check_lengths(call, sizes, p, index);
  const Sequence s = unbounded_sequence(p, index);
  if (p.features.cyclic && rules::has_lost_tokens(p.features, p, s)) {
    refuse("cache.lengths[", index, "] is ", p.cache_lengths[index], ", and a ring of ", p.cache.ring_size,
           " slots has overwritten tokens that the first query sees; use a larger ring, or a window or chunk that fits "
           "it");
  }
  refuse_short_table(p, s);
}

[[noreturn, gnu::cold]] void refuse_slot(const Problem& p, const Sequence& s, int index, rules::Slot slot, Kv kv) {
  const rules::Features f = p.features;
  const int place = rules::place_of(f, p, s, index);
  if (rules::fault_of(f, slot) == rules::kBadBeam) {
    const int width = p.cache.beam_width, request = s.index / width, beam = s.index % width;
    refuse("cache.beams.indirection[", request, ", ", beam, ", ", place, "] is ",
           *reinterpret_cast<const int*>(p.cache.indirection.row(request, place, beam)), "; it must be from 0 to ",
           width - 1);
  }
  const char* table = f.two_tables && kv == Kv::kValue ? "cache.v_page_table[" : "cache.page_table[";
  const std::string row = f.beams ? join("a beam of request ", s.index / p.cache.beam_width) : join(s.index);
  refuse(table, row, ", ", rules::page_index(p.page_table, place), "] is ", slot.page,
         "; it must be at least 0 and below ", p.page_table.pages, ", the pages of cache.k",
         f.two_pools
             ? join(", or have bit 31 set and the rest below ", p.cache.second_pages, ", those of cache.second_k")
             : "");
}

Range used_keys(const Problem& p, const Sequence& s) {
  return s.q_len > 0 ? rules::live_keys(p.features, p, s) : Range{0, 0};
}

void check_read_slots(const Problem& p, const Sequence& s, Range keys, Kv kv) {
  const rules::Features& f = p.features;
  for (int key = keys.begin; key < keys.end;) {
    const rules::Slot slot = rules::slot_of(f, p, s, key, kv);
    if (!rules::exists(f, p, slot)) refuse_slot(p, s, s.index_of(f, key), slot, kv);
    key += rules::run_from(f, p, s, key, slot);
  }
}

void check_list(const Problem& p, const Sequence& s, int head, int row) {
  const rules::Features& f = p.features;
  const rules::KeyList list(f, p, s, head, row);
  const auto whose = [&] { return join(" query ", row, " of head ", head, " in sequence ", s.index); };
  if (list.has_bad_count()) {
    refuse("key_list.counts gives", whose(), " a count of ", list.count(), "; it must be from 0 to ", p.list.width,
           ", the entries of a list");
  }
  const bool reads_tables = (f.paged || f.beams) && !f.lists_slots();
  for (int n = 0; n < list.count(); ++n) {
    const int entry = list.entry(n);
    if (list.is_bad(entry)) {
      refuse("key_list.indices gives", whose(), " the entry ", entry, "; it must be below ",
             ceil_div<i64>(p.list.key_end, p.list.keys), ", since there are ", p.list.key_end,
             f.lists_slots()   ? " slots in cache.k"
             : p.cache_lengths ? " slots for a sequence"
                               : " rows of k",
             ", or negative to show no key");
    }
    if (reads_tables) check_read_slots(p, s, list.keys_of(entry), Kv::kKey);
    if (f.two_tables) check_read_slots(p, s, list.keys_of(entry), Kv::kValue);
  }
}

void check_lists(const Problem& p, const Sequence& s) {
  for (int row = 0; row < s.q_len; row += p.list.rows) {
    for (int head = 0; head < p.heads; head += p.list.heads) check_list(p, s, head, row);
  }
}

// The slots that the call writes, and those that it reads with no key list.
void check_slots(const Problem& p, const Sequence& s, Kv kv) {
  const rules::Features f = p.features;
  if (!f.listed()) check_read_slots(p, s, used_keys(p, s), kv);
  if (p.new_k.data == nullptr) return;
  for (int token = 0; token < s.new_len; ++token) {
    if (!rules::is_stored(f, p, s, token)) continue;
    const rules::Slot slot = rules::new_slot_of(f, p, s, token, kv);
    if (!rules::exists(f, p, slot)) refuse_slot(p, s, s.first_new_index() + token, slot, kv);
  }
}

void check_depths(const Problem& p, const Sequence& s) {
  for (int row = 0; row < s.q_len; ++row) {
    if (rules::depth_of(p.features, p, s, row) >= 0) continue;
    refuse("tree.depths gives query ", row, " of sequence ", s.index, " a depth of ",
           p.pattern.depths.at(s.index, s.q_start + row), "; it must be from 0 to ", s.q_len - 1);
  }
}

void check_axes(const Problem& p) {
  for (int pair = 0; pair < p.rope_dim / 2; ++pair) {
    const int axis = p.rope.axes[pair];
    if (axis >= 0 && axis < p.rope.axis_count) continue;
    refuse("rope.axes[", pair, "] is ", axis, "; it must be at least 0 and below ", p.rope.axis_count,
           ", the axes of positions");
  }
}

void check_rope_rows(const Problem& p, const Sequence& s, int position, int token) {
  const rules::RopeRules& rope = p.rope;
  for (int pair = 0; pair < (rope.axes ? p.rope_dim / 2 : 1); ++pair) {
    if (rules::rope_row(p.features, p, s, position, token, pair) >= 0) continue;
    const bool listed = rope.positions.data != nullptr;
    const int given =
        listed ? rope.positions.at(s.index, s.q_start + token, rope.axes ? rope.axes[pair] : 0) : position;
    refuse(listed ? "positions gives token " : "token ", token, " of sequence ", s.index, listed ? "" : " has",
           " the position ", given,
           rope.offsets ? join(", to which position_offsets adds ", rope.offsets[s.index]) : "", "; ", rope_name(p),
           " has the positions from 0 to ", p.rope_positions - 1);
  }
}

// Checks the RoPE position of every token that the call rotates.
void check_positions(const Problem& p, const Sequence& s) {
  const rules::Features f = p.features;
  for (int row = 0; row < s.q_len; ++row) check_rope_rows(p, s, rules::query_position(f, p, s, row), row);
  if (!p.cache_lengths || f.shift) {
    const Range live = used_keys(p, s);
    for (int key = live.begin; key < live.end; ++key) {
      check_rope_rows(p, s, rules::key_position(f, p, s, key), s.index_of(f, key));
    }
  } else if (f.own_new_len) {
    for (int token = 0; token < s.new_len; ++token) {
      check_rope_rows(p, s, rules::new_key_position(f, p, s, token), token);
    }
  }
}

void check_stored_scales(const Problem& p, const char* name, Kv kv) {
  for (int head = 0; head < p.kv_heads; ++head) {
    const float scale = rules::stored_scale(p, head, kv);
    if (!rules::is_stored_scale(scale)) {
      refuse(name, " is ", scale, " for head ", head, "; it must be positive, from 2^-120 to 2^120");
    }
  }
}

void check_input_scales(const Problem& p, const char* name, const rules::View& scales, int heads) {
  for (int index = 0; index < p.batch; ++index) {
    for (int head = 0; head < heads; ++head) {
      const float scale = rules::scale_of(scales, index, head);
      if (!rules::is_input_scale(scale))
        refuse(name, " is ", scale, " for sequence ", index, " and head ", head, "; it must be finite and at least 0");
    }
  }
}

void check_scales(const Problem& p) {
  if (p.features.stored != rules::Element::kNone) {
    check_stored_scales(p, "cache.k_scale", Kv::kKey);
    check_stored_scales(p, "cache.v_scale", Kv::kValue);
  } else if (p.features.input != rules::Element::kNone) {
    check_input_scales(p, "qkv_scales.q", p.scales.q, p.scales.q_by_kv_head ? p.kv_heads : p.heads);
    check_input_scales(p, "qkv_scales.k", p.scales.k, p.kv_heads);
    check_input_scales(p, "qkv_scales.v", p.scales.v, p.kv_heads);
  }
}

}  // namespace

void check_fixed_lengths(const Problem& p) {
  if (p.features.ragged) return;
  const Sequence s = rules::sequence_of(p.features, p, 0);
  if (!rules::fits_tables(p.features, p, s)) refuse_short_table(p, s);
}

void check_write_values(const Problem& p) {
  check_scales(p);
  for (int token = 0; token < p.cache.new_rows; ++token) {
    if (p.cache.slots[token] < 0 || rules::exists(p.features, p, rules::given_slot(p, token))) continue;
    refuse("slots[", token, "] is ", p.cache.slots[token], "; it must be below ",
           i64{p.page_table.pages} * p.page_table.page_size, ", the slots of cache.k, or negative to store nothing");
  }
}

void check_values(const Call& call, const Sizes& sizes, const Problem& p) {
  const rules::Features f = p.features;
  check_scales(p);
  if (!f.ragged && !f.own_positions && !f.tree && !f.listed()) return;
  if (p.rope.axes) check_axes(p);
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s = rules::sequence_of(f, p, index);
    if (s.fault != 0) refuse_sequence(call, sizes, p, index);
    if (f.tree) check_depths(p, s);
    if (f.own_positions) check_positions(p, s);
    if (call.options.mask.key_list.indices) check_lists(p, s);
    if (f.paged || f.beams) check_slots(p, s, Kv::kKey);
    if (f.two_tables) check_slots(p, s, Kv::kValue);
  }
}

}  // namespace foveal::core
