// What GCC's vector extensions cannot say, in AVX2.
#pragma once

#include <immintrin.h>

#include "rules/basics.h"

#define FOVEAL_ISA avx2

namespace foveal::cpu::avx2 {

constexpr const char* kName = "AVX2";
constexpr int kRegisters = 16;

using Floats = float __attribute__((vector_size(32)));
using Words = u32 __attribute__((vector_size(32)));
using Halves = u16 __attribute__((vector_size(16)));

FOVEAL_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FOVEAL_INLINE Floats higher(Floats a, Floats b) { return _mm256_max_ps(a, b); }

FOVEAL_INLINE Words widen_bytes(const char* bytes) { return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes))); }
FOVEAL_INLINE Halves int8_as_halves(const char* bytes) { return Halves(_mm_cvtepi8_epi16(_mm_loadu_si64(bytes))); }
FOVEAL_INLINE Words int8_as_words(const char* bytes) { return Words(_mm256_cvtepi8_epi32(_mm_loadu_si64(bytes))); }
FOVEAL_INLINE Floats from_bfloat16(Halves x) {  // the broadcast is part of the load, which leaves one shuffle
  const __m256i to_high_halves = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                                                   -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
  return Floats(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(x)), to_high_halves));
}
FOVEAL_INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
FOVEAL_INLINE Halves to_float16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

}  // namespace foveal::cpu::avx2
