// What a call computes. docs/contract.md defines every field.
//
// B is the batch size, S the tokens of a sequence, T those of a packed batch, H and Hkv the query and KV heads, and D
// and Dv the head sizes of K and V.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/tensor.h"

namespace foveal {

// All are [B, S, heads, channels] or, with Sequences::q_offsets, packed as [T, heads, channels].
struct Tensors {
  Tensor q{};
  Tensor k{}, v{};  // in cached_attention the new tokens, or absent to only read the cache
  Tensor out{};
  Tensor lse{};  // optional, float32: [B, H, S], or [H, T] if packed
};

// Sequences of unequal length. Output rows that belong to no sequence become zero.
struct Sequences {
  Tensor q_offsets{};   // int32 [B + 1]: sequence b is the packed rows from q_offsets[b] up to q_offsets[b + 1]
  Tensor kv_offsets{};  // the same for k and v; q_offsets if absent
  Tensor q_lengths{};   // int32 [B], without packing: only the first q_lengths[b] rows of q are tokens
  std::optional<std::int64_t> max_q_len{}, max_kv_len{};  // upper bounds; tight ones give a better plan
};

enum class Causal {
  kNone,
  kBottomRight,  // the last query sees the last key
  kTopLeft,      // the first query sees only the first key
};

// A query at position p sees the keys from p - left to p + right, inclusive. An absent side has no bound.
struct Window {
  std::optional<std::int64_t> left{}, right{};
};

struct Mask {
  std::optional<Causal> causal{};  // by default kNone in attention, and kBottomRight in cached_attention
  Window window{};
  Tensor dense{};  // broadcasts to [B, H, Sq, Sk]. Bool: true keeps. Float: added to the scores.
};

struct Score {
  std::optional<double> scale{};  // 1 / sqrt(D) by default
  double softcap = 0;             // if positive, a scaled score x becomes softcap * tanh(x / softcap)
  Tensor sinks{};                 // float32 [H]: a logit that joins the softmax and has no value
};

// Rotates the first R channels of q and of the new k. Only cached_attention takes it.
struct Rope {
  enum class Style {
    kNeox,  // pair i is channels i and i + R / 2
    kGptj,  // pair i is channels 2 i and 2 i + 1
  };
  Tensor table{};  // float32 [positions, R / 2, 2], contiguous: the cosine and the sine of each pair's angle
  Style style = Style::kNeox;
};

struct Options {
  Sequences sequences{};
  Mask mask{};
  Score score{};
  Rope rope{};
};

// Strided pages, a page table and lengths. With no page table the cache is linear: sequence b owns page b.
struct KVCache {
  Tensor k{}, v{};                   // [pages, page size, Hkv, D or Dv], with any strides
  Tensor lengths{};                  // int32 [B]: the tokens already stored. A call does not advance them.
  Tensor page_table{};               // optional, int32 [B, pages per sequence]
  Tensor left_padding{};             // optional, int32 [B]: the slots before a sequence's first token
  bool lengths_include_new = false;  // `lengths` already count this call's tokens
};

}  // namespace foveal
