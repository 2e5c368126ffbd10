// The functions that the rules and the softmax need, for vectors and for single floats.
#pragma once

#include "cpu/kernels/elements.h"

namespace foveal::cpu::FOVEAL_ISA {

struct Math {
  static FOVEAL_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
  static FOVEAL_INLINE float max(float a, float b) { return foveal::max(a, b); }
  static FOVEAL_INLINE float exp2(float x) { return __builtin_exp2f(x); }
  static FOVEAL_INLINE float log2(float x) { return __builtin_log2f(x); }
  static FOVEAL_INLINE float reciprocal(float x) { return 1 / x; }
  static FOVEAL_INLINE float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }

  static FOVEAL_INLINE float load(Element element, const char* from) {
    if (element == Element::kFloat32) return FOVEAL_ISA::load<float>(from);
    const Halves x{FOVEAL_ISA::load<u16>(from)};
    return (element == Element::kFloat16 ? from_float16(x) : from_bfloat16(x))[0];
  }

  static FOVEAL_INLINE Floats reciprocal(Floats x) { return 1.0F / x; }

  // For x up to 0. Results are short by 2^-100, which counts for nothing beside a softmax's highest weight of 1. So
  // they reach exactly 0 at x = -100, well before the subnormals on which some processors are slow.
  //
  // Several vectors go in step, because one alone is a chain too long for a processor to overlap with the next.
  template <int kCount>
  static FOVEAL_INLINE void exp2(Floats (&x)[kCount]) {
    constexpr float kTerms[] = {0.009671513F, 0.055507336F, 0.24022242F, 0.693147F, 1};  // within 9e-8
    Floats power[kCount], rest[kCount];
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Split parts = split(higher(splat(-100), x[i]));
      power[i] = parts.power;
      rest[i] = parts.rest;
      x[i] = splat(0.0013264727F);
    }
    FOVEAL_UNROLL
    for (const float term : kTerms) {
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) x[i] = FOVEAL_ISA::fma(x[i], rest[i], splat(term));
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = FOVEAL_ISA::fma(x[i], power[i], splat(-0x1p-100F));
  }
  static FOVEAL_INLINE Floats exp2(Floats x) {
    Floats one[] = {x};
    exp2(one);
    return one[0];
  }

  // (e^2x - 1) / (e^2x + 1), with a numerator that keeps its relative accuracy near 0.
  static FOVEAL_INLINE Floats tanh(Floats x) {
    constexpr float kSaturated = 10;
    x = x > kSaturated ? splat(kSaturated) : x < -kSaturated ? splat(-kSaturated) : x;
    const auto [power, rest] = split(x * (2 * kLog2E));
    const Floats growth =  // 2^rest - 1, within 1e-8 of itself
        rest * horner(rest, 0.6931472F, 0.24022649F, 0.055503573F, 0.009618238F, 0.0013390735F, 0.00015403512F);
    const Floats numerator = FOVEAL_ISA::fma(power, growth, power - 1.0F);
    return numerator / (numerator + 2.0F);
  }

 private:
  // 2^x = power * 2^rest, where rest is within a half of 0.
  struct Split {
    Floats power, rest;
  };
  static FOVEAL_INLINE Split split(Floats x) {
    constexpr float kRounder = 0x1.8p23F + 127;  // leaves the nearest integer, biased as an exponent, in the low bits
    const Floats rounded = x + kRounder;
    return {Floats(Words(rounded) << 23), x - (rounded - kRounder)};
  }

  template <class... Higher>
  static FOVEAL_INLINE Floats horner(Floats x, float constant, Higher... others) {
    if constexpr (sizeof...(others) == 0) {
      return splat(constant);
    } else {
      return FOVEAL_ISA::fma(horner(x, others...), x, splat(constant));
    }
  }
};

}  // namespace foveal::cpu::FOVEAL_ISA
