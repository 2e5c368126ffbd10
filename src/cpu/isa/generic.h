// The same operations as the other headers here, for any processor. On x86-64 they compile to SSE2.
#pragma once

#include "rules/basics.h"

#define FOVEAL_ISA generic

namespace foveal::cpu::generic {

constexpr const char* kName = "generic 128-bit vectors";
constexpr int kRegisters = 16;

using Floats = float __attribute__((vector_size(16)));
using Words = u32 __attribute__((vector_size(16)));
using Halves = u16 __attribute__((vector_size(8)));

FOVEAL_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }  // may round twice
FOVEAL_INLINE Floats higher(Floats a, Floats b) { return a > b ? a : b; }

FOVEAL_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
FOVEAL_INLINE Words widen_bytes(const char* bytes) {
  return Words{u8(bytes[0]), u8(bytes[1]), u8(bytes[2]), u8(bytes[3])};
}

// Each byte is repeated until it fills its lane, and then shifted down with its sign.
FOVEAL_INLINE Halves int8_as_halves(const char* bytes) {
  using Eight = u8 __attribute__((vector_size(8)));
  using Signed = short __attribute__((vector_size(8)));
  u32 four;
  __builtin_memcpy(&four, bytes, sizeof four);
  const auto x = Eight(u64{four});
  return Halves(Signed(__builtin_shufflevector(x, x, 0, 0, 1, 1, 2, 2, 3, 3)) >> 8);
}
FOVEAL_INLINE Words int8_as_words(const char* bytes) {
  using Signed = int __attribute__((vector_size(16)));
  const Halves x = int8_as_halves(bytes);
  return Words(Signed(__builtin_shufflevector(x, x, 0, 0, 1, 1, 2, 2, 3, 3)) >> 16);
}

FOVEAL_INLINE Floats from_bfloat16(Halves x) { return Floats(widen(x) << 16); }

// float16 has 13 fewer bits of fraction than float, and an exponent bias that is lower by 112. Its subnormals are
// multiples of 2^-24, as are the floats from 0.5 to 1, so adding 0.5 converts and rounds them.
constexpr u32 kRebias = 112 << 23, kBitsOfHalf = 0x3F000000;

FOVEAL_INLINE Floats from_float16(Halves x) {
  const Words bits = widen(x), magnitude = bits & 0x7FFF;
  const Words normal = (magnitude << 13) + kRebias, subnormal = Words(Floats(magnitude | kBitsOfHalf) - 0.5F);
  const Words result = magnitude < 0x400 ? subnormal : magnitude < 0x7C00 ? normal : normal + kRebias;
  return Floats(result | (bits & 0x8000) << 16);
}

FOVEAL_INLINE Halves to_float16(Floats x) {
  const Words bits = Words(x) & 0x7FFFFFFF;
  const auto magnitude = Floats(bits);
  const Words normal = (bits - kRebias + 0xFFF + (bits >> 13 & 1)) >> 13;
  const Words subnormal = Words(magnitude + 0.5F) - kBitsOfHalf;
  const Words special = bits > 0x7F800000 ? Words{} + 0x7E00 : Words{} + 0x7C00;
  const Words result = magnitude < 0x1p-14F ? subnormal : magnitude < 0x1p16F ? normal : special;
  return __builtin_convertvector(result | (Words(x) >> 16 & 0x8000), Halves);
}

}  // namespace foveal::cpu::generic
