// Conversions, and the special functions with their flushing of subnormals.
#include "cuda/kernels/ptx/math.cuh"

#include <cmath>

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

}  // namespace

u32 round_pair(Element type, float low, float high) { return round_to(type, low) | round_to(type, high) << 16; }

float widen(Element type, u16 bits) {
  if (type == Element::kBFloat16) return as_float(u32(bits) << 16);
  const u32 sign = u32(bits & 0x8000) << 16, size = bits & 0x7fff;
  if (size < 0x400) return as_float(sign | as_bits(float(size) * 0x1p-24F));
  return as_float(sign | ((size << 13) + (size < 0x7c00 ? (127 - 15) << 23 : (255 - 31) << 23)));
}

}  // namespace foveal::emulator

namespace foveal::ptx {

using emulator::flush;

float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
float log2(float x) { return std::log2(flush(x)); }
float reciprocal(float x) { return flush(1 / flush(x)); }
float rsqrt(float x) { return 1 / std::sqrt(flush(x)); }

u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64(high) << 32 | low;
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= u32(bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return word;
}

}  // namespace foveal::ptx
