// The two matrix products of decode. Channels lie along the lanes, so keys and values go straight from the caller's
// memory to registers, where each is used by a block of up to four rows.
//
// Keys are too far apart for the processor to foresee, so every load also asks for a part of the next tile.
#pragma once

#include "cpu/kernels/elements.h"

namespace foveal::cpu::FOVEAL_ISA::decode {

constexpr int kTileKeys = 32, kSweepKeys = 8, kBlockRows = 4, kMaxVectors = kMaxHeadSize / kLanes;

// Keys or values. Key i is `channels` adjacent elements, at least a vector of them, from rows[i] + offset on.
struct Tile {
  const char* const* rows;
  i64 offset;
  Element element;
  int channels;
};

// So that no load runs past a row, its last vector ends with it, and may repeat channels of the one before.
FOVEAL_INLINE int first_channel(int vector, int channels) { return min(vector * kLanes, channels - kLanes); }

// The loops leave E4M3 short of its last factor, which their sums then make up.
template <Element kElement>
FOVEAL_INLINE Floats load_operand(const char* from) {
  return kElement == Element::kE4M3 ? e4m3_as_float16(int8_as_halves(from)) : load_elements<kElement>(from);
}
template <Element kElement>
FOVEAL_INLINE Floats in_full(Floats sum) {
  return kElement == Element::kE4M3 ? sum * kE4M3PerFloat16 : sum;
}

// How many sums each row of a block can keep in registers.
constexpr int block_width(int rows) {
  const int fit = kRegisters * 3 / 4 / rows;
  return fit >= 8 ? 8 : fit >= 4 ? 4 : 2;
}

// A row of the next tile for each key of this one.
using Ahead = const char* const*;

FOVEAL_INLINE void prefetch(Ahead ahead, int key, i64 byte) { prefetch_line(u64(ahead[key]) + byte); }

// The rows of a block: one after another, each a whole number of vectors.
struct Block {
  int rows;
  const Floats* queries;
  Floats* values;
  Floats products[kBlockRows][kTileKeys];  // the lanes of each add up to a score
  alignas(64) float weights[kBlockRows][kTileKeys];
  Floats corrections[kBlockRows];           // by which the earlier tiles' weights have shrunk
  Floats carried[kMaxVectors][kBlockRows];  // the tile's sums so far, between sweeps
};

// products = queries x keys. `count` is a multiple of the lanes.
template <Element kElement, int kRows>
[[gnu::noinline]] void multiply(Block& block, const Tile k, Ahead next, int count) {
  constexpr int kKeys = min(block_width(kRows), kLanes), kBytes = rules::bytes_of(kElement);
  const int vectors = ceil_div(k.channels, kLanes);
  for (int first = 0; first < count; first += kKeys) {
    Floats sums[kRows][kKeys] = {};
    const auto add = [&](int vector, int channel) __attribute__((always_inline)) {
      FOVEAL_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        const Floats channels = load_operand<kElement>(k.rows[first + key] + k.offset + i64(channel) * kBytes);
        FOVEAL_UNROLL
        for (int row = 0; row < kRows; ++row) {
          sums[row][key] = fma(block.queries[row * vectors + vector], channels, sums[row][key]);
        }
      }
    };
    const auto prefetch_lines = [&](int vector) __attribute__((always_inline)) {
      FOVEAL_UNROLL
      for (int key = 0; key < kKeys; ++key) prefetch(next, first + key, i64(vector) * kLanes * kBytes);
    };
    constexpr int kPerLine = kCacheLine / (kLanes * kBytes);  // vectors
    int i = 0;
    for (; (i + kPerLine) * kLanes <= k.channels; i += kPerLine) {
      prefetch_lines(i);
      FOVEAL_UNROLL
      for (int j = 0; j < kPerLine; ++j) add(i + j, (i + j) * kLanes);
    }
    if (i < vectors) prefetch_lines(i);
    for (; i < vectors; ++i) add(i, first_channel(i, k.channels));
    FOVEAL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      FOVEAL_UNROLL
      for (int key = 0; key < kKeys; ++key) block.products[row][first + key] = in_full<kElement>(sums[row][key]);
    }
  }
}

// sums += weights x one key's values, from `byte` on.
template <Element kElement, int kRows, int kVectors>
FOVEAL_INLINE void add_key(const Block& block, const Tile& v, Ahead next, int key, i64 byte,
                           Floats (&sums)[kRows][kVectors]) {
  constexpr int kBytes = rules::bytes_of(kElement);
  FOVEAL_UNROLL
  for (int i = 0; i < kVectors * kLanes * kBytes; i += kCacheLine) prefetch(next, key, byte + i);
  const char* from = v.rows[key] + v.offset + byte;
  FOVEAL_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const Floats channels = load_operand<kElement>(from + i * kLanes * kBytes);
    FOVEAL_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row][i] = fma(splat(block.weights[row][key]), channels, sums[row][i]);
  }
}

// One sweep along the channels of some of a tile's `count` keys, from vector `first` on. What is too narrow for a step
// of kVectors goes to a narrower one.
template <Element kElement, int kRows, int kVectors>
FOVEAL_INLINE void sweep(Block& block, const Tile& v, Ahead next, Range keys, int count, int first = 0) {
  const int vectors = ceil_div(v.channels, kLanes), end = kVectors == 1 ? vectors : v.channels / kLanes;
  for (; first + kVectors <= end; first += kVectors) {
    const i64 byte = i64(first_channel(first, v.channels)) * rules::bytes_of(kElement);
    Floats sums[kRows][kVectors];
    FOVEAL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      FOVEAL_UNROLL
      for (int i = 0; i < kVectors; ++i) sums[row][i] = keys.begin > 0 ? block.carried[first + i][row] : Floats{};
    }
    if (kElement == Element::kFloat32 && keys.size() == kSweepKeys) {
      FOVEAL_UNROLL
      for (int i = 0; i < kSweepKeys; ++i) add_key<kElement>(block, v, next, keys.begin + i, byte, sums);
    } else {
      for (int key = keys.begin; key < keys.end; ++key) add_key<kElement>(block, v, next, key, byte, sums);
    }
    FOVEAL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Floats* values = block.values + row * vectors + first;
      FOVEAL_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        if (keys.end < count) {
          block.carried[first + i][row] = sums[row][i];
        } else {
          values[i] = fma(values[i], block.corrections[row], in_full<kElement>(sums[row][i]));
        }
      }
    }
  }
  if constexpr (kVectors > 1) {
    if (first < vectors) sweep<kElement, kRows, kVectors / 2>(block, v, next, keys, count, first);
  }
}

// values = values x corrections + weights x v. Float32 waits for memory, so a few keys advance together by a cache
// line: each load then has a short, steady stride, which the processor's prefetcher follows. Narrower elements are
// bound by arithmetic, and do better in wide steps. The additions have the same order either way.
template <Element kElement, int kRows>
[[gnu::noinline]] void accumulate(Block& block, const Tile v, Ahead next, int count) {
  if constexpr (kElement == Element::kFloat32) {
    constexpr int kVectors = min<int>(block_width(kRows), kCacheLine / sizeof(Floats));
    for (int key = 0; key < count; key += kSweepKeys) {
      sweep<kElement, kRows, kVectors>(block, v, next, {key, min(key + kSweepKeys, count)}, count);
    }
  } else {
    sweep<kElement, kRows, block_width(kRows)>(block, v, next, {0, count}, count);
  }
}

// Calls the function with an element type and a number of rows as its template arguments.
template <int kRows = kBlockRows, class Function>
FOVEAL_INLINE void specialise(Element element, int rows, Function function) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return specialise<kRows - 1>(element, rows, function);
  }
  if (element == Element::kBFloat16) return function.template operator()<Element::kBFloat16, kRows>();
  if (element == Element::kFloat16) return function.template operator()<Element::kFloat16, kRows>();
  if (element == Element::kE4M3) return function.template operator()<Element::kE4M3, kRows>();
  if (element == Element::kE5M2) return function.template operator()<Element::kE5M2, kRows>();
  if (element == Element::kInt8) return function.template operator()<Element::kInt8, kRows>();
  function.template operator()<Element::kFloat32, kRows>();
}

}  // namespace foveal::cpu::FOVEAL_ISA::decode
