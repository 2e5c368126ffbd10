// What GCC's vector extensions cannot say, in NEON.
#pragma once

#include <arm_neon.h>

#include "rules/basics.h"

#define FOVEAL_ISA neon

namespace foveal::cpu::neon {

constexpr const char* kName = "NEON";
constexpr int kRegisters = 32;

using Floats = float __attribute__((vector_size(16)));
using Words = u32 __attribute__((vector_size(16)));
using Halves = u16 __attribute__((vector_size(8)));

FOVEAL_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FOVEAL_INLINE Floats higher(Floats a, Floats b) { return vmaxq_f32(a, b); }

FOVEAL_INLINE Words widen_bytes(const char* bytes) {
  return Words{u8(bytes[0]), u8(bytes[1]), u8(bytes[2]), u8(bytes[3])};
}
FOVEAL_INLINE Halves int8_as_halves(const char* bytes) {
  u32 four;
  __builtin_memcpy(&four, bytes, sizeof four);
  return vreinterpret_u16_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
}
FOVEAL_INLINE Words int8_as_words(const char* bytes) {
  return Words(vmovl_s16(vreinterpret_s16_u16(int8_as_halves(bytes))));
}
FOVEAL_INLINE Floats from_bfloat16(Halves x) { return Floats(vshll_n_u16(x, 16)); }
FOVEAL_INLINE Floats from_float16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
FOVEAL_INLINE Halves to_float16(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

}  // namespace foveal::cpu::neon
