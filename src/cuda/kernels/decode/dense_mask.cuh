// How decode reads a dense mask.
#pragma once

#include "cuda/kernels/decode/column.cuh"

namespace foveal::cuda::decoding {

constexpr bool kMasked = kFeatures.mask != Element::kNone;
constexpr bool kBiased = kMasked && kFeatures.mask != Element::kBool;

// What an entry adds to a logit.
inline float bias_at(const char* entry) {
  if constexpr (kBiased) return load_element<kFeatures.mask>(entry);
  return *entry ? 0 : -kInfinity;
}

// Whether the mask hides all of these keys, at most kCount and at least one, from every row of the KV head.
template <int kCount>
FOVEAL_INLINE bool hides(const Column& column, const rules::Sequence& s, Range keys) {
  const rules::Problem& p = column.p;
  const int tokens = p.mask.token ? s.q_len : 1, heads = p.mask.head ? p.group : 1;
  FOVEAL_NO_UNROLL
  for (int token = 0; token < tokens; ++token) {
    FOVEAL_NO_UNROLL
    for (int head = 0; head < heads; ++head) {
      const char* row = rules::mask_entry(p, s.index, column.kv_head * p.group + head, token, 0);
      bool shown = false;
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const u32 key = min(keys.begin + i, keys.end - 1);
        shown |= bias_at(row + key * p.mask.channel) != -kInfinity;
      }
      if (shown) return false;
    }
  }
  return true;
}

}  // namespace foveal::cuda::decoding
