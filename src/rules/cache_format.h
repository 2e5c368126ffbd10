// A cache format says how a token's bytes become K and V: the bits of a value, and the scales and where they lie.
// cuda/device/cache_format.cuh has each format's conversions on a GPU.
#pragma once

#include "rules/block_format.h"

namespace foveal::rules {

struct CacheFormat {
  // kPerHead: ScaleRules::k and v. kPerBlock: those, and the ones of rules/block_format.h.
  enum class Scales { kNone, kPerHead, kPerBlock };

  Element element;
  Scales scales;

  FOVEAL_INLINE static constexpr CacheFormat of(const Features& f) {
    const bool blocks =
        f.stored == Element::kNvfp4 || f.stored == Element::kRecord656 || f.stored == Element::kRecord584;
    return {f.stored_element(), blocks                       ? Scales::kPerBlock
                                : f.stored == Element::kNone ? Scales::kNone
                                                             : Scales::kPerHead};
  }

  FOVEAL_INLINE constexpr bool quantized() const { return scales != Scales::kNone; }
  FOVEAL_INLINE constexpr bool has_blocks() const { return scales == Scales::kPerBlock; }
  FOVEAL_INLINE constexpr int row_bytes(int channels) const {
    if (element == Element::kRecord656) return Record656Format::kRowBytes;
    if (element == Element::kRecord584) return Record584Format::kRowBytes;
    return element == Element::kNvfp4 ? channels / 2 : channels * bytes_of(element);
  }
};

// What the values of an 8-bit input or cache are multiplied by. `scales` is one of ScaleRules' views.
FOVEAL_INLINE float scale_of(const View& scales, int sequence, int head) {
  return scales.data ? *reinterpret_cast<const float*>(scales.row(sequence, 0, head)) : 1;
}

FOVEAL_INLINE float query_scale(const Problem& p, int sequence, int head, int kv_head) {
  return scale_of(p.scales.q, sequence, p.scales.q_by_kv_head ? kv_head : head);
}

FOVEAL_INLINE float stored_scale(const Problem& p, int kv_head, Kv kv) {
  return scale_of(kv == Kv::kKey ? p.scales.k : p.scales.v, 0, kv_head);
}

FOVEAL_INLINE constexpr bool is_stored_scale(float x) { return 0x1p-120F <= x && x <= 0x1p120F; }
FOVEAL_INLINE constexpr bool is_input_scale(float x) { return 0 <= x && x < kInfinity; }

// A staged copy may be that of an 8-bit cache.
FOVEAL_INLINE constexpr bool has_scales(const Features& f) {
  return f.input != Element::kNone || f.stored != Element::kNone || f.staged;
}

FOVEAL_INLINE bool has_bad_scale(const Features& f, const Problem& p, int sequence, int head, int kv_head) {
  if (!has_scales(f)) return false;
  const float k = scale_of(p.scales.k, sequence, kv_head), v = scale_of(p.scales.v, sequence, kv_head);
  if (f.input == Element::kNone) return !is_stored_scale(k) || !is_stored_scale(v);
  return !is_input_scale(query_scale(p, sequence, head, kv_head)) || !is_input_scale(k) || !is_input_scale(v);
}

// An append encodes x * storing_factor, where x has been rounded to features.element.
template <class Math>
FOVEAL_INLINE float storing_factor(const Problem& p, int kv_head, Kv kv) {
  return exact_reciprocal<Math>(stored_scale(p, kv_head, kv));
}

}  // namespace foveal::rules
