#include "core/values.h"

#include "core/errors.h"
#include "core/lower.h"
#include "rules/address.h"
#include "rules/visibility.h"

namespace foveal::core {
namespace {

using rules::Problem;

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

void check_cached_length(const Call& call, const Problem& p, int index, i64 q_len) {
  const i64 stored = p.cache_lengths[index], added = p.lengths_include_new ? 0 : q_len;
  const Limit limit = key_limit(call, p.kv_rows);
  if (stored < 0) refuse("cache.lengths[", index, "] is ", stored, "; it must be at least 0");
  if (stored + added > limit.tokens) {
    refuse("cache.lengths[", index, "] is ", stored, ", and the call adds ", added, "; ", limit.source,
           " allows at most ", limit.tokens, " keys");
  }
  if (p.new_k.data != nullptr && stored + added < q_len) {
    refuse("cache.lengths[", index, "] is ", stored, "; with lengths_include_new it must be at least ", q_len,
           ", the count of new tokens");
  }
}

// The rules have found a fault in this sequence. Finds the value to blame.
[[noreturn, gnu::cold]] void refuse_sequence(const Call& call, const Problem& p, int index) {
  const i64 q_len = p.q_offsets   ? packed_length("q_offsets", p.q_offsets, index, "q", p.q_rows)
                    : p.q_lengths ? p.q_lengths[index]
                                  : p.q_rows;
  check_length(p.q_offsets ? "q_offsets" : "q_lengths", index, q_len, "queries", query_limit(call, p.q_rows));

  if (call.cache == nullptr) {
    const char* name = call.options.sequences.kv_offsets ? "kv_offsets" : "q_offsets";
    const i64 kv_len = packed_length(name, p.kv_offsets, index, "k", p.kv_rows);
    const Limit limit = key_limit(call, p.kv_rows);
    refuse(name, " gives sequence ", index, " a length of ", kv_len, "; ", limit.source, " allows from 0 to ",
           limit.tokens, " keys");
  }

  check_cached_length(call, p, index, q_len);
  const int padding = p.left_padding ? p.left_padding[index] : 0;
  if (padding < 0 || padding > p.kv_rows) {
    refuse("cache.left_padding[", index, "] is ", padding, "; it must be from 0 to ", p.kv_rows,
           ", the capacity of the cache");
  }
  const i64 positions = p.cache_lengths[index] + (p.lengths_include_new ? 0 : q_len) - padding;
  refuse("rope.table has ", p.rope_positions, " positions; it must have at least ", positions, " for sequence ", index);
}

void check_pages(const Problem& p, const rules::Sequence& s, Range keys) {
  for (int key = keys.begin; key < keys.end;) {
    const rules::Slot slot = rules::slot_of(p.features, p, s, key);
    if (!rules::exists(p.features, p, slot)) {
      refuse("cache.page_table[", s.index, ", ", rules::page_index(p.page_table, key), "] is ", slot.page,
             "; it must be at least 0 and below ", p.page_table.pages, ", the pages of cache.k");
    }
    key += rules::run_from(p.features, p, slot);
  }
}

}  // namespace

void check_values(const Call& call, const Problem& p) {
  if (!p.features.ragged) return;
  for (int index = 0; index < p.batch; ++index) {
    const rules::Sequence s = rules::sequence_of(p.features, p, index);
    if (s.fault != 0) refuse_sequence(call, p, index);
    if (!p.features.paged || s.q_len == 0) continue;
    check_pages(p, s, rules::live_keys(p.features, p, s));
    if (p.new_k.data != nullptr) check_pages(p, s, {s.first_new_key(), s.keys.end});
  }
}

}  // namespace foveal::core
