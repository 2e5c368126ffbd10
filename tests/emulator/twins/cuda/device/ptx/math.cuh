// The host twin of src/cuda/device/ptx/math.cuh.
#pragma once

#include "builtins.h"

namespace foveal::emulator {

[[gnu::const]] u32 round_pair(rules::Element type, float low, float high);
[[gnu::const]] float widen(rules::Element type, u16 bits);
[[gnu::const]] float value_of_e4m3(u8 bits);

}  // namespace foveal::emulator

namespace foveal::ptx {

using rules::Element;

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float mul_rn(float a, float b) { return a * b; }  // kernels are built without contraction
inline float fmax(float a, float b) { return a < b || __builtin_isnan(a) ? b : a; }
inline float abs(float x) { return __builtin_fabsf(x); }

[[gnu::const]] float ex2(float x);
[[gnu::const]] float lg2(float x);
[[gnu::const]] float rcp(float x);
[[gnu::const]] float rsqrt(float x);

inline float tanh(float x) { return __builtin_tanhf(x); }
inline float tanh_approx(float x) { return tanh(x); }

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float x) { return __builtin_bit_cast(u32, x); }
[[gnu::const]] u32 prmt(u32 low, u32 high, u32 selector);
inline u32 lop3_and_xor(u32 x, u32 mask, u32 flip) { return (x & mask) ^ flip; }
inline int lowest_bit(u32 bits) { return __builtin_ffs(int(bits)) - 1; }
inline int popc(u32 bits) { return __builtin_popcount(bits); }

template <Element kType>
u32 pack(float low, float high) {
  return emulator::round_pair(kType, low, high);
}
[[gnu::const]] u32 pack_relu(float low, float high);
template <Element kType>
float2 unpack(u32 pair) {
  return {emulator::widen(kType, u16(pair)), emulator::widen(kType, u16(pair >> 16))};
}

// Rounds twice, which is the same wherever a float holds the result.
template <Element kType>
u32 fma_x2(u32 a, u32 b, u32 c) {
  const float2 x = unpack<kType>(a), y = unpack<kType>(b), z = unpack<kType>(c);
  return pack<kType>(fma(x.x, y.x, z.x), fma(x.y, y.y, z.y));
}

[[gnu::const]] u32 pack_int8(float a, float b, float c, float d);
[[gnu::pure]] bool converts_e4m3();
u32 pack_e4m3(float a, float b, float c, float d);
uint2 unpack_e4m3(u32 four);

inline void fence_operand(float&) {}
inline void fence_operand(u32&) {}
inline void fence_operand(const char*&) {}
inline void discard_operand(float& x) { x = __builtin_nanf(""); }
inline void discard_operand(u32& x) { x = 0x7fc00000; }

}  // namespace foveal::ptx
