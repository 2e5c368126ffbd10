// Between the caller's elements, at any stride, and floats.
#pragma once

#include "cpu/kernels/codes.h"

namespace foveal::cpu::FOVEAL_ISA {

using rules::Element;

// kLanes adjacent elements. A bool is a mask's entry, and becomes the bias that has the same effect.
template <Element kElement>
FOVEAL_INLINE Floats load_elements(const char* from) {
  if constexpr (kElement == Element::kBool) return widen_bytes(from) == 0 ? splat(-kInfinity) : Floats{};
  if constexpr (kElement == Element::kFloat16) return from_float16(load<Halves>(from));
  if constexpr (kElement == Element::kBFloat16) return from_bfloat16(load<Halves>(from));
  if constexpr (kElement == Element::kFloat32) return load(from);
  if constexpr (kElement == Element::kE4M3) return e4m3_as_float16(int8_as_halves(from)) * kE4M3PerFloat16;
  if constexpr (kElement == Element::kE5M2) return from_float16(int8_as_halves(from) << 8);
  if constexpr (kElement == Element::kInt8) return from_int8(Ints(int8_as_words(from)));
}

// The nearest bfloat16, in the low half of each word. Ties go to even.
FOVEAL_INLINE Words to_bfloat16(Floats x) {
  const auto bits = Words(x);
  return is_nan(x) ? Words{} + 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <Element kElement>
FOVEAL_INLINE void store_elements(char* to, Floats x) {
  if constexpr (kElement == Element::kFloat16) store(to, to_float16(x));
  if constexpr (kElement == Element::kBFloat16) store(to, __builtin_convertvector(to_bfloat16(x), Halves));
  if constexpr (kElement == Element::kFloat32) store(to, x);
  if constexpr (kElement == Element::kE4M3) store(to, __builtin_convertvector(to_e4m3(x), Bytes));
  if constexpr (kElement == Element::kE5M2) store(to, __builtin_convertvector(to_e5m2(x), Bytes));
  if constexpr (kElement == Element::kInt8) store(to, __builtin_convertvector(to_int8(x), Bytes));
}

template <int kBytes>
inline void copy_strided(char* to, i64 to_stride, const char* from, i64 from_stride, int count) {
  for (int i = 0; i < count; ++i) __builtin_memmove(to + i * to_stride, from + i * from_stride, kBytes);
}

inline void copy_elements(Element element, char* to, i64 to_stride, const char* from, i64 from_stride, int count) {
  const int bytes = rules::bytes_of(element);
  if (to_stride == bytes && from_stride == bytes) return void(__builtin_memmove(to, from, u64(count) * bytes));
  if (bytes == 4) return copy_strided<4>(to, to_stride, from, from_stride, count);
  if (bytes == 2) return copy_strided<2>(to, to_stride, from, from_stride, count);
  copy_strided<1>(to, to_stride, from, from_stride, count);
}

template <Element kElement>
[[gnu::noinline]] Floats gather_elements(const char* from, i64 stride, int count) {
  constexpr int kBytes = rules::bytes_of(kElement);
  char adjacent[kLanes * kBytes] = {};
  copy_strided<kBytes>(adjacent, kBytes, from, stride, min(count, kLanes));
  return load_elements<kElement>(adjacent);
}

template <Element kElement>
[[gnu::noinline]] void scatter_elements(char* to, i64 stride, int count, Floats x) {
  constexpr int kBytes = rules::bytes_of(kElement);
  char adjacent[kLanes * kBytes];
  store_elements<kElement>(adjacent, x);
  copy_strided<kBytes>(to, stride, adjacent, kBytes, min(count, kLanes));
}

template <Element kElement>
FOVEAL_INLINE void read_row(const char* from, i64 stride, int count, float* to) {
  constexpr int kBytes = rules::bytes_of(kElement);
  const int adjacent = stride == kBytes ? count / kLanes * kLanes : 0;
  for (int i = 0; i < adjacent; i += kLanes) store(to + i, load_elements<kElement>(from + i * kBytes));
  for (int i = adjacent; i < count; i += kLanes) {
    store(to + i, gather_elements<kElement>(from + i * stride, stride, count - i));
  }
}

template <Element kElement>
FOVEAL_INLINE void write_row(const float* from, float factor, int count, char* to, i64 stride) {
  constexpr int kBytes = rules::bytes_of(kElement);
  const int adjacent = stride == kBytes ? count / kLanes * kLanes : 0;
  for (int i = 0; i < adjacent; i += kLanes) store_elements<kElement>(to + i * kBytes, load(from + i) * factor);
  for (int i = adjacent; i < count; i += kLanes) {
    scatter_elements<kElement>(to + i * stride, stride, count - i, load(from + i) * factor);
  }
}

// Writes whole vectors. Lanes past `count` are read as if their bits were zero.
inline void read_row(Element element, const char* from, i64 stride, int count, float* to) {
  if (element == Element::kFloat32) return read_row<Element::kFloat32>(from, stride, count, to);
  if (element == Element::kBFloat16) return read_row<Element::kBFloat16>(from, stride, count, to);
  if (element == Element::kFloat16) return read_row<Element::kFloat16>(from, stride, count, to);
  if (element == Element::kE4M3) return read_row<Element::kE4M3>(from, stride, count, to);
  if (element == Element::kE5M2) return read_row<Element::kE5M2>(from, stride, count, to);
  if (element == Element::kInt8) return read_row<Element::kInt8>(from, stride, count, to);
  read_row<Element::kBool>(from, stride, count, to);
}

// Reads whole vectors, and writes `count` elements, each times the factor.
FOVEAL_INLINE void write_row(Element element, const float* from, float factor, int count, char* to, i64 stride) {
  if (element == Element::kFloat32) return write_row<Element::kFloat32>(from, factor, count, to, stride);
  if (element == Element::kBFloat16) return write_row<Element::kBFloat16>(from, factor, count, to, stride);
  if (element == Element::kFloat16) return write_row<Element::kFloat16>(from, factor, count, to, stride);
  if (element == Element::kE4M3) return write_row<Element::kE4M3>(from, factor, count, to, stride);
  if (element == Element::kE5M2) return write_row<Element::kE5M2>(from, factor, count, to, stride);
  write_row<Element::kInt8>(from, factor, count, to, stride);
}

inline void fill(float* to, int count, float value) {
  for (int i = 0; i < count; ++i) to[i] = value;
}

// Room for one head's channels, or a row of zeros of any element type.
struct alignas(64) Channels {
  float at[kMaxHeadSize];
};
inline constexpr Channels kZeros{};

}  // namespace foveal::cpu::FOVEAL_ISA
