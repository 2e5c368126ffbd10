// What a CTA serves: one KV head, and a block of the rows that read it.
#pragma once

#include "cuda/kernels/decode/layout.cuh"
#include "rules/visibility.h"

namespace foveal::cuda::decoding {

struct Query {
  int token, head;
};

struct Column {
  const DecodeParams& params;
  const rules::Problem& p;
  int kv_head, first_row;

  explicit Column(const DecodeParams& params)
      : params(params),
        p(params.problem),
        kv_head(params.by_row_blocks.divide(ptx::cta(1))),
        first_row((ptx::cta(1) - kv_head * params.row_blocks) * kRows) {}

  // Of a KV head's columns, only this one writes to the cache, and blanks rows.
  bool leads() const { return first_row == 0; }

  int rows_of(int tokens) const { return min(tokens * p.group - first_row, kRows); }

  Query query(int row) const {
    const int token = params.by_group.divide(first_row + row);
    return {token, (kv_head - token) * p.group + first_row + row};
  }

  // Cheap enough to ask again, since the lengths stay in L1. Nothing can start until the first answer is there, so the
  // tests for absent tensors are compiled away.
  FOVEAL_INLINE rules::Sequence sequence(int index) const {
    if constexpr (kVariant.plain_lengths && kFeatures.ragged) {
      if (p.q_offsets || p.q_lengths || p.left_padding || !p.cache_lengths) __builtin_unreachable();
    }
    return rules::sequence_of(kFeatures, p, index);
  }

  bool attends(const rules::Sequence& s) const { return params.q_lens.contains(s.q_len) && rows_of(s.q_len) > 0; }
  bool blanks(const rules::Sequence& s) const {
    return params.q_lens.contains(s.q_len) && (s.rows > s.q_len || s.fault);
  }

  // The keys to read from memory. New ones come straight from the input, so no load waits for the append.
  Range stored_keys(const rules::Sequence& s) const {
    const Range live = rules::live_keys(kFeatures, p, s);
    return {live.begin, kVariant.appends ? min(live.end, s.first_new_key()) : live.end};
  }
};

}  // namespace foveal::cuda::decoding
