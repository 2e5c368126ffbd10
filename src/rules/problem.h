// A validated call, as every kernel sees it. Plain data, which is passed to the GPU by value.
#pragma once

#include "rules/basics.h"

namespace foveal::rules {

enum class Element : u8 { kNone, kBool, kFloat16, kBFloat16, kFloat32 };

FOVEAL_INLINE constexpr int bytes_of(Element element) {
  return element == Element::kFloat32 ? 4 : element == Element::kBool ? 1 : element == Element::kNone ? 0 : 2;
}

enum class RopeStyle : u8 { kNone, kNeox, kGptj };

// Which rules apply. On the GPU these are constants that select a variant; on the CPU they are tested once per tile.
struct Features {
  Element element = Element::kNone;  // of q, k, v and out
  Element mask = Element::kNone;     // of the dense mask
  bool left_bound = false;           // Problem::reach_left limits the keys
  bool right_bound = false;          // Problem::reach_right does; causal attention is a reach of 0
  bool softcap = false;
  bool logits = false;  // scores become logits before the softmax, which otherwise applies a positive scale itself
  bool ragged = false;  // lengths live in memory: offsets, q_lengths or a cache
  bool paged = false;   // there is a page table
  RopeStyle rope = RopeStyle::kNone;

  bool operator==(const Features&) const = default;
};

// [batch, token, head, channel], with strides in bytes. A packed tensor has a batch stride of 0. In a cache the batch
// is the page.
struct View {
  char* data;
  i64 batch, token, head, channel;

  FOVEAL_INLINE char* row(i64 b, i64 t, i64 h) const { return data + b * batch + t * token + h * head; }
};

// One int32 per sequence. Absent if `data` is null.
struct Indices {
  const int* data;
  i64 stride;

  FOVEAL_INLINE explicit operator bool() const { return data != nullptr; }
  FOVEAL_INLINE int operator[](i64 i) const { return data[i * stride]; }
};

struct PageTable {
  const int* data;
  i64 sequence_stride, entry_stride;
  int width;       // entries per sequence
  int page_size;   // tokens
  int page_shift;  // log2(page_size), or -1 if that is no power of two
  int pages;       // in the pool
};

struct Problem {
  Features features;
  int batch, heads, kv_heads, group;  // group = heads / kv_heads
  int dim, v_dim;

  View q, out;
  View lse;           // optional, float32; it has no channels
  View k, v;          // the keys and values to attend to: the cache, if there is one
  View new_k, new_v;  // optional: tokens to append to the cache, laid out like q

  int q_rows, kv_rows;        // the extent of the token axis: S, T or the capacity of a sequence's cache
  int max_q_len, max_kv_len;  // upper bounds, which are the lengths themselves unless features.ragged
  Indices q_offsets, kv_offsets, q_lengths;
  Indices cache_lengths, left_padding;
  bool lengths_include_new;  // or there are no new tokens
  PageTable page_table;

  bool top_left;                // query 0 lines up with key 0, rather than the last with the last
  int reach_left, reach_right;  // how many keys a query sees on each side of its own
  View mask;                    // a token is a query, and a channel a key. Broadcast axes have a stride of 0.

  float scale, softcap;
  View sinks;  // optional, float32; it has only heads

  const float* rope_table;  // [rope_positions, rope_dim / 2, (cos, sin)]
  int rope_positions, rope_dim;
};

// One operand of a merge, or its result.
struct MergePart {
  View out, lse;
  Element element;
};

struct MergeProblem {
  static constexpr int kMaxParts = 32;

  MergePart parts[kMaxParts], result;
  int count, batch, tokens, heads, v_dim;
};

}  // namespace foveal::rules
