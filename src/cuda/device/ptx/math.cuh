// Arithmetic and conversions of one thread.
#pragma once

#include "rules/problem.h"

namespace foveal::ptx {

using rules::Element;

inline float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
inline float mul_rn(float a, float b) { return __fmul_rn(a, b); }  // never becomes part of an FMA
inline float fmax(float a, float b) { return fmaxf(a, b); }        // ignores a NaN
inline float abs(float x) { return fabsf(x); }

// Accurate to about 2^-22. Subnormal arguments and results are zero.
inline float ex2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
inline float lg2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
inline float rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
inline float rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float tanh_approx(float x) {  // accurate to 2^-11
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
inline float tanh(float x) { return tanhf(x); }

inline float as_float(u32 bits) { return __uint_as_float(bits); }
inline u32 as_bits(float x) { return __float_as_uint(x); }
inline u32 prmt(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }
// (x & mask) ^ flip. The compiler would take two instructions for two constants.
inline u32 lop3_and_xor(u32 x, u32 mask, u32 flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(flip));
  return x;
}
inline int lowest_bit(u32 bits) { return __ffs(bits) - 1; }
inline int popc(u32 bits) { return __popc(bits); }

// Two 16-bit floats in one word, rounded to nearest.
template <Element kType>
u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kType == Element::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}
// The same in float16, with zero for whatever is negative. A NaN stays one.
inline u32 pack_relu(float low, float high) {
  u32 pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
template <Element kType>
float2 unpack(u32 pair) {
  float2 x{as_float(pair << 16), as_float(pair & 0xffff0000)};
  if constexpr (kType == Element::kFloat16) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(x.x), "=f"(x.y)
        : "r"(pair));
  }
  return x;
}

// a b + c in each half of a word. Subnormals count.
template <Element kType>
u32 fma_x2(u32 a, u32 b, u32 c) {
  if constexpr (kType == Element::kFloat16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Four bytes, the first lowest, rounded to nearest and clamped to -128..127. A NaN gives zero.
inline u32 pack_int8(float a, float b, float c, float d) {
  u32 four;
  asm("cvt.pack.sat.s8.s32.b32 %0, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, %0;"
      : "=&r"(four)
      : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)), "r"(__float2int_rn(d)));
  return four;
}
// Whether the GPU has the next two.
constexpr bool converts_e4m3() { return __CUDA_ARCH__ >= 890; }
// Four bytes of E4M3, the first lowest, clamped to 448. A NaN gives 0x7f. Needs sm_89.
inline u32 pack_e4m3(float a, float b, float c, float d) {
  u32 four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}
// Four of E4M3 as two pairs of float16, exactly. Needs sm_89.
inline uint2 unpack_e4m3(u32 four) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(four));
  return pairs;
}

// Keeps the front end from moving arithmetic on a register across a wait or a fence.
inline void fence_operand(float& x) { asm volatile("" : "+f"(x)::"memory"); }
inline void fence_operand(u32& x) { asm volatile("" : "+r"(x)::"memory"); }
inline void fence_operand(const char*& x) { asm volatile("" : "+l"(x)); }

// Ends the life of a value, which a wgmma that does not accumulate would otherwise seem to read.
inline void discard_operand(float& x) { asm volatile("" : "=f"(x)); }
inline void discard_operand(u32& x) { asm volatile("" : "=r"(x)); }

}  // namespace foveal::ptx
