// rules/quantize.h four values at a time, by the GPU's own conversions where it has them. The bits are the same.
#pragma once

#include "cuda/kernels/ptx/math.cuh"
#include "rules/quantize.h"

namespace foveal::cuda {

// kCode is kE4M3 or kInt8. The first value takes the lowest byte.
template <rules::Element kCode>
FOVEAL_INLINE u32 pack_codes(float a, float b, float c, float d) {
  if (kCode == rules::Element::kInt8) return ptx::pack_int8(a, b, c, d);
  if (ptx::converts_e4m3()) return ptx::pack_e4m3(a, b, c, d);
  return rules::to_e4m3(a) | rules::to_e4m3(b) << 8 | rules::to_e4m3(c) << 16 | u32{rules::to_e4m3(d)} << 24;
}

template <rules::Element kCode>
FOVEAL_INLINE float unpack_code(u32 four, int byte) {
  if (kCode == rules::Element::kInt8 || !ptx::converts_e4m3()) return rules::from_code(kCode, u8(four >> 8 * byte));
  const uint2 pairs = ptx::widen_e4m3(four);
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
