// Numbers of 8 and 4 bits. Every conversion rounds to nearest even and saturates, and gives the same bits on the CPU
// and the GPU. So there is no division, which a GPU only approximates.
#pragma once

#include "rules/address.h"

namespace foveal::rules {

constexpr float kLargestE4M3 = 448, kLargestE5M2 = 57344, kLargestInt8 = 127, kLargestE2M1 = 6;
constexpr u8 kNanE4M3 = 0x7f;

FOVEAL_INLINE constexpr u32 bits_of(float x) { return __builtin_bit_cast(u32, x); }
FOVEAL_INLINE constexpr float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
FOVEAL_INLINE constexpr float magnitude_of(float x) { return float_of(bits_of(x) & 0x7fffffff); }
FOVEAL_INLINE constexpr bool is_nan(float x) { return bits_of(magnitude_of(x)) > bits_of(kInfinity); }

// Of two magnitudes. A NaN wins.
FOVEAL_INLINE constexpr float larger_magnitude(float a, float b) {
  return float_of(max(bits_of(magnitude_of(a)), bits_of(magnitude_of(b))));
}

// An 8-bit float, as cvt.rn.satfinite gives it: an infinity saturates too, and every NaN becomes kNanE4M3.
template <u32 kFractionBits>
FOVEAL_INLINE constexpr u8 to_float8(float x, float largest) {
  constexpr u32 kLowestBinade = 129 - (64 >> kFractionBits);
  if (is_nan(x)) return kNanE4M3;
  const u32 bits = min(bits_of(magnitude_of(x)), bits_of(largest));
  // Beside a number whose last place is one step of the format, the sum's rounding counts the steps.
  const u32 binade = max(bits >> 23, kLowestBinade), anchor = (binade + 23 - kFractionBits) << 23;
  const u32 steps = bits_of(float_of(bits) + float_of(anchor)) - anchor;
  return u8((bits_of(x) >> 31 << 7) | (((binade - kLowestBinade) << kFractionBits) + steps));
}

FOVEAL_INLINE constexpr u8 to_e4m3(float x) { return to_float8<3>(x, kLargestE4M3); }
FOVEAL_INLINE constexpr u8 to_e5m2(float x) { return to_float8<2>(x, kLargestE5M2); }

// Ties go to even, and infinities stay.
FOVEAL_INLINE constexpr u16 to_bfloat16(float x) {
  return is_nan(x) ? 0x7fff : u16((bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16);
}

FOVEAL_INLINE constexpr float from_e4m3(u8 code) {
  const u32 size = code & 0x7fU;
  if (size == kNanE4M3) return float_of(0x7fffffff);
  const float magnitude = size < 8 ? float(size) * 0x1p-9F : float_of((size << 20) + (120U << 23));
  return code == size ? magnitude : -magnitude;
}

// As cvt.rni.sat.s8.f32: from -128 to 127, and 0 for a NaN.
FOVEAL_INLINE constexpr u8 to_int8(float x) {
  return is_nan(x) ? 0 : u8(bits_of(clamp(x, -kLargestInt8 - 1, kLargestInt8) + 0x1.8p23F));
}

FOVEAL_INLINE constexpr float from_int8(u8 code) { return float(static_cast<signed char>(code)); }

// `element` is kE4M3 or kInt8.
FOVEAL_INLINE constexpr float largest_of(Element element) {
  return element == Element::kInt8 ? kLargestInt8 : kLargestE4M3;
}
FOVEAL_INLINE constexpr u8 to_code(Element element, float x) {
  return element == Element::kInt8 ? to_int8(x) : to_e4m3(x);
}
FOVEAL_INLINE constexpr float from_code(Element element, u8 code) {
  return element == Element::kInt8 ? from_int8(code) : from_e4m3(code);
}

// 1 / x, correctly rounded, for x from 2^-120 to 2^120. Newton's method, from a guess that is within an eighth.
template <class Math>
FOVEAL_INLINE float exact_reciprocal(float x) {
  float y = float_of(0x7ef311c7 - bits_of(x));
  for (int step = 0; step < 4; ++step) y = Math::fma(y, Math::fma(-x, y, 1), y);
  // The last step meets a tie only for the number just below a power of two.
  return (bits_of(x) & 0x7fffff) == 0x7fffff ? float_of(0x7f000000 - bits_of(x)) : y;
}

// An E4M3 output is to_e4m3(o * output_scale), where o is the float32 result. NVFP4 starts from the same product.
FOVEAL_INLINE float output_scale(const Problem& p) { return p.scales.out ? *p.scales.out : 1; }

// NVFP4 gives each block of 16 channels an E4M3 scale, and each channel an E2M1 code. An even channel takes the low
// half of its byte. A block with a NaN has a scale of NaN and codes of 0.
constexpr int kNvfp4Block = 16;

// `largest` is the block's larger_magnitude.
FOVEAL_INLINE constexpr u8 nvfp4_scale(float largest) { return to_e4m3(largest * (1 / kLargestE2M1)); }

// The code of x / scale, where `scale` is from_e4m3 of the block's. The products are exact, and so are the ties.
FOVEAL_INLINE constexpr u32 to_e2m1(float x, float scale) {
  const float size = magnitude_of(x);
  const int code = int(size > 0.25F * scale) + int(size >= 0.75F * scale) + int(size > 1.25F * scale) +
                   int(size >= 1.75F * scale) + int(size > 2.5F * scale) + int(size >= 3.5F * scale) +
                   int(size > 5 * scale);
  return scale > 0 ? (bits_of(x) >> 31 << 3) | u32(code) : 0;
}

// Scales lie in tiles of 128 tokens by 4 blocks, in the order in which Blackwell's tensor cores read them.
constexpr int kNvfp4TileTokens = 128, kNvfp4TileBlocks = 4;

FOVEAL_INLINE constexpr i64 nvfp4_scale_offset(i64 token, int block, int blocks_per_token) {
  const i64 tile = (token >> 7) * ceil_div(blocks_per_token, kNvfp4TileBlocks) + (block >> 2);
  return tile * 512 + (token & 31) * 16 + (token >> 5 & 3) * 4 + (block & 3);
}

// The scale of a channel of p.out.row(sequence, token, head).
FOVEAL_INLINE u8* nvfp4_scale_address(const Problem& p, int sequence, int token, int head, int channel) {
  const i64 row = i64(p.scales.first_out_token) + (p.q_offsets ? 0 : i64(sequence) * p.q_rows) + token;
  const int per_head = quotient(p.v_dim, kNvfp4Block);
  return p.scales.out_blocks +
         nvfp4_scale_offset(row, head * per_head + quotient(channel, kNvfp4Block), p.heads * per_head);
}

}  // namespace foveal::rules
