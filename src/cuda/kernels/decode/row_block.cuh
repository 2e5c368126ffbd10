// What a CTA serves: one KV head, and a block of the rows that read it.
#pragma once

#include "cuda/kernels/decode/traits.cuh"
#include "rules/quantize.h"
#include "rules/visibility.h"

namespace foveal::cuda::decoding {

// The problem, with what the variant says about it made plain to the compiler. A short decode is over in 4 us, of which
// every 40 instructions before the first copy cost 0.1: so the lengths load without a branch, and all at once.
FOVEAL_INLINE rules::Problem specialised(rules::Problem p) {
  const auto settle = [](rules::Indices& indices, bool present) {
    if (!present) indices.data = nullptr;
    ptx::assume(!present || indices.data != nullptr);
  };
  settle(p.q_offsets, kVariant.has_q_offsets);
  settle(p.kv_offsets, kVariant.has_kv_offsets);
  settle(p.kv_lengths, kVariant.has_kv_lengths);
  settle(p.q_lengths, kVariant.has_q_lengths);
  settle(p.cache_lengths, kVariant.has_cache_lengths);
  settle(p.left_padding, kVariant.has_left_padding);
  p.dim = kDim;
  p.v_dim = kValueDim;
  if (!kVariant.partial_rope) p.rope.first_channel = 0, p.rope_dim = kDim;
  if constexpr (kVariant.cheap_addresses) {
    for_each_stride(p, [](i64& stride) { stride = static_cast<u32>(stride); });
    p.page_table.page_shift &= 31;
  }
  return p;
}

// With unsigned indices and cheap addresses, each product is one instruction.
FOVEAL_INLINE char* row_of(const rules::View& view, u32 batch, u32 token, u32 head) {
  return view.row(batch, token, head);
}

// Field by field, which needs no branch.
FOVEAL_INLINE rules::View either(bool first, rules::View a, rules::View b) {
  return {first ? a.data : b.data, first ? a.batch : b.batch, first ? a.token : b.token, first ? a.head : b.head, 0};
}

struct Query {
  int token, head;
};

struct RowBlock {
  const DecodeParams& params;
  rules::Problem p;  // its scale includes k_scale
  int kv_head, first_row;
  float k_scale = 1, v_scale = 1;  // of the codes

  FOVEAL_INLINE explicit RowBlock(const DecodeParams& params)
      : params(params),
        p(specialised(params.problem)),
        kv_head(params.by_row_blocks.divide(ptx::cta(1))),
        first_row((ptx::cta(1) - kv_head * params.row_blocks) * kRows) {
    if constexpr (k8BitCache) {
      k_scale = rules::stored_scale(p, kv_head, rules::Kv::kKey);
      v_scale = rules::stored_scale(p, kv_head, rules::Kv::kValue);
      p.scale *= k_scale;
    }
  }

  // Of a KV head's columns, only this one writes to the cache, and blanks rows.
  bool leads() const { return first_row == 0; }

  int rows_of(int tokens) const { return min(tokens * p.group - first_row, kRows); }

  Query query(int row) const {
    const int token = params.by_group.divide(first_row + row);
    return {token, (kv_head - token) * p.group + first_row + row};
  }

  // rules::stored_row, with unsigned indices.
  FOVEAL_INLINE char* stored_row(rules::Slot slot, rules::Kv kv) const {
    const bool is_v = kv == rules::Kv::kValue;
    const rules::View pool = either(is_v, rules::pool_of(kFeatures, p, slot, rules::Kv::kValue),
                                    rules::pool_of(kFeatures, p, slot, rules::Kv::kKey));
    return row_of(pool, rules::page_in_pool(kFeatures, slot), slot.token, kv_head);
  }

  // Cheap enough to ask again, since the lengths stay in L1.
  FOVEAL_INLINE rules::Sequence sequence(int index) const { return rules::sequence_of(kFeatures, p, index); }

  bool attends(const rules::Sequence& s) const { return params.q_lens.contains(s.q_len) && rows_of(s.q_len) > 0; }
  bool needs_fill(const rules::Sequence& s) const {
    return params.q_lens.contains(s.q_len) && (s.rows > s.q_len || s.fault);
  }

  // The keys to read from memory. New ones come straight from the input, so no load waits for the append.
  Range stored_keys(const rules::Sequence& s) const {
    const Range live = rules::live_keys(kFeatures, p, s);
    return {live.begin, kAppends ? min(live.end, s.first_new_key()) : live.end};
  }
};

}  // namespace foveal::cuda::decoding
