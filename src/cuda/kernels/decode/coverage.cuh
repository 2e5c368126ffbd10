// Which tiles a dense mask or a pattern lets decode skip.
#pragma once

#include "cuda/kernels/decode/row_block.cuh"
#include "rules/pattern.h"

namespace foveal::cuda::decode {

// What an entry adds to a logit.
template <class T>
inline float bias_at(const char* entry) {
  if constexpr (T::kFloatMask) return load_element<T::kFeatures.mask>(entry);
  return *entry ? 0 : -kInfinity;
}

// Whether the mask hides all of these keys, at most kCount and at least one, from every row of the KV head.
template <class T, int kCount>
FOVEAL_INLINE bool hides(const RowBlock<T>& block, const rules::Sequence& s, Range keys) {
  const rules::Problem& p = block.p;
  const int tokens = p.mask.token ? s.q_len : 1, heads = p.mask.head ? p.group : 1;
  FOVEAL_NO_UNROLL
  for (int token = 0; token < tokens; ++token) {
    FOVEAL_NO_UNROLL
    for (int head = 0; head < heads; ++head) {
      const char* row = rules::mask_entry(p, s.index, block.kv_head * p.group + head, token, 0);
      bool shown = false;
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const u32 index = s.index_of(T::kFeatures, min(keys.begin + i, keys.end - 1));
        shown |= bias_at<T>(row + index * p.mask.channel) != -kInfinity;
      }
      if (shown) return false;
    }
  }
  return true;
}

// What the pattern does to these keys, for all rows of the KV head.
template <class T>
FOVEAL_INLINE rules::Coverage pattern_coverage(const RowBlock<T>& block, const rules::Sequence& s, Range keys) {
  const rules::Problem& p = block.p;
  const bool by_head = (T::kFeatures.block_sparse && p.pattern.head_step != 0) ||
                       (T::kFeatures.block_map && p.pattern.block_map.head != 0);
  int coverage = 0;
  FOVEAL_NO_UNROLL
  for (int head = 0; head < (by_head ? p.group : 1) && coverage != rules::kPartial; ++head) {
    coverage |= rules::Pattern(T::kFeatures, p, s, block.kv_head * p.group + head).coverage({0, s.q_len}, keys);
  }
  return T::kFeatures.bits != rules::BitLayout::kNone && coverage != rules::kEmpty ? rules::kPartial
                                                                                   : rules::Coverage(coverage);
}

}  // namespace foveal::cuda::decode
