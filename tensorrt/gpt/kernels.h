// GPTAttention's own kernels, which translate inputs in device memory. They are functors as in plugin/kernels.h.
//
// A bad length gives a wrong element, and never an access out of bounds. The attention kernel then reports the fault.
#pragma once

#include "plugin/kernels.h"

#ifndef __CUDACC__
#include <math.h>
#endif

namespace foveal::trt::gpt {

// Maps a row of a call to its sequence and token.
struct Rows {
  struct Token {
    int sequence;
    i64 index, length;  // a row of padding has an index outside the length
  };

  const int* offsets;  // if they are packed
  const int* lengths;  // if they are padded, and not every row is a token
  int sequences, max_length;

  Token at(i64 row) const {
    if (!offsets) return {int(row / max_length), row % max_length, lengths ? lengths[row / max_length] : max_length};
    int low = 0;
    for (int high = sequences; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (offsets[middle] <= row ? low : high) = middle;
    }
    const i64 first = offsets[low];
    return {low, row - first, offsets[low + 1] - first};
  }
};

// Exclusive prefix sums of ceil(length / divisor) * factor.
struct PrefixSums {
  static constexpr auto kName = "gpt::PrefixSums";
  int* sums;
  const int* lengths;
  int divisor = 1, factor = 1;

  void operator()(i64 count) const {
    i64 sum = 0;
    for (int i = 0; i < count; ++i) sum += ceil_div<i64>(lengths[i], divisor);
    sums[count] = int(sum * factor);
  }
};

// From float16 or bfloat16.
struct ToFloat {
  static constexpr auto kName = "gpt::ToFloat";
  float* to;
  const unsigned short* from;
  bool is_bfloat16;

  void operator()(i64 i) const {
    const u32 bits = from[i], sign = (bits & 0x8000) << 16, magnitude = (bits & 0x7FFF) << 13;
    const u32 not_finite = (bits & 0x7C00) == 0x7C00 ? 0x7F800000 : 0;
    const float half = __builtin_bit_cast(float, sign | not_finite | magnitude) * 0x1p112F;  // the exponents' biases
    to[i] = is_bfloat16 ? __builtin_bit_cast(float, bits << 16) : half;
  }
};

struct Product {
  static constexpr auto kName = "gpt::Product";
  float* product;
  const float *first, *second;

  void operator()(i64 /*index*/) const { *product = *first * *second; }
};

// A tree's depths are padded even when its tokens are packed.
struct PackedDepths {
  static constexpr auto kName = "gpt::PackedDepths";
  int* packed;
  const int* padded;
  Rows rows;

  void operator()(i64 row) const {
    const Rows::Token token = rows.at(row);
    const bool is_token = 0 <= token.index && token.index < rows.max_length;
    packed[row] = is_token ? padded[i64{token.sequence} * rows.max_length + token.index] : 0;
  }
};

// The rows of the encoder's keys that each sequence appends: all of its own in its first chunk, and later none.
struct EncoderSpans {
  static constexpr auto kName = "gpt::EncoderSpans";
  int* spans;
  const int* starts;  // if they are packed
  const int *encoder_lengths, *lengths, *chunk_lengths;

  void operator()(i64 b) const {
    const i64 start = starts ? starts[b] : 0;
    spans[2 * b] = int(start);
    spans[2 * b + 1] = int(start + (lengths[b] == chunk_lengths[b] ? encoder_lengths[b] : 0));
  }
};

// Packs a bool mask in TensorRT-LLM's layout, which is the only mask layout that takes packed sequences.
struct MaskBits {
  static constexpr auto kName = "gpt::MaskBits";
  u32* words;
  const u8* mask;
  i64 rows, keys, words_per_row;

  void operator()(i64 word) const {
    const i64 tile = word / 128, tiles_per_row = words_per_row / 2;
    const i64 first_row = tile / tiles_per_row * 64 + word % 128 / 32 * 16 + word % 32 / 4;
    const i64 first_key = tile % tiles_per_row * 64 + word % 4 * 2;
    u32 bits = 0;
    for (int bit = 0; bit < 32; ++bit) {
      const i64 row = first_row + bit % 4 / 2 * 8, key = first_key + bit / 4 * 8 + bit % 2;
      if (row < rows && key < keys && mask[row * keys + key] != 0) bits |= 1U << bit;
    }
    words[word] = bits;
  }
};

// The indirection by the slots of the cache, where it wraps around at another length than the cache does.
struct BeamsBySlot {
  static constexpr auto kName = "gpt::BeamsBySlot";
  int* by_slot;
  const int *given, *lengths;
  i64 slots, given_slots, sinks, ring_start;

  void operator()(i64 entry) const {
    const i64 sequence = entry / slots, slot = entry % slots;
    i64 index = slot < sinks ? slot : 0;
    const i64 newest = lengths[sequence] - 2 - sinks, place = slot - ring_start;  // both counted past the sinks
    if (0 <= place && place <= newest) {
      index = sinks + (newest - (newest - place) % (slots - ring_start)) % (given_slots - sinks);
    }
    by_slot[entry] = given[sequence * given_slots + index];
  }
};

// A RoPE table with a row for each row of a call, made from the frequencies.
struct RopeTable {
  static constexpr auto kName = "gpt::RopeTable";
  float* table;
  Rows rows;
  int pairs;
  bool by_rank;        // row i of a sequence is for position i, and not for its i-th new token
  const int* lengths;  // of the sequences, if they have earlier tokens
  const int* depths;   // of each row, in a tree

  const int* deltas;  // M-RoPE's, one for each request
  int beams;
  int vision_start, vision_length;

  const float *frequencies, *given_table;  // whose first cosine is the magnitude
  struct Dynamic {
    bool on;
    float theta, factor;
    int trained_length;
    int uncounted, longest;  // a sequence counts as min(length - uncounted, longest) tokens
  } dynamic;

  void operator()(i64 entry) const {
    const i64 row = entry / pairs;
    const Rows::Token token = rows.at(row);
    const i64 length = lengths ? lengths[token.sequence] : token.length;
    i64 position = by_rank ? token.index : length - token.length + (depths ? depths[row] : token.index);
    if (deltas) position += deltas[token.sequence / beams];
    if (vision_start >= 0 && position > vision_start) position = max<i64>(position - vision_length, vision_start) + 1;

    const double angle = double(position) * frequency(int(entry % pairs), length);
    table[2 * entry] = float(*given_table * cos(angle));
    table[2 * entry + 1] = float(*given_table * sin(angle));
  }

  double frequency(int pair, i64 length) const {
    if (!dynamic.on) return frequencies[pair];
    const double excess = double(min<i64>(length - dynamic.uncounted, dynamic.longest)) / dynamic.trained_length - 1;
    const double stretch = 1 + dynamic.factor * max(excess, 0.0);
    return pow(double(dynamic.theta), -double(pair) / pairs) * pow(stretch, -double(pair) / max(pairs - 1, 1));
  }
};

// Ulysses: moves rows between whole prompts and their shards, [ranks, rows of a rank]. Shards are padded with zeros.
struct ReorderShards {
  static constexpr auto kName = "gpt::ReorderShards";
  char *shards, *prompts;
  Rows shard_rows;
  const int* prompt_offsets;
  i64 rows_per_rank, prompt_tokens;
  i64 units_per_row;
  bool wide;  // a unit is 16 bytes, and not one
  bool to_shards;

  void operator()(i64 unit) const { return wide ? move<Bytes<16>>(unit) : move<u8>(unit); }

  template <class Unit>
  void move(i64 unit) const {
    const i64 row = unit / units_per_row;
    const Rows::Token token = shard_rows.at(row % rows_per_rank);
    const int* offsets = prompt_offsets + token.sequence;
    const i64 place = offsets[0] + row / rows_per_rank * token.length + token.index;
    Unit& shard = reinterpret_cast<Unit*>(shards)[unit];
    if (place < 0 || place >= min<i64>(offsets[1], prompt_tokens)) {
      if (to_shards) shard = {};
      return;
    }
    Unit& prompt = reinterpret_cast<Unit*>(prompts)[place * units_per_row + unit % units_per_row];
    (to_shards ? shard : prompt) = to_shards ? prompt : shard;
  }
};

}  // namespace foveal::trt::gpt
