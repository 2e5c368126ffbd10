// Q, K and V in 8 bits, as the quantise kernels leave them in the workspace and the prefill kernels read them.
//
// Each block of queries and each tile of keys or values is one run of bytes, laid out as the tensor cores want it in
// shared memory: panels of 128-byte rows, in which the 16-byte chunk c of row r lies at chunk c XOR (r % 8). Rows that
// hold no token, and channels past the head size, are zeros.
//
// The product of a query and a key is  RowScales::scale * (the key's scale) * (their codes' dot product) +
// RowScales::shift.
#pragma once

#include "rules/visibility.h"

namespace foveal::cuda {

constexpr int kQuantizedRows = 64, kQuantizedKeys = 128, kQuantizedPanelBytes = 128;

struct RowScales {
  float scale;
  float shift;  // the query times the mean that was taken from the keys
};

// A key's scale is shared by the 16 keys that one thread's accumulators hold in one half of a tile.
constexpr int key_scale_index(int key_in_tile) { return key_in_tile % 8 / 2 * 2 + key_in_tile / 64; }

// A tile of V has a row for each channel. Its keys are in the order in which threads hold their weights.
constexpr int value_column(int key_in_tile) {
  return key_in_tile / 16 * 16 + key_in_tile % 8 / 2 * 4 + key_in_tile % 16 / 8 * 2 + key_in_tile % 2;
}

struct QuantizedSizes {
  int dim, v_dim;

  constexpr int panels() const { return ceil_div(dim, kQuantizedPanelBytes); }
  constexpr int query_code_bytes() const { return panels() * kQuantizedRows * kQuantizedPanelBytes; }
  constexpr int key_code_bytes() const { return panels() * kQuantizedKeys * kQuantizedPanelBytes; }

  // The codes, and then one RowScales for each row, or the 8 scales of the keys.
  constexpr int query_bytes() const { return query_code_bytes() + kQuantizedRows * int(sizeof(RowScales)); }
  constexpr int key_bytes() const { return key_code_bytes() + 8 * int(sizeof(float)); }
  constexpr int value_bytes() const { return round_up(v_dim, 8) * kQuantizedKeys; }

  constexpr int key_pitch() const { return round_up(key_bytes(), 128); }
  constexpr int value_scale_pitch() const { return round_up(v_dim, 128); }  // floats
};

// Blocks of queries start at multiples of 64 rows of their sequence, and tiles at multiples of 128 keys. Only those
// exist that hold a query or a live key.
struct Quantized {
  QuantizedSizes sizes;
  char *q, *k, *v;
  float* v_scales;                              // [sequence, KV head, value_scale_pitch]
  i64 q_blocks, key_tiles;                      // of one head, over all sequences
  int blocks_per_sequence, tiles_per_sequence;  // that a sequence has beyond those that its packed offset accounts for

  FOVEAL_INLINE i64 first_block(const rules::Sequence& s) const {
    return quotient(s.q_start, kQuantizedRows) + i64(s.index) * blocks_per_sequence;
  }
  // Where the tile of key 0 would be, if it were live.
  FOVEAL_INLINE i64 first_tile(rules::Features f, const rules::Problem& p, const rules::Sequence& s) const {
    const int packed = !p.cache_lengths && !f.staged ? quotient(s.kv_start, kQuantizedKeys) : 0;
    return packed + i64(s.index) * tiles_per_sequence - quotient(rules::live_keys(f, p, s).begin, kQuantizedKeys);
  }

  FOVEAL_INLINE char* queries(int head, i64 block) const { return q + (head * q_blocks + block) * sizes.query_bytes(); }
  FOVEAL_INLINE char* keys(int kv_head, i64 tile) const { return k + (kv_head * key_tiles + tile) * sizes.key_pitch(); }
  FOVEAL_INLINE char* values(int kv_head, i64 tile) const {
    return v + (kv_head * key_tiles + tile) * sizes.value_bytes();
  }
  FOVEAL_INLINE float* value_scales(const rules::Problem& p, int sequence, int kv_head) const {
    return v_scales + (i64(sequence) * p.kv_heads + kv_head) * sizes.value_scale_pitch();
  }
};

}  // namespace foveal::cuda
