// The two passes that come before a prefill in 8 bits: the statistics of K and V, and then the codes of all three.
//
// Memory bounds both. From 16 bits they move 4 and 9 bytes for each channel of a token, less what L2 keeps between
// them. A thread has 128 bytes in flight at a head size of 128, and an SM three CTAs.
#pragma once

#include "cuda/kernels/quantize/tiles.cuh"

namespace foveal::cuda::quantize {

// Takes the fastest digit off a CTA's number.
FOVEAL_INLINE int take_digit(u32& number, u32 count) {
  const int digit = int(number % count);
  number /= count;
  return digit;
}

template <class T>
FOVEAL_INLINE bool is_wanted(const Params& params, const KeyHead<T>& head) {
  return head.s.q_len > 0 && params.q_lens.contains(head.s.q_len);
}

template <class T>
FOVEAL_INLINE void take_statistics(const Params& params) {
  const rules::Problem& p = params.problem;
  u32 slot = ptx::cta();
  const int slice = take_digit(slot, T::kVariant.slices()), kv = take_digit(slot, 2),
            kv_head = take_digit(slot, p.kv_heads);
  const auto [sequence, part] = params.statistics.slots.owner_of(int(slot), p.batch);
  const KeyHead<T> head = KeyHead<T>::of(p, sequence, kv_head);
  if (!is_wanted(params, head) || u32(part) >= u32(min(head.tiles(), params.statistics.most_parts))) return;
  kv == 0 ? take_statistics_of_part<T, Kv::kKey>(params, head, part, slice)
          : take_statistics_of_part<T, Kv::kValue>(params, head, part, slice);
}

// The last keys go first, since the first pass has just read them.
template <class T>
FOVEAL_INLINE void quantize_tile(const Params& params) {
  const rules::Problem& p = params.problem;
  const Quantized& quantized = params.quantized;
  const u32 key_ctas = 2U * quantized.key_slots.count * p.kv_heads;
  if (u32(ptx::cta()) < key_ctas) {
    u32 slot = key_ctas - 1 - ptx::cta();
    const int kv = take_digit(slot, 2), kv_head = take_digit(slot, p.kv_heads);
    const auto [sequence, tile] = quantized.key_slots.owner_of(int(slot), p.batch);
    const KeyHead<T> head = KeyHead<T>::of(p, sequence, kv_head);
    if (!is_wanted(params, head) || u32(tile) >= u32(max(head.tiles() + head.pooled_tiles(), kv))) return;
    kv == 0 ? quantize_keys(params, head, tile) : quantize_values(params, head, tile);
  } else {
    u32 slot = ptx::cta() - key_ctas;
    const int head = take_digit(slot, p.heads);
    const auto [sequence, tile] = quantized.query_slots.owner_of(int(slot), p.batch);
    const KeyHead<T> keys = KeyHead<T>::of(p, sequence, quotient(head, p.group));
    if (!is_wanted(params, keys) || u32(tile) >= u32(ceil_div(keys.s.q_len, kQuantizedKeys))) return;
    quantize_queries(params, keys, head, tile);
  }
}

template <class T>
FOVEAL_INLINE void kernel(const Params& params) {
  static_assert(T::kVariant.takes_statistics || sizeof(Shared<T>) == T::kVariant.shared_bytes());
  if (!T::kFeatures.ragged) {
    const Quantized& quantized = params.quantized;
    ptx::assume(!quantized.query_slots.offsets && !quantized.key_slots.offsets && !params.statistics.slots.offsets);
  }
  T::kVariant.takes_statistics ? take_statistics<T>(params) : quantize_tile<T>(params);
}

}  // namespace foveal::cuda::quantize
