// The 8-bit conversions of rules/cache_format.h, for vectors. A lane holds a code as a signed integer.
#pragma once

#include "cpu/kernels/simd.h"
#include "rules/cache_format.h"

namespace foveal::cpu::FOVEAL_ISA {

using Bytes = u8 __attribute__((vector_size(kLanes)));

FOVEAL_INLINE Ints magnitude_bits(Floats x) { return Ints(x) & 0x7FFFFFFF; }
FOVEAL_INLINE Ints is_nan(Floats x) { return magnitude_bits(x) > int(rules::bits_of(kInfinity)); }

FOVEAL_INLINE Floats larger_magnitude(Floats a, Floats b) {
  return Floats(magnitude_bits(a) > magnitude_bits(b) ? magnitude_bits(a) : magnitude_bits(b));
}

// Moved up by 7 bits, an E4M3 code is the float16 that is this many times smaller, subnormals included.
constexpr float kE4M3PerFloat16 = 256;

FOVEAL_INLINE Floats e4m3_as_float16(Halves codes) {
  // The exponent's top bit holds a copy of the sign. Adding 1 to the code flips it for a NaN alone.
  const Halves bits = codes << 7;
  return from_float16(bits ^ ((bits + 0x80) & 0x4000));
}

FOVEAL_INLINE Floats from_e4m3(Ints codes) {
  return e4m3_as_float16(__builtin_convertvector(codes, Halves)) * kE4M3PerFloat16;
}

template <int kFractionBits>
FOVEAL_INLINE Ints to_float8(Floats x, float largest) {
  constexpr int kLowestBinade = 129 - (64 >> kFractionBits);
  const int most = int(rules::bits_of(largest));
  const Ints bits = magnitude_bits(x) < most ? magnitude_bits(x) : most;
  const Ints binade = bits >> 23 > kLowestBinade ? bits >> 23 : kLowestBinade;
  const Ints anchor = (binade + 23 - kFractionBits) << 23;
  const Ints size = ((binade - kLowestBinade) << kFractionBits) + (Ints(Floats(bits) + Floats(anchor)) - anchor);
  return is_nan(x) ? int{rules::kNanE4M3} : Ints(x) < 0 ? size - 128 : size;
}

FOVEAL_INLINE Ints to_e4m3(Floats x) { return to_float8<3>(x, rules::kLargestE4M3); }
FOVEAL_INLINE Ints to_e5m2(Floats x) { return to_float8<2>(x, rules::kLargestE5M2); }

FOVEAL_INLINE Floats from_int8(Ints codes) { return __builtin_convertvector(codes, Floats); }

// For x below 2^22. Ties go to even.
FOVEAL_INLINE Ints nearest_integer(Floats x) {
  constexpr float kRounder = 0x1.8p23F;
  return Ints(x + kRounder) - int(rules::bits_of(kRounder));
}

FOVEAL_INLINE Ints to_int8(Floats x) {
  const Floats low = splat(-rules::kLargestInt8 - 1), high = splat(rules::kLargestInt8);
  return nearest_integer(is_nan(x) ? Floats{} : x < low ? low : x > high ? high : x);
}

}  // namespace foveal::cpu::FOVEAL_ISA
