// rules/quantize.h four values at a time, by the GPU's own conversions where it has them. The bits are the same.
#pragma once

#include "cuda/device/ptx/math.cuh"
#include "rules/cache_format.h"

namespace foveal::cuda {

// kCode is kE4M3, kE5M2 or kInt8. The first value takes the lowest byte.
template <rules::Element kCode>
FOVEAL_INLINE u32 pack_codes(float a, float b, float c, float d) {
  if (kCode == rules::Element::kInt8) return ptx::pack_int8(a, b, c, d);
  if (kCode == rules::Element::kE4M3 && ptx::converts_e4m3()) return ptx::pack_e4m3(a, b, c, d);
  const auto code = [](float x) { return kCode == rules::Element::kE5M2 ? rules::to_e5m2(x) : rules::to_e4m3(x); };
  return code(a) | code(b) << 8 | code(c) << 16 | u32{code(d)} << 24;
}

// One of two pairs of codes, read as float16, whose exponent has one more bit. Only a NaN carries into that bit.
FOVEAL_INLINE float2 e4m3_over_256(u32 four, int pair) {
  const u32 spread = ptx::prmt(four, 0, pair ? 0x3424 : 0x1404), sizes = spread >> 1 & 0x3f803f80;
  return ptx::unpack<rules::Element::kFloat16>((spread & 0x80008000) | sizes | ((sizes + 0x00800080) & 0x40004000));
}

template <rules::Element kCode>
FOVEAL_INLINE float unpack_code(u32 four, int byte) {
  if (kCode == rules::Element::kInt8) return rules::from_int8(u8(four >> 8 * byte));
  if (kCode == rules::Element::kE5M2) return ptx::unpack<rules::Element::kFloat16>((four >> 8 * byte & 0xff) << 8).x;
  if (!ptx::converts_e4m3())
    return 256 * (byte % 2 ? e4m3_over_256(four, byte / 2).y : e4m3_over_256(four, byte / 2).x);
  const uint2 pairs = ptx::unpack_e4m3(four);
  const float2 pair = ptx::unpack<rules::Element::kFloat16>(byte < 2 ? pairs.x : pairs.y);
  return byte % 2 ? pair.y : pair.x;
}

// The scale of a block of NVFP4.
struct Nvfp4Scale {
  u8 code;
  float value;

  // `largest` is the block's rules::larger_magnitude.
  FOVEAL_INLINE static Nvfp4Scale of(float largest) {
    const u32 code = pack_codes<rules::Element::kE4M3>(largest * (1 / rules::kLargestE2M1), 0, 0, 0);
    return {u8(code), unpack_code<rules::Element::kE4M3>(code, 0)};
  }

  // The byte of an even channel and the next.
  FOVEAL_INLINE u32 pack(float even, float odd) const {
    return rules::to_e2m1(even, value) | rules::to_e2m1(odd, value) << 4;
  }
};

}  // namespace foveal::cuda
