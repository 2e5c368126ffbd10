// RoPE, the inputs' transforms, quantisation, the score and the mask.
#include <climits>
#include <cmath>
#include <optional>

#include "core/lower/views.h"
#include "core/schema.h"
#include "core/validate.h"
#include "rules/cache_format.h"
#include "rules/sol.h"

namespace foveal::core {
namespace {

using rules::Element;
using rules::Problem;

int at_most_max_tokens(std::optional<std::int64_t> count) {
  return int(min<i64>(count.value_or(kMaxTokens), kMaxTokens));
}

void lower_rope(const Rope& rope, Problem& p) {
  if (!rope.table && !rope.cos) return;
  p.features.rope = rope.style == Rope::Style::kGptj ? rules::RopeStyle::kGptj : rules::RopeStyle::kNeox;
  p.features.own_positions = rope.positions || rope.position_offsets || rope.table.rank == 4 || rope.cos.rank == 3;
  p.rope_table = reinterpret_cast<const float*>(address_if_given(rope.table));
  p.rope_positions = int(rope.cos ? size_of(rope.cos, -2) : size_of(rope.table, -3));
  p.rope_dim = 2 * int(rope.cos ? size_of(rope.cos, -1) : size_of(rope.table, -2));
  if (rope.cos) p.features.cos_and_sin = element_of(rope.cos.dtype);
  p.rope_cos = view_of(rope.cos, -3, -2, kNoAxis, -1);
  p.rope_sin = view_of(rope.sin, -3, -2, kNoAxis, -1);
  p.rope = {.first_channel = int(rope.first_channel),
            .table_stride = stride_of(rope.table, -4),
            .positions = token_indices_of(rope.positions, bool(p.q_offsets)),
            .axes = indices_of(rope.axes),
            .offsets = indices_of(rope.position_offsets),
            .axis_count = rope.axes ? int(rope.positions.shape[0]) : 1};
}

void lower_inputs(const Call& call, Problem& p) {
  const Inputs& given = call.options.inputs;
  rules::InputRules& inputs = p.inputs;
  inputs.q_bias = heads_view(given.qkv_bias.q);
  inputs.q_norm = heads_view(given.qk_norm.q);
  if (call.tensors.k) {  // bias and norm apply only to new K and V
    inputs.k_bias = heads_view(given.qkv_bias.k);
    inputs.v_bias = heads_view(given.qkv_bias.v);
    inputs.k_norm = heads_view(given.qk_norm.k);
    p.v_norm = heads_view(given.qk_norm.v);
  }
  inputs.norm_epsilon = float(given.qk_norm.epsilon);
  p.features.input_bias =
      inputs.q_bias.data != nullptr || inputs.k_bias.data != nullptr || inputs.v_bias.data != nullptr;
  p.features.value_norm = p.v_norm.data != nullptr;
  p.features.norm = inputs.q_norm.data != nullptr || inputs.k_norm.data != nullptr || p.features.value_norm;
  p.features.across_heads = p.features.norm && given.qk_norm.across_heads;
}

// K and V become views of the rows, and their block scales views of the same pool.
void lower_records(Problem& p) {
  using rules::Record584Format, rules::Record656Format;
  const bool is_v4 = p.dim == Record584Format::kChannels;
  p.features.stored = is_v4 ? Element::kRecord584 : Element::kRecord656;
  p.k_blocks = p.k;
  i64 first_scale = Record656Format::kCodedChannels;
  p.k_blocks.channel = sizeof(Record656Format::Scale);
  if (is_v4) {
    p.k.token = Record584Format::kRowBytes;
    first_scale = p.page_table.page_size * p.k.token;
    p.k_blocks.token = Record584Format::kBytes - Record584Format::kRowBytes;
    p.k_blocks.channel = sizeof(Record584Format::Scale);
  }
  if (p.k.data != nullptr) p.k_blocks.data += first_scale;
  p.v = p.k;
  p.v_blocks = p.k_blocks;
}

void lower_stored(const KVCache& cache, Problem& p) {
  if (holds_records(cache.k, p.dim)) return lower_records(p);
  p.features.stored = element_of(cache.k.dtype);
  p.scales.k = per_head_view(cache.k_scale);
  p.scales.v = per_head_view(p.features.latent ? cache.k_scale : cache.v_scale);
  p.k_blocks = optional_tokens_view(cache.k_block_scales);
  p.v_blocks = optional_tokens_view(p.features.latent ? cache.k_block_scales : cache.v_block_scales);
}

void lower_quantization(const Call& call, Problem& p) {
  const Quantization& given = call.options.quantization;
  if (given.precision != Precision::kNative) {
    const bool is_listed = call.options.mask.key_list.indices || call.options.sparsity.tau;
    (is_listed ? p.list_products : p.features.products) =
        given.precision == Precision::kFp8 ? Element::kE4M3 : Element::kInt8;
    p.products_must_pay = given.precision == Precision::kEightBit && !kQuantizedInputs.contains(call.tensors.q.dtype);
  }
  if (kQuantizedInputs.contains(call.tensors.q.dtype)) {
    p.features.input = p.features.products = Element::kE4M3;
    p.scales.q = per_head_view(given.qkv_scales.q);
    p.scales.q_by_kv_head = size_of(given.qkv_scales.q, -1) != p.heads;
    p.scales.k = per_head_view(given.qkv_scales.k);
    p.scales.v = per_head_view(given.qkv_scales.v);
  } else if (const KVCache* cache = call.cache; cache != nullptr && kQuantizedCaches.contains(cache->k.dtype)) {
    lower_stored(*cache, p);
    if (rules::CacheFormat::of(p.features).has_blocks()) p.list_products = p.features.products = Element::kNone;
  }
}

void lower_relative_bias(const RelativeBias& relative, Problem& p) {
  const Tensor& table = relative.table;
  if (!table) return;
  rules::BiasRules& bias = p.bias;
  p.features.relative = table.dtype == DType::kFloat64 ? Element::kFloat32 : element_of(table.dtype);  // see lower.h
  p.features.buckets = relative.max_distance > 0;
  if (!p.features.buckets) {
    bias.table = scores_view(table);
    bias.table_rows = int(table.shape[1]);
    bias.table_keys = int(table.shape[2]);
    return;
  }
  bias.table = heads_view(table);
  bias.bidirectional = relative.bidirectional;
  bias.buckets = int(table.shape[1]) / (relative.bidirectional ? 2 : 1);
  bias.max_distance = int(relative.max_distance);
  const int exact = bias.buckets / 2;
  bias.buckets_per_octave = float((bias.buckets - exact) / std::log2(double(bias.max_distance) / exact));
}

void lower_score(const Options& options, Problem& p) {
  const Score& score = options.score;
  p.scale = float(score.scale ? *score.scale : 1 / std::sqrt(p.dim));
  p.softcap = float(score.softcap);
  p.features.softcap = p.softcap > 0;
  if (score.alibi.slopes) {
    p.features.alibi = true;
    p.bias.slopes = per_head_view(score.alibi.slopes);
    p.bias.slope_factor = score.alibi.scaled ? p.scale : 1;
    p.features.symmetric = score.alibi.symmetric;
  }
  lower_relative_bias(score.relative_bias, p);
  const bool float_mask = options.mask.dense && options.mask.dense.dtype != DType::kBool;
  p.features.logits = p.features.softcap || float_mask || p.features.biased() || p.scale <= 0;
}

// A window or a chunk stays a bound even while the sequences are shorter, so that outgrowing it needs no new kernel.
void lower_left_bound(const Call& call, Problem& p) {
  const Mask& mask = call.options.mask;
  rules::Features& f = p.features;
  p.reach_left = mask.window.left ? at_most_max_tokens(*mask.window.left - mask.sink_tokens) : kMaxTokens;
  p.pattern.chunk = at_most_max_tokens(mask.chunk);
  f.chunked = p.pattern.chunk < kMaxTokens;
  const bool bounded = p.reach_left < kMaxTokens || f.chunked;

  const bool uses_positions = f.rope != rules::RopeStyle::kNone || f.logn || f.biased();
  f.shift = call.cache != nullptr && call.cache->position_shift && uses_positions;
  // A ring keeps sink tokens apart even with no bound, and a shift needs the keys renumbered even with no sink tokens.
  f.sink_tokens = (mask.sink_tokens > 0 && (bounded || f.cyclic)) || (f.shift && bounded);
  p.pattern.sink_tokens = f.sink_tokens ? int(mask.sink_tokens) : 0;
  f.left_bound = bounded || f.sink_tokens;
}

void lower_right_bound(const Call& call, Problem& p) {
  const Mask& mask = call.options.mask;
  const Causal causal = mask.causal.value_or(call.cache != nullptr ? Causal::kBottomRight : Causal::kNone);
  p.top_left = causal == Causal::kTopLeft;
  const bool ends_at_query = causal != Causal::kNone || mask.chunk || mask.block_sparse;
  p.reach_right = ends_at_query ? 0 : at_most_max_tokens(mask.window.right);
  // A lone query needs no causal mask. A batch-invariant call keeps it, since max_q_len depends on the other sequences.
  const bool lone_query = p.max_q_len <= 1 && !p.top_left && !p.features.invariant;
  if (lone_query || mask.tree.words || mask.key_list.slots) p.reach_right = kMaxTokens;
  p.features.right_bound = p.reach_right < kMaxTokens;

  if (!mask.prefix_lengths || !p.features.right_bound) return;
  p.features.prefix = p.features.ragged = true;
  p.pattern.prefix_lengths = indices_of(mask.prefix_lengths);
}

void lower_blocks(const Mask& mask, Problem& p) {
  rules::PatternRules& pattern = p.pattern;
  if (mask.block_sparse && mask.block_sparse->vertical_stride > 1) {
    const BlockSparse& sparse = *mask.block_sparse;
    p.features.block_sparse = true;
    pattern.block_size = int(sparse.block_size);
    pattern.local_blocks = int(sparse.local_blocks);
    pattern.vertical_stride = int(sparse.vertical_stride);
    pattern.head_step = int(sparse.head_step % sparse.vertical_stride);
  }
  if (has_entries(mask.block_map.keep)) {
    p.features.block_map = true;
    pattern.block_map = scores_view(mask.block_map.keep);
    pattern.map_rows = int(mask.block_map.rows);
    pattern.map_keys = int(mask.block_map.keys);
  }
}

void lower_bits(const Mask& mask, Problem& p) {
  rules::PatternRules& pattern = p.pattern;
  if (const BitMask& bits = mask.bit_mask; has_entries(bits.words)) {
    const bool fragments = bits.layout == BitMask::Layout::kTensorRtLlm;
    p.features.bits = fragments ? rules::BitLayout::kFragments : rules::BitLayout::kRows;
    if (bits.first_rows) p.features.ragged = true;
    pattern.bits = scores_view(bits.words);
    pattern.bit_words = at_most_max_tokens(size_of(bits.words, -1));
    pattern.bit_rows = fragments ? int(bits.words.shape[0]) : 0;
    pattern.first_bit_rows = indices_of(bits.first_rows);
  }
  if (const Tree& tree = mask.tree; has_entries(tree.words)) {
    p.features.tree = true;
    pattern.tree = view_of(tree.words, -3, -2, kNoAxis, -1);
    pattern.tree_words = at_most_max_tokens(size_of(tree.words, -1));
    pattern.depths = token_indices_of(tree.depths, bool(p.q_offsets));
  }
}

void lower_key_list(const KeyList& given, Problem& p) {
  if (!given.indices) return;
  p.features.list = given.slots ? rules::ListOf::kSlots : rules::ListOf::kKeys;
  const i64 slots = min<i64>(i64{p.page_table.pages} * p.page_table.page_size, INT_MAX);
  const bool is_one_block = size_of(given.indices, -2) == 1 && size_of(given.counts, -1) == 1;
  p.list = {.entries = scores_view(given.indices),
            .counts = view_of(given.counts, -3, -1, -2, kNoAxis),
            .width = int(size_of(given.indices, -1)),
            // A batch-invariant call keeps its blocks, since their number depends on the other sequences.
            .rows = is_one_block && !p.features.invariant ? kMaxTokens : int(given.rows),
            .heads = p.heads / int(list_heads(given)),
            .keys = int(given.keys),
            .key_end = given.slots         ? int(slots)
                       : p.features.cyclic ? kMaxTokens
                                           : p.kv_rows};
}

// A backend makes the list.
void lower_sol(const Sol& sol, Problem& p) {
  if (!sol.tau) return;
  p.features.list = rules::ListOf::kSol;
  p.features.logits |= p.scale < 0x1p-64F;  // or rules::pooled_term could overflow
  p.list = {.entries = {},
            .counts = {},
            .width = rules::sol_blocks(p.max_kv_len),
            .rows = rules::kSolBlock,
            .heads = 1,
            .keys = rules::kSolBlock,
            .key_end = p.kv_rows};
  p.sol.tau = float(*sol.tau);
  p.sol.ranges = sol.keep ? int(size_of(sol.keep, -2)) : 0;
  p.sol.keep = view_of(sol.keep, -3, -2, kNoAxis, -1);
}

void lower_mask(const Call& call, Problem& p) {
  const Mask& mask = call.options.mask;
  lower_left_bound(call, p);
  lower_right_bound(call, p);
  lower_blocks(mask, p);
  lower_bits(mask, p);
  lower_key_list(mask.key_list, p);
  p.features.mask = mask.dense ? element_of(mask.dense.dtype) : Element::kNone;
  p.mask = scores_view(mask.dense);
}

}  // namespace

void lower_options(const Call& call, Problem& problem) {
  lower_by_schema(call, problem);
  lower_rope(call.options.rope, problem);
  lower_inputs(call, problem);
  lower_quantization(call, problem);
  lower_score(call.options, problem);
  lower_sol(call.options.sparsity, problem);
  lower_mask(call, problem);  // last, since it reads the features that the others have set
  problem.features.checked_tables = problem.features.tables_to_check();
}

}  // namespace foveal::core
