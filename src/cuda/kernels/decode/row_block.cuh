// What a CTA serves: one KV head, and a block of the rows that read it.
#pragma once

#include "cuda/kernels/decode/traits.cuh"
#include "rules/cache_format.h"
#include "rules/key_list.h"

namespace foveal::cuda::decode {

// The problem, with the variant's constants written into it. A short decode takes 4 us, and every 40 instructions
// before the first copy add 0.1 us. So the lengths load without a branch, and all at once.
template <class T>
FOVEAL_INLINE rules::Problem specialised(rules::Problem p) {
  const auto specialise = [](rules::Indices& indices, bool present) {
    if (!present) indices.data = nullptr;
    ptx::assume(!present || indices.data != nullptr);
  };
  specialise(p.q_offsets, T::kVariant.has_q_offsets);
  specialise(p.kv_offsets, T::kVariant.has_kv_offsets);
  specialise(p.kv_lengths, T::kVariant.has_kv_lengths);
  specialise(p.q_lengths, T::kVariant.has_q_lengths);
  specialise(p.cache_lengths, T::kVariant.has_cache_lengths);
  specialise(p.left_padding, T::kVariant.has_left_padding);
  p.dim = T::kDim;
  p.v_dim = T::kValueDim;
  if (!T::kVariant.partial_rope) p.rope.first_channel = 0, p.rope_dim = T::kDim;
  if constexpr (T::kVariant.cheap_addresses) {
    for_each_stride(p, [](i64& stride) { stride = static_cast<u32>(stride); });
    p.page_table.page_shift &= 31;
  }
  return p;
}

// With unsigned indices and cheap addresses, each product is one instruction.
FOVEAL_INLINE char* row_of(const rules::View& view, u32 batch, u32 token, u32 head) {
  return view.row(batch, token, head);
}

template <class T>
struct RowBlock {
  const Params& params;
  rules::Problem p;  // its scale includes k_scale
  int kv_head, first_row, most_rows = T::kRows;
  int token = 0;           // with a key list
  float k_scale, v_scale;  // of the cache

  FOVEAL_INLINE explicit RowBlock(const Params& params)
      : params(params),
        p(specialised<T>(params.problem)),
        kv_head(params.by_row_blocks.divide(ptx::cta(1))),
        first_row((ptx::cta(1) - kv_head * params.row_blocks) * T::kRows),
        k_scale(Cache<T>::scale(p, kv_head, rules::Kv::kKey)),
        v_scale(Cache<T>::scale(p, kv_head, rules::Kv::kValue)) {
    p.scale *= k_scale;
    if constexpr (T::kListed) {
      const int index = first_row / T::kRows;
      token = params.by_token_blocks.divide(index);
      const int first_head = (index - token * params.token_blocks) * T::kRows;
      first_row = token * p.group + first_head, most_rows = min(p.group - first_head, T::kRows);
    }
  }

  // Of a KV head's row blocks, only the first writes to the cache, and fills rows that have no query.
  bool leads() const { return first_row == 0; }

  int rows_of(int tokens) const { return min(tokens * p.group - first_row, most_rows); }

  Query query(int row) const {
    return RowMap<Packing::kBoth>{{0, kv_head * p.group}, first_row, p.group, params.by_group}.at(row);
  }

  // rules::stored_row, with unsigned indices.
  FOVEAL_INLINE char* stored_row(rules::Slot slot, rules::Kv kv) const {
    const bool is_v = kv == rules::Kv::kValue;
    const rules::View pool = rules::View::either(is_v, rules::pool_of(T::kFeatures, p, slot, rules::Kv::kValue),
                                                 rules::pool_of(T::kFeatures, p, slot, rules::Kv::kKey));
    return row_of(pool, rules::page_in_pool(T::kFeatures, slot), slot.token, kv_head);
  }

  // Cheap enough to ask again, since the lengths stay in L1.
  FOVEAL_INLINE rules::Sequence sequence(int index) const { return rules::sequence_of(T::kFeatures, p, index); }

  bool attends(const rules::Sequence& s) const { return params.q_lens.contains(s.q_len) && rows_of(s.q_len) > 0; }
  bool needs_fill(const rules::Sequence& s) const {
    return params.q_lens.contains(s.q_len) && (s.rows > s.q_len || s.fault);
  }

  FOVEAL_INLINE rules::KeyList list(const rules::Sequence& s) const {
    return {T::kFeatures, p, s, kv_head * p.group, token};
  }

  // Of the cache's scales and the list's count.
  FOVEAL_INLINE int fault_of(const rules::Sequence& s) const {
    const bool has_scales = Cache<T>::is_valid(k_scale) && Cache<T>::is_valid(v_scale);
    return (has_scales ? 0 : rules::kBadScale) | (T::kListed && list(s).has_bad_count() ? rules::kBadLength : 0);
  }

  // The keys to read from memory, or the places of the list. New ones come straight from the input, so no load waits
  // for the append.
  Range stored_keys(const rules::Sequence& s) const {
    if constexpr (T::kListed) return {0, attends(s) ? list(s).places() : 0};
    const Range live = rules::live_keys(T::kFeatures, p, s);
    return {live.begin, T::kAppends ? min(live.end, s.first_new_key()) : live.end};
  }
};

}  // namespace foveal::cuda::decode
