// What GCC's vector extensions cannot say, in AVX-512.
#pragma once

#include <immintrin.h>

#include "rules/basics.h"

#ifdef __AVX512BF16__
#define FOVEAL_ISA avx512_bf16
#else
#define FOVEAL_ISA avx512
#endif

namespace foveal::cpu::FOVEAL_ISA {

constexpr int kRegisters = 32;

using Floats = float __attribute__((vector_size(64)));
using Words = u32 __attribute__((vector_size(64)));
using Halves = u16 __attribute__((vector_size(32)));

// The unmasked intrinsics give the same code, but GCC 12 warns of an uninitialised variable inside them.
constexpr __mmask16 kAll = 0xFFFF;

FOVEAL_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FOVEAL_INLINE Floats higher(Floats a, Floats b) { return _mm512_maskz_max_ps(kAll, a, b); }

FOVEAL_INLINE Words widen_bytes(const char* bytes) {
  return Words(_mm512_maskz_cvtepu8_epi32(kAll, _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(bytes))));
}
FOVEAL_INLINE Halves int8_as_halves(const char* bytes) {
  return Halves(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(bytes))));
}
FOVEAL_INLINE Words int8_as_words(const char* bytes) {
  return Words(_mm512_maskz_cvtepi8_epi32(kAll, _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(bytes))));
}
FOVEAL_INLINE Floats from_bfloat16(Halves x) {
  return Floats(Words(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(x))) << 16);
}
FOVEAL_INLINE Floats from_float16(Halves x) { return _mm512_maskz_cvtph_ps(kAll, __m256i(x)); }
FOVEAL_INLINE Halves to_float16(Floats x) { return Halves(_mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT)); }

#ifdef __AVX512BF16__
constexpr const char* kName = "AVX-512 with bfloat16 dot products";

// Each lane of a and b holds two bfloat16. Adds both products to c.
FOVEAL_INLINE Floats dot_pairs(Floats a, Floats b, Floats c) { return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b)); }

// Makes such pairs of neighbouring lanes, the first vector's before the second's.
FOVEAL_INLINE Floats round_neighbours(Floats first, Floats second) {
  return Floats(_mm512_cvtne2ps_pbh(second, first));
}

// Makes them of the same lane of two vectors.
FOVEAL_INLINE Floats round_pairs(Floats low, Floats high) {
  using AllHalves = u16 __attribute__((vector_size(64)));
  const auto apart = AllHalves(round_neighbours(low, high));
  return Floats(__builtin_shufflevector(apart, apart, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9,
                                        25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31));
}
#else
constexpr const char* kName = "AVX-512";
#endif

}  // namespace foveal::cpu::FOVEAL_ISA
