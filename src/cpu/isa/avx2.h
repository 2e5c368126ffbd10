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

FOVEAL_INLINE Words widen(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
FOVEAL_INLINE Words widen_bytes(const char* bytes) { return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes))); }
FOVEAL_INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
FOVEAL_INLINE Halves to_float16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

}  // namespace foveal::cpu::avx2
