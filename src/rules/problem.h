// A validated call, as every kernel sees it. Plain data, which is passed to the GPU by value.
#pragma once

#include "rules/features.h"

namespace foveal::rules {

// [batch, token, head, channel], with strides in bytes. A packed tensor has a batch stride of 0. In a cache the batch
// is the page.
struct View {
  char* data;
  i64 batch, token, head, channel;

  FOVEAL_INLINE char* row(i64 b, i64 t, i64 h) const { return data + b * batch + t * token + h * head; }

  // Field by field, since on a GPU a choice between references would force the problem into local memory.
  FOVEAL_INLINE static View either(bool first, const View& a, const View& b) {
    return {first ? a.data : b.data, first ? a.batch : b.batch, first ? a.token : b.token, first ? a.head : b.head,
            first ? a.channel : b.channel};
  }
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

// One int32 for each token of q. A packed tensor has a batch stride of 0. Strides count elements.
struct TokenIndices {
  const int* data;
  i64 batch, token, axis;

  FOVEAL_INLINE int at(i64 b, i64 t, i64 a = 0) const { return data[b * batch + t * token + a * axis]; }
};

struct RopeRules {
  int first_channel;
  i64 table_stride;  // floats between the tables of two sequences
  TokenIndices positions;
  Indices axes, offsets;
  int axis_count;
};

struct InputRules {
  View q_bias, k_bias, v_bias;  // each optional; only heads and channels
  View q_norm, k_norm;          // each optional, float32; only channels, and heads with features.across_heads
  float norm_epsilon;
  View logn;  // float32; only tokens
  int logn_positions;
};

struct PatternRules {
  int chunk, sink_tokens;  // Problem::reach_left does not count the sink tokens
  Indices prefix_lengths;

  int block_size, local_blocks, vertical_stride, head_step;  // head_step < vertical_stride

  View block_map;  // a token is a block of rows, and a channel one of keys
  int map_rows, map_keys;

  View bits;                // a channel is a word. kFragments uses only `data`.
  int bit_words, bit_rows;  // per row; and, with kFragments, the padded rows
  Indices first_bit_rows;

  View tree;  // a channel is a word
  int tree_words;
  TokenIndices depths;
};

struct ListRules {
  View entries, counts;  // int32. A token is a block of rows, a head a block of heads, and a channel an entry.
  int width;             // entries per list
  int rows, heads;       // of the queries that share a list. `heads` is 1, Problem::group or Problem::heads.
  int keys;              // per entry
  int key_end;           // the first key or slot that the shapes do not have
};

// All but the first three are the results of the passes of rules/sol.h. A token is a block of keys.
struct SolRules {
  float tau;
  int ranges;
  View keep;                         // int32; a token is a range, and a channel one of its ends
  View keys, values;                 // the means, in q's dtype
  View exact;                        // u32, like ListRules::entries, with a bit for each block of keys
  View means, variances, log_sizes;  // float32, with adjacent tokens
};

struct BiasRules {
  View slopes;  // float32; only sequences and heads
  float slope_factor;

  View table;                  // a token is a query's position, and a channel a key's or a bucket
  int table_rows, table_keys;  // without buckets
  int buckets, max_distance;   // buckets: on one side of the query
  float buckets_per_octave;    // (buckets - buckets / 2) / log2(max_distance / (buckets / 2))
  bool bidirectional;
};

// One int32 or int64 for each new token.
struct Slots {
  const void* data;
  i64 stride;
  bool is_int64;

  FOVEAL_INLINE i64 operator[](i64 i) const {
    return is_int64 ? static_cast<const i64*>(data)[i * stride] : static_cast<const int*>(data)[i * stride];
  }
};

struct CacheRules {
  int new_rows;  // the extent of new_k's token axis

  const int* v_table;
  i64 v_sequence_stride, v_entry_stride;
  char *second_k, *second_v;
  int second_pages;

  int ring_start, ring_size;

  View indirection;  // a batch is a request, a head a beam, and a token a slot
  int beam_width;
  Indices prompt_lengths;

  int staged_history;  // with packed queries, the rows of the staged copy that a sequence has beyond its q_len

  Slots slots;
};

struct ScaleRules {
  View q, k, v;      // each optional, float32; only sequences and heads. An 8-bit input or cache is multiplied by them.
  const float* out;  // optional: an 8-bit or 4-bit output is multiplied by it before it is rounded
  u8* out_blocks;    // NVFP4's scale factors
  int first_out_token;  // the row of out_blocks that the call's first token takes
  bool q_by_kv_head;    // the heads of a group share q's scale
};

struct Problem {
  Features features;
  int batch, heads, kv_heads, group;  // group = heads / kv_heads
  int dim, v_dim;

  View q, out;
  View lse;           // optional, float32; it has no channels
  View k, v;          // the keys and values to attend to: the cache, if there is one
  View new_k, new_v;  // optional: tokens to append to the cache. A latent cache has no new_v.

  int q_rows,
      kv_rows;  // the extent of the token axis: S, T or a sequence's slots in the cache, which a ring can outgrow
  int max_q_len, max_kv_len;  // upper bounds, which are the lengths themselves unless features.ragged
  Indices q_offsets, kv_offsets, q_lengths;
  Indices cache_lengths, left_padding;
  bool lengths_include_new;  // or there are no new tokens
  bool products_must_pay;    // a backend drops features.products where q's dtype is faster
  Element list_products;  // a call with a key list has these in place of features.products, since few kernels take them
  PageTable page_table;

  bool top_left;                // query 0 lines up with key 0, rather than the last with the last
  int reach_left, reach_right;  // how many keys a query sees on each side of its own
  View mask;                    // a token is a query, and a channel a key. Broadcast axes have a stride of 0.

  float scale, softcap;
  View sinks;  // optional, float32; it has only heads

  const float* rope_table;  // [rope_positions, rope_dim / 2, (cos, sin)]
  int rope_positions, rope_dim;

  Indices kv_lengths;  // like kv_offsets, it describes new_k and new_v if there is a cache
  RopeRules rope;
  InputRules inputs;
  PatternRules pattern;
  BiasRules bias;
  CacheRules cache;
  ScaleRules scales;
  u32* status;  // on a GPU, collects the bits of faults
  ListRules list;
  View k_blocks, v_blocks;  // the block scales of a cache that has them. A channel is a block.
  SolRules sol;
  View rope_cos, rope_sin;  // with features.cos_and_sin. A token is a position, and a channel a pair.
  View gate;                // with features.gate; indexed like `out`
  View v_norm;              // like InputRules::q_norm
  View prefixes;            // optional: see rules/prefix_search.h
  Indices table_rows;       // with features.borrows_pages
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
