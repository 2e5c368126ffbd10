// From the codes of an 8-bit cache to operands of 16 bits, exactly, and with no exchange between lanes.
#pragma once

#include "cuda/device/convert_8_bit.cuh"

namespace foveal::cuda::decoding {

using rules::Element;

constexpr u32 in_both_halves(u32 half) { return half * 0x10001; }

// Each byte goes under the top byte of a number whose last place is 1, and that number is then subtracted. float16 has
// room for a code plus 128. bfloat16 has seven bits, so the sign bit, which counts -128, joins what is subtracted.
template <Element kTo>
FOVEAL_INLINE uint2 upcast_int8(u32 four) {
  const auto pair = [&](u32 selector) {
    const auto under = [&](u32 top, u32 bytes) { return ptx::prmt(top, bytes, selector); };
    if constexpr (kTo == Element::kFloat16) {
      constexpr u32 kOne = in_both_halves(0x3c00), kMinus1152 = in_both_halves(0xe480);
      return ptx::fma_x2<kTo>(under(0x64, four ^ 0x80808080), kOne, kMinus1152);
    } else {
      constexpr u32 kOne = in_both_halves(0x3f80);
      return ptx::fma_x2<kTo>(under(0x43, four & 0x7f7f7f7f), kOne, under(0xc3, four & 0x80808080));
    }
  };
  return {pair(0x0604), pair(0x0705)};
}

// The codes are the high bytes. Moved down a bit, they are float16 numbers 256 times too small, subnormals included.
// Only a NaN's seven ones carry into the top bit of the exponent.
FOVEAL_INLINE u32 pair_of_e4m3(u32 codes) {
  constexpr u32 k256 = in_both_halves(0x5c00), kSigns = in_both_halves(0x8000);
  const u32 size = codes >> 1 & in_both_halves(0x3f80);
  const u32 nan = (size + in_both_halves(0x80)) & in_both_halves(0x4000);
  return ptx::fma_x2<Element::kFloat16>((codes & kSigns) | size | nan, k256, kSigns);
}

// Four codes as two pairs: x has bytes 0 and 2, and y bytes 1 and 3.
template <Element kCode, Element kTo>
FOVEAL_INLINE uint2 upcast(u32 four) {
  if constexpr (kCode == Element::kInt8) {
    return upcast_int8<kTo>(four);
  } else if constexpr (kTo == Element::kFloat16) {
    if (ptx::converts_e4m3()) return ptx::unpack_e4m3(ptx::prmt(four, 0, 0x3120));
    return {pair_of_e4m3(four << 8), pair_of_e4m3(four)};
  } else {  // no instruction leads to bfloat16, which is the top half of a float
    const bool in_order = ptx::converts_e4m3();
    const uint2 halves = in_order ? ptx::unpack_e4m3(four) : upcast<kCode, Element::kFloat16>(four);
    const float2 a = ptx::unpack<Element::kFloat16>(halves.x), b = ptx::unpack<Element::kFloat16>(halves.y);
    const auto tops = [](float low, float high) { return ptx::prmt(ptx::as_bits(low), ptx::as_bits(high), 0x7632); };
    return in_order ? uint2{tops(a.x, b.x), tops(a.y, b.y)} : uint2{tops(a.x, a.y), tops(b.x, b.y)};
  }
}

// Turns two pairs of channels (0, 1) and (2, 3) into (0, 2) and (1, 3), and back.
FOVEAL_INLINE uint2 interleave(u32 first, u32 second) {
  return {ptx::prmt(first, second, 0x5410), ptx::prmt(first, second, 0x7632)};
}

}  // namespace foveal::cuda::decoding
