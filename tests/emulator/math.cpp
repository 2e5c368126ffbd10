// Conversions, and the special functions with their flushing of subnormals.
#include "cuda/device/ptx/math.cuh"

#include <algorithm>
#include <cmath>

#include "machine.h"

namespace foveal::emulator {
namespace {

using ptx::as_bits;
using ptx::as_float;
using rules::Element;

float flush(float x) { return std::abs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; }

u32 shift_to_nearest_even(u32 bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

u32 round_to(Element type, float x) {
  if (std::isnan(x)) return 0x7fff;
  if (type == Element::kBFloat16) return shift_to_nearest_even(as_bits(x), 16);
  const u32 sign = as_bits(x) >> 16 & 0x8000;
  const float size = std::abs(x);
  if (size < 0x1p-14F) return sign | (as_bits(size + 0.5F) - as_bits(0.5F));  // floats near 0.5 lie 2^-24 apart too
  return sign | min(shift_to_nearest_even(as_bits(size) - ((127 - 15) << 23), 13), 0x7c00U);
}

u32 round_to_e4m3(float x) {
  if (std::isnan(x)) return 0x7f;
  const u32 sign = as_bits(x) >> 24 & 0x80;
  const float size = std::min(std::abs(x), 448.0F);
  if (size < 0x1p-6F) return sign | u32(std::nearbyint(size * 0x1p9F));
  return sign | shift_to_nearest_even(as_bits(size) - ((127 - 7) << 23), 20);
}

u32 round_to_int8(float x) { return std::isnan(x) ? 0 : u8(int(std::nearbyint(std::clamp(x, -128.0F, 127.0F)))); }

}  // namespace

u32 round_pair(Element type, float low, float high) { return round_to(type, low) | round_to(type, high) << 16; }

float widen(Element type, u16 bits) {
  if (type == Element::kBFloat16) return as_float(u32(bits) << 16);
  const u32 sign = u32(bits & 0x8000) << 16, size = bits & 0x7fff;
  if (size < 0x400) return as_float(sign | as_bits(float(size) * 0x1p-24F));
  return as_float(sign | ((size << 13) + (size < 0x7c00 ? (127 - 15) << 23 : (255 - 31) << 23)));
}

float value_of_e4m3(u8 bits) {
  if ((bits & 0x7f) == 0x7f) return NAN;
  return 256 * widen(Element::kFloat16, u16((bits & 0x80) << 8 | (bits & 0x7f) << 7));
}

}  // namespace foveal::emulator

namespace foveal::ptx {

using namespace emulator;

float ex2(float x) { return x < -126 ? 0 : std::exp2(x); }
float lg2(float x) { return std::log2(flush(x)); }
float rcp(float x) { return flush(1 / flush(x)); }
float rsqrt(float x) { return 1 / std::sqrt(flush(x)); }

u32 pack_relu(float low, float high) { return round_pair(Element::kFloat16, low <= 0 ? 0 : low, high <= 0 ? 0 : high); }

u32 pack_int8(float a, float b, float c, float d) {
  return round_to_int8(a) | round_to_int8(b) << 8 | round_to_int8(c) << 16 | round_to_int8(d) << 24;
}

bool converts_e4m3() { return grid->gpu.arch >= 89; }

u32 pack_e4m3(float a, float b, float c, float d) {
  require_sm89("a conversion to E4M3");
  return round_to_e4m3(a) | round_to_e4m3(b) << 8 | round_to_e4m3(c) << 16 | round_to_e4m3(d) << 24;
}

uint2 unpack_e4m3(u32 four) {
  require_sm89("a conversion from E4M3");
  const auto value = [&](int i) { return value_of_e4m3(u8(four >> 8 * i)); };
  return {round_pair(Element::kFloat16, value(0), value(1)), round_pair(Element::kFloat16, value(2), value(3))};
}

u32 prmt(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64(high) << 32 | low;
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= u32(bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return word;
}

}  // namespace foveal::ptx
