// Vectors, in whichever instruction set this file is being compiled for.
// The headers in isa/ supply the types and a few operations. `higher(a, b)` is the maximum, and is NaN if b is.
//
// The linker keeps one copy of an inline function, and that copy may use instructions that the processor lacks. So all
// of kernels/ lives in a namespace named after the instruction set, and calls nothing inline from the standard library.
#pragma once

#include <utility>

#if defined(__AVX512F__) && defined(__AVX512BW__)
#include "cpu/isa/avx512.h"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include "cpu/isa/avx2.h"
#elif defined(__aarch64__)
#include "cpu/isa/neon.h"
#else
#include "cpu/isa/generic.h"
#endif

// For loops over arrays that must stay in registers.
#define FOVEAL_UNROLL _Pragma("GCC unroll 16")

namespace foveal::cpu::FOVEAL_ISA {

constexpr int kLanes = sizeof(Floats) / sizeof(float);
using Ints = decltype(Floats{} < Floats{});
using EveryLane = std::make_integer_sequence<int, kLanes>;

// Neither needs alignment.
template <class Vector = Floats>
FOVEAL_INLINE Vector load(const void* from) {
  Vector x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}
template <class Vector>
FOVEAL_INLINE void store(void* to, Vector x) {
  __builtin_memcpy(to, &x, sizeof x);
}

constexpr int kCacheLine = 64;

// Into the L2 cache. Any address will do.
FOVEAL_INLINE void prefetch_line(u64 address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

template <int... kLane>
FOVEAL_INLINE Floats splat(float x, std::integer_sequence<int, kLane...>) {
  return Floats{(void(kLane), x)...};
}
FOVEAL_INLINE Floats splat(float x) { return splat(x, EveryLane{}); }

template <int... kLane>
FOVEAL_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
FOVEAL_INLINE Ints lane_numbers() { return lane_numbers(EveryLane{}); }

// Lane i of the result is lane kSource(i) of a followed by b.
template <auto kSource, int... kLane>
FOVEAL_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, kSource(kLane)...);
}
template <auto kSource>
FOVEAL_INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<kSource>(a, b, EveryLane{});
}

// One round of a transposition, between vectors that are kDistance apart. The first two rounds take the even or the
// odd lanes within each 128 bits, and later ones swap whole blocks: each is one instruction everywhere.
template <int kDistance, int kKv>
constexpr int exchanged_lane(int lane) {
  if (kDistance < 4) return (lane & 2 ? kLanes : 0) + (lane & ~3) + (lane & 1) * 2 + kKv;
  return (lane & kDistance ? kLanes - kDistance : 0) + lane + kKv * kDistance;
}

template <int kDistance = 1>
FOVEAL_INLINE void transpose(Floats (&x)[kLanes]) {
  FOVEAL_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kDistance) continue;
    const Floats a = x[i], b = x[i | kDistance];
    x[i] = shuffle<exchanged_lane<kDistance, 0>>(a, b);
    x[i | kDistance] = shuffle<exchanged_lane<kDistance, 1>>(a, b);
  }
  if constexpr (2 * kDistance < kLanes) transpose<2 * kDistance>(x);
}

// Lane i of the result is the sum of the lanes of x[i].
template <int kCount = kLanes>
FOVEAL_INLINE Floats sum_each(const Floats* x) {
  if constexpr (kCount == 1) {
    return *x;
  } else {
    const Floats a = sum_each<kCount / 2>(x), b = sum_each<kCount / 2>(x + kCount / 2);
    return shuffle<exchanged_lane<kCount / 2, 0>>(a, b) + shuffle<exchanged_lane<kCount / 2, 1>>(a, b);
  }
}

template <int kDistance>
constexpr int partner_lane(int lane) {
  return lane ^ kDistance;
}

// Leaves the combination of all lanes in every lane.
template <int kDistance = 1, class Combine>
FOVEAL_INLINE Floats across_lanes(Floats x, Combine combine) {
  x = combine(x, shuffle<partner_lane<kDistance>>(x, x));
  if constexpr (2 * kDistance < kLanes) x = across_lanes<2 * kDistance>(x, combine);
  return x;
}
FOVEAL_INLINE Floats highest_lane(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) { return higher(a, b); });
}
FOVEAL_INLINE float sum_of_lanes(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) { return a + b; })[0];
}

}  // namespace foveal::cpu::FOVEAL_ISA
