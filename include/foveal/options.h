// What a call computes. docs/contract.md defines every field.
//
// B is the batch size, S the tokens of a sequence, T those of a packed batch, H and Hkv the query and KV heads, and D
// and Dv the head sizes of K and V.
//
// Python's keywords and classes have the same names, in the same order, except that its `mask` is Mask::dense.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/tensor.h"

namespace foveal {

// All are [B, S, heads, channels] or, with Sequences::q_offsets, packed as [T, heads, channels].
struct Tensors {
  Tensor q{};
  Tensor k{}, v{};  // in cached_attention the new tokens, however many, or absent to only read the cache
  Tensor out{};     // in q's dtype, or one that Quantization describes
  Tensor lse{};     // optional, float32: [B, H, S], or [H, T] if packed
};

// Sequences of unequal length. Output rows that belong to no sequence become zero.
struct Sequences {
  Tensor q_offsets{};   // int32 [B + 1]: sequence b is the packed rows from q_offsets[b] up to q_offsets[b + 1]
  Tensor kv_offsets{};  // the same for k and v; q_offsets if absent
  Tensor q_lengths{};   // int32 [B], without packing: only the first q_lengths[b] rows of q are tokens
  Tensor kv_lengths{};  // the same for k and v
  std::optional<std::int64_t> max_q_len{}, max_kv_len{};  // upper bounds; tight ones give a better plan
};

// A tensor for each of q, k and v. Any may be absent.
struct QKV {
  Tensor q{}, k{}, v{};
};

// Each head x becomes weight * x / sqrt(mean(x^2) + epsilon).
struct QKNorm {
  Tensor q{}, k{};  // the weights, float32 [D]. Either may be absent.
  double epsilon = 1e-6;
  Tensor v{};  // optional: the same for V, float32 [Dv]
  // The mean is over all of a token's heads, as in OLMo. The weights are then [heads, channels].
  bool across_heads = false;
};

// What happens to q, k and v before the scores, in this order, with RoPE between the norm and logn.
struct Inputs {
  QKV qkv_bias{};  // [heads, channels], in q's dtype
  QKNorm qk_norm{};
  Tensor logn{};  // float32 [positions]: multiplies the query at each position
};

// Rotates R channels of q and of k. foveal/tables.h makes the table, with any scaling.
struct Rope {
  enum class Style {
    kNeox,  // pair i is channels i and i + R / 2
    kGptj,  // pair i is channels 2 i and 2 i + 1
  };
  // float32 [positions, R / 2, 2], contiguous: the cosine and the sine of each pair's angle. With a leading axis B,
  // each sequence has its own.
  Tensor table{};
  Style style = Style::kNeox;
  std::int64_t first_channel = 0;  // of the R
  Tensor axes{};                   // int32 [R / 2]: which of a token's A positions turns each pair (M-RoPE, 2-D RoPE)

  Tensor positions{};         // int32 [B, S] or [T]: each token's row of the table. With `axes`, [A, B, S] or [A, T].
  Tensor position_offsets{};  // int32 [B]: added to every position of a sequence

  // In place of `table`: [positions, R / 2] or [B, positions, R / 2], both float32 or both in q's dtype.
  Tensor cos{}, sin{};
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

// A query in block P sees block J if P - J < local_blocks or (J + head * head_step + 1) % vertical_stride == 0, and no
// key after its own.
struct BlockSparse {
  std::int64_t block_size = 64, local_blocks = 1, vertical_stride = 1, head_step = 0;
};

struct BlockMap {
  Tensor keep{};  // bool; broadcasts to [B, H, ceil(Sq / rows), ceil(Sk / keys)]
  std::int64_t rows = 128, keys = 128;
};

// A mask of one bit per score, which is set to keep it.
struct BitMask {
  enum class Layout {
    kRows,        // [B, H, Sq, ceil(Sk / 32)], whose first axes broadcast; key j is bit j % 32 of word j / 32
    kTensorRtLlm  // [padded rows, 8 ceil(Sk / 256)], contiguous, in the order of TensorRT-LLM's packed mask
  };
  Tensor words{};  // int32
  Layout layout = Layout::kRows;
  Tensor first_rows{};  // kTensorRtLlm, int32 [B]: each sequence's first padded row. By default b * round_up(S, 128).
};

// Speculative decoding. Among the queries' own keys, these bits take the place of the rules that go by position.
struct Tree {
  Tensor words{};   // int32 [B, S, ceil(S / 32)], or [T, ceil(max_q_len / 32)]
  Tensor depths{};  // optional, int32 [B, S] or [T]: a token's position, counted from the first query's
};

// The keys that each block of `rows` queries sees. Entry e shows the `keys` keys from e * keys on, and a negative entry
// none. A key counts as often as it is listed.
struct KeyList {
  Tensor indices{};  // int32 [B, H or Hkv, ceil(Sq / rows), n]; all axes but the last broadcast
  std::int64_t rows = 1, keys = 1;
  Tensor counts{};     // optional, int32; broadcasts to the first three axes: how many first entries of a list are read
  bool slots = false;  // entries count the slots of the cache's pool, page * page size + offset, rather than keys
};

// A query sees a key only if every given rule shows it.
struct Mask {
  std::optional<Causal> causal{};  // by default kNone in attention, and kBottomRight in cached_attention
  Window window{};
  Tensor dense{};  // broadcasts to [B, H, Sq, Sk]. Bool: true keeps. Float: added to the scores.

  std::optional<std::int64_t> chunk{};  // a query sees the keys of its own chunk, up to its own
  Tensor prefix_lengths{};              // int32 [B]: these first keys are exempt from every bound on the right
  std::int64_t sink_tokens = 0;         // these first keys are exempt from those on the left, and count toward a window
  std::optional<BlockSparse> block_sparse{};
  BlockMap block_map{};
  BitMask bit_mask{};
  Tree tree{};
  KeyList key_list{};
};

// Adds slope * (j - p) for the key at position j and the query at position p.
struct Alibi {
  Tensor slopes{};         // float32 [H] or [B, H]; foveal/tables.h makes the usual ones
  bool scaled = false;     // multiplied by Score::scale too
  bool symmetric = false;  // slope * -|j - p|
};

// T5's bias.
struct RelativeBias {
  Tensor table{};  // [H, query positions, key positions] or, with max_distance, [H, buckets]; any float dtype
  std::int64_t max_distance = 0;
  bool bidirectional = false;  // keys after the query have half of the buckets
};

struct Score {
  std::optional<double> scale{};  // 1 / sqrt(D) by default
  double softcap = 0;             // if positive, a scaled score x becomes softcap * tanh(x / softcap)
  Tensor sinks{};                 // float32 [H]: a logit that joins the softmax and has no value
  Alibi alibi{};
  RelativeBias relative_bias{};
};

// What the two matrix products may be rounded to. `explain` says what a call gets.
enum class Precision {
  kNative,    // q's dtype
  kEightBit,  // as kInt8, unless kNative is known to be faster
  kFp8,       // as kInt8, with E4M3 for q and k
  kInt8,      // INT8 for q and k and E4M3 for the weights and v, with scales that each call chooses
};

// q, k and v may all be E4M3, and `out` is then float16 or bfloat16. Any call's `out` may also be E4M3, or NVFP4:
// kFloat4E2M1x2, with a last axis of Dv / 2. An absent scale is 1.
struct Quantization {
  Precision precision = Precision::kNative;
  QKV qkv_scales{};    // float32; broadcast to [B, heads], or q's to [B, Hkv]. An E4M3 input is multiplied by its own.
  Tensor out_scale{};  // float32 [1]: multiplies an E4M3 or NVFP4 result before it is rounded

  // NVFP4's scale for each 16 channels, which the call writes: E4M3 [round_up(tokens, 128), round_up(H Dv / 16, 4)],
  // contiguous, in tiles as Blackwell's tensor cores read them.
  Tensor out_block_scales{};
  std::int64_t first_out_token = 0;  // the token of out_block_scales that belongs to the first row of `out`
};

// Sol-Attn: an approximation, which attends to the blocks of 64 keys that matter most and pools each other block.
struct Sol {
  std::optional<double> tau{};  // turns it on. The higher, the fewer blocks are exact; 1 keeps about a sixth.
  Tensor keep{};  // optional, int32 [n, 2] or [B, n, 2]: ranges of tokens whose keys and queries stay exact
};

constexpr int kPrefixLevels = 4;

struct Options {
  Sequences sequences{};
  Inputs inputs{};
  Rope rope{};
  Mask mask{};
  Score score{};
  Quantization quantization{};
  bool batch_invariant = false;  // a sequence's bits depend on neither the other sequences nor the cache's layout
  Sol sparsity{};
  // The result is multiplied by sigmoid(gate) before any rounding: [B, S, H, Dv or 1] or [T, H, Dv or 1], of any float
  // dtype.
  Tensor gate{};
  // int32 [B, kPrefixLevels, 2], from find_prefixes on the call's page table: sequences read the pages that they share
  // once. The result is that of the plain call.
  Tensor prefixes{};
};

// The token at position j, past the s sink tokens, lies in slot start + (j - s) % size.
struct Ring {
  std::optional<std::int64_t> size{};   // by default every slot from `start` on
  std::optional<std::int64_t> start{};  // s by default
};

// Sequence b * width + w is beam w of request b.
struct Beams {
  Tensor indirection{};     // int32 [B / width, width, slots]: the beam that holds each stored token of a beam
  Tensor prompt_lengths{};  // optional, int32 [B]: this many first tokens are held by beam 0
};

// Strided pages, a page table and lengths. With no page table the cache is linear: sequence b owns page b.
struct KVCache {
  // [pages, page size, Hkv, D or Dv], with any strides. In a latent cache v is a view of k's first channels, and calls
  // pass no v of their own.
  Tensor k{}, v{};
  Tensor lengths{};                  // int32 [B]: the tokens already stored. A call does not advance them.
  Tensor page_table{};               // optional, int32 [B, pages per sequence]
  Tensor left_padding{};             // optional, int32 [B]: the slots before a sequence's first token
  bool lengths_include_new = false;  // `lengths` already count this call's tokens

  Tensor v_page_table{};          // optional: V's own, shaped like page_table
  Tensor second_k{}, second_v{};  // optional: the pages whose id has bit 31 set. Laid out like k and v.
  std::optional<Ring> ring{};     // the cache is cyclic
  bool position_shift = false;    // keys are stored unrotated, and a key's position is its rank among those seen
  Beams beams{};

  // k and v may both be E4M3, E5M2, INT8 or NVFP4. A stored value then stands for itself times its scale: float32 [1]
  // or [Hkv], positive, and 1 if absent. A latent cache has only k_scale. docs/contract.md also has DeepSeek's records.
  Tensor k_scale{}, v_scale{};

  // NVFP4 pools are kFloat4E2M1x2, with a last axis of D / 2 or Dv / 2. These have an E4M3 scale for each 16 channels:
  // [pages, page size, Hkv, D / 16 or Dv / 16]. A latent cache has only the first.
  Tensor k_block_scales{}, v_block_scales{};
};

}  // namespace foveal
