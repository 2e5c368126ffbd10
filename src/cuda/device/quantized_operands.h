// Q, K and V in 8 bits, as the quantise kernels leave them in the workspace and the prefill kernels read them.
//
// Each block of queries and each tile of keys or values is one run of bytes, laid out as the tensor cores want it in
// shared memory: panels of 128-byte rows, in which the 16-byte chunk c of row r lies at chunk c XOR (r % 8). Rows that
// hold no token, and channels from the head size up to a multiple of 64, are zeros.
//
// The product of a query and a key is  RowScales::scale * (the key's scale) * (their codes' dot product) +
// RowScales::shift.
#pragma once

#include "rules/eight_bit.h"

namespace foveal::cuda {

constexpr int kQuantizedRows = 64, kQuantizedKeys = rules::kCodeTileKeys, kQuantizedPanelBytes = 128;

// Where a byte of a row lies, in panels that have `rows` rows.
constexpr int code_offset(u32 rows, u32 row, u32 byte) {
  return int((byte / kQuantizedPanelBytes * rows + row) * kQuantizedPanelBytes +
             (byte % kQuantizedPanelBytes ^ row % 8 * 16));
}

// The same in V, whose panels are half as wide. So a *half* of a tile, 64 keys, can be copied alone.
constexpr int kHalfKeys = kQuantizedKeys / 2, kValuePanelBytes = 64;
constexpr int value_offset(u32 rows, u32 row, u32 byte) {
  return int((byte / kValuePanelBytes * rows + row) * kValuePanelBytes + (byte % kValuePanelBytes ^ row / 2 % 4 * 16));
}

// With Sol, a sequence's pooled keys follow its own as more keys, from the next tile on.
FOVEAL_INLINE int first_pooled_code(const rules::Sequence& s) { return round_up(s.keys.end, kQuantizedKeys); }

struct alignas(8) RowScales {
  float scale;
  float shift;  // the query times the mean that was taken from the keys
};

// A tile of V has a row for each channel. Its keys are in the order in which threads hold P.
// On a GPU with no FP8 they are float16 instead, in their own order.
constexpr int value_column(int key_in_tile) {
  return key_in_tile / 16 * 16 + key_in_tile % 8 / 2 * 4 + key_in_tile % 16 / 8 * 2 + key_in_tile % 2;
}

struct QuantizedSizes {
  int dim, v_dim;
  int value_element_bytes = 1;

  constexpr int panels() const { return ceil_div(dim, kQuantizedPanelBytes); }
  constexpr int query_code_bytes() const { return panels() * kQuantizedRows * kQuantizedPanelBytes; }
  constexpr int key_code_bytes() const { return panels() * kQuantizedKeys * kQuantizedPanelBytes; }

  // The codes, and then one RowScales for each row, or the scales of the keys.
  constexpr int query_bytes() const { return query_code_bytes() + kQuantizedRows * int(sizeof(RowScales)); }
  constexpr int key_bytes() const { return key_code_bytes() + rules::kKeyScalesPerTile * int(sizeof(float)); }
  constexpr int value_rows() const { return round_up(v_dim, 8); }
  constexpr int value_bytes() const { return value_rows() * kQuantizedKeys * value_element_bytes; }

  constexpr int key_pitch() const { return round_up(key_bytes(), 128); }
  constexpr int value_scale_pitch() const { return round_up(v_dim, 128); }  // floats
};

// Where each sequence's tiles of 128 tokens lie among those of one head.
struct TileSlots {
  rules::Indices offsets{};   // if there are any, a sequence starts where its packed tokens do
  int rows = 0, history = 0;  // that the offsets may reach, and that each sequence has beyond those
  int each = 0;               // slots of a sequence, beyond those that its offset accounts for
  int count = 0;

  FOVEAL_INLINE int first(int sequence) const {
    const int token = offsets ? clamp(offsets[sequence], 0, rows) + sequence * history : 0;
    return quotient(token, kQuantizedKeys) + sequence * each;
  }

  struct Owner {
    int sequence, tile;  // the tile may lie outside the sequence
  };
  FOVEAL_INLINE Owner owner_of(int slot, int batch) const {
    int low = offsets ? 0 : quotient(slot, each);
    for (int high = offsets ? batch : 0; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (first(middle) <= slot ? low : high) = middle;
    }
    return {low, slot - first(low)};
  }
};

// Blocks of queries start at multiples of 64 rows of their sequence, and tiles at multiples of 128 keys. Only those
// are written that hold a query or a live key.
struct Quantized {
  static constexpr int kBlocksPerSlot = kQuantizedKeys / kQuantizedRows;

  QuantizedSizes sizes;
  char *q, *k, *v;
  float* v_scales;  // [sequence, KV head, value_scale_pitch]
  TileSlots query_slots, key_slots;

  FOVEAL_INLINE i64 first_block(const rules::Sequence& s) const {
    return i64{kBlocksPerSlot} * query_slots.first(s.index);
  }
  // Where the tile of key 0 would be, if it were live.
  FOVEAL_INLINE i64 first_tile(const rules::Features& f, const rules::Problem& p, const rules::Sequence& s) const {
    return key_slots.first(s.index) - quotient(rules::live_keys(f, p, s).begin, kQuantizedKeys);
  }

  FOVEAL_INLINE char* queries(int head, i64 block) const {
    return q + (i64{head} * kBlocksPerSlot * query_slots.count + block) * sizes.query_bytes();
  }
  FOVEAL_INLINE char* keys(int kv_head, i64 tile) const {
    return k + (i64{kv_head} * key_slots.count + tile) * sizes.key_pitch();
  }
  FOVEAL_INLINE char* values(int kv_head, i64 tile) const {
    return v + (i64{kv_head} * key_slots.count + tile) * sizes.value_bytes();
  }
  FOVEAL_INLINE float* value_scales(const rules::Problem& p, int sequence, int kv_head) const {
    return v_scales + (i64(sequence) * p.kv_heads + kv_head) * sizes.value_scale_pitch();
  }
};

}  // namespace foveal::cuda
