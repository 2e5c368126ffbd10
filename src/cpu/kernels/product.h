// The matrix product of prefill, and the forms in which it takes its operands.
//
// Operands are 32-bit *words*, kept in floats. The right one and the result are panels: a query is a lane, and a line
// of a panel holds one channel or one key for all its queries. The left one is a tile of K or V, read a word at a time.
#pragma once

#include "cpu/kernels/inputs.h"

namespace foveal::cpu::FOVEAL_ISA {

constexpr int kPanelVectors = 3, kPanelRows = kPanelVectors * kLanes;
using PanelRow = Floats[kPanelVectors];

// Lines of the result that are summed at once. They fill three quarters of the registers.
constexpr int kBlockLines = kRegisters / 4;

// Word (line, step) of the left operand is at words[line * line_stride + step * step_stride].
struct Tile {
  const float* words;
  i64 line_stride, step_stride;
};

template <class Format, int kVectors, class Between, class Finish>
FOVEAL_INLINE void multiply_blocks(Tile tile, const PanelRow* panel, int lines, int steps, Between between,
                                   Finish finish) {
  for (int first = 0; first < lines; first += kBlockLines) {
    between();
    Floats sums[kBlockLines][kVectors] = {};
    const float* words = tile.words + first * tile.line_stride;
#pragma GCC unroll 2
    for (int step = 0; step < steps; ++step) {
      FOVEAL_UNROLL
      for (int line = 0; line < kBlockLines; ++line) {
        const Floats word = splat(words[line * tile.line_stride + step * tile.step_stride]);
        FOVEAL_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[line][v] = Format::multiply_add(word, panel[step][v], sums[line][v]);
      }
    }
    FOVEAL_UNROLL
    for (int line = 0; line < kBlockLines; ++line) {
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) finish(first + line, v, sums[line][v]);
    }
  }
}

// Calls finish(line, vector, sum) for every vector of tile x panel, and between() once for each block. `lines` is
// rounded up to whole blocks.
template <class Format, class Between, class Finish>
FOVEAL_INLINE void multiply(Tile tile, const PanelRow* panel, int vectors, int lines, int steps, Between between,
                            Finish finish) {
  if (vectors == 3) return multiply_blocks<Format, 3>(tile, panel, lines, steps, between, finish);
  if (vectors == 2) return multiply_blocks<Format, 2>(tile, panel, lines, steps, between, finish);
  multiply_blocks<Format, 1>(tile, panel, lines, steps, between, finish);
}

// A word is one float, whatever the tensors hold.
struct Singles {
  static constexpr int kPerWord = 1;

  static FOVEAL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return fma(a, b, c); }
  static FOVEAL_INLINE Floats pack(const Floats* x) { return *x; }
  static FOVEAL_INLINE Floats load_words(const float* channels) { return load(channels); }

  static void copy_key(const Problem& p, Strided key, float* to) { key.read(p.dim, to); }
  static void copy_values(const Problem& p, const Strided* values, float* to) { values->read(p.v_dim, to); }
};

#ifdef __AVX512BF16__
// A word is two bfloat16 that are neighbours in the sum: two channels of a key, or one channel of two values.
// Every 8-bit code is a bfloat16 too.
struct Pairs {
  static constexpr int kPerWord = 2;

  static FOVEAL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return dot_pairs(a, b, c); }
  static FOVEAL_INLINE Floats pack(const Floats* x) { return round_pairs(x[0], x[1]); }
  static FOVEAL_INLINE Floats load_words(const float* channels) {
    return round_neighbours(load(channels), load(channels + kLanes));
  }

  static void copy_key(const Problem& p, Strided key, float* to) {
    if (p.dim % 2) to[p.dim / 2] = 0;
    char* halves = reinterpret_cast<char*>(to);
    if (key.element == Element::kBFloat16) return copy_elements(key.element, halves, 2, key.data, key.stride, p.dim);
    Channels codes;
    key.read(p.dim, codes.at);
    write_row<Element::kBFloat16>(codes.at, 1, p.dim, halves, 2);
  }
  static void copy_values(const Problem& p, const Strided* values, float* to) {
    Channels second;
    values[0].read(p.v_dim, to);
    values[1].read(p.v_dim, second.at);
    if (has_blocks(p)) {  // a code times its scale may have more bits
      for (int i = 0; i < p.v_dim; i += kLanes) store(to + i, round_pairs(load(to + i), load(second.at + i)));
      return;
    }
    for (int i = 0; i < p.v_dim; i += kLanes) store(to + i, load<Words>(to + i) >> 16 | load<Words>(second.at + i));
  }
};
#endif

}  // namespace foveal::cpu::FOVEAL_ISA
