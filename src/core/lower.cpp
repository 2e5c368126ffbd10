#include "core/lower.h"

#include <bit>
#include <cmath>
#include <optional>

#include "core/limits.h"
#include "rules/sequence.h"

namespace foveal::core {
namespace {

using rules::Element;
using rules::Problem;
using rules::View;

static_assert(kBadLength == rules::kBadLength && kBadPage == rules::kBadPage && kBadPosition == rules::kBadPosition &&
              kBadBeam == rules::kBadBeam);
static_assert(kMaxPartials == rules::MergeProblem::kMaxParts);

Element element_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return Element::kFloat16;
    case DType::kBFloat16:
      return Element::kBFloat16;
    case DType::kFloat32:
      return Element::kFloat32;
    case DType::kBool:
      return Element::kBool;
    case DType::kFloat8E4M3:
      return Element::kE4M3;
    case DType::kInt8:
      return Element::kInt8;
    case DType::kFloat4E2M1x2:
      return Element::kNvfp4;
    default:
      return Element::kNone;
  }
}

// Along a negative axis, in elements.
i64 stride_of(const Tensor& tensor, int axis) {
  return size_of(tensor, axis) > 1 ? tensor.strides[tensor.rank + axis] : 0;
}

// In a Problem null means absent, but a tensor that is only planned with may be given and yet have no memory.
char* address_if_given(const Tensor& tensor) {
  alignas(256) static char stand_in;
  return !tensor ? nullptr : tensor.data != nullptr ? static_cast<char*>(tensor.data) : &stand_in;
}

// Takes the tensor's negative axis for each of the view's. kNoAxis is one that every tensor lacks.
constexpr int kNoAxis = -Tensor::kMaxRank - 1;
View view_of(const Tensor& tensor, int batch, int token, int head, int channel) {
  if (!tensor) return {};
  const i64 bytes = bytes_of(tensor.dtype);
  return {address_if_given(tensor), stride_of(tensor, batch) * bytes, stride_of(tensor, token) * bytes,
          stride_of(tensor, head) * bytes, stride_of(tensor, channel) * bytes};
}

View lse_view(const Tensor& lse) { return view_of(lse, -3, -1, -2, kNoAxis); }

View optional_tokens_view(const Tensor& tensor) {
  View view = view_of(tensor, -4, kTokenAxis, kHeadAxis, kChannelAxis);
  if (tensor && size_of(tensor, kChannelAxis) == 1) view.channel = bytes_of(tensor.dtype);
  return view;
}

View tokens_view(const Tensor& tensor) {
  View view = optional_tokens_view(tensor);
  view.data = static_cast<char*>(tensor.data);
  return view;
}

rules::Indices indices_of(const Tensor& tensor) {
  return {reinterpret_cast<const int*>(address_if_given(tensor)), stride_of(tensor, -1)};
}

// The last axes are [B, S], or [T] if packed. One more may stand before them.
rules::TokenIndices token_indices_of(const Tensor& tensor, bool packed) {
  return {indices_of(tensor).data, packed ? 0 : stride_of(tensor, -2), stride_of(tensor, -1),
          stride_of(tensor, packed ? -2 : -3)};
}

View scores_view(const Tensor& mask) { return view_of(mask, -4, -2, -3, -1); }
View heads_view(const Tensor& tensor) { return view_of(tensor, kNoAxis, kNoAxis, kHeadAxis, kChannelAxis); }
View per_head_view(const Tensor& tensor) { return view_of(tensor, -2, kNoAxis, -1, kNoAxis); }

// An empty mask limits every sequence to no scores, and kernels must not read it.
bool has_entries(const Tensor& mask) { return mask && !is_empty(mask); }

int at_most_max_tokens(std::optional<std::int64_t> count) {
  return int(min<i64>(count.value_or(kMaxTokens), kMaxTokens));
}

DType working_dtype(const Tensors& tensors) {
  if (!kQuantizedInputs.contains(tensors.q.dtype)) return tensors.q.dtype;
  return tensors.out.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
}

void lower_queries(const Call& call, const Sizes& sizes, Problem& p) {
  const Sequences& sequences = call.options.sequences;
  p.features.element = element_of(working_dtype(call.tensors));
  p.features.ragged = sequences.q_offsets || sequences.q_lengths || sequences.kv_lengths || call.cache != nullptr;
  p.features.invariant = call.options.batch_invariant;
  p.batch = int(sizes.batch);
  p.heads = int(sizes.heads);
  p.kv_heads = int(sizes.kv_heads);
  p.group = p.heads / p.kv_heads;
  p.dim = int(sizes.dim);
  p.v_dim = int(sizes.v_dim);
  p.q = tokens_view(call.tensors.q);
  p.out = tokens_view(call.tensors.out);
  p.lse = lse_view(call.tensors.lse);
  p.q_rows = int(sizes.q_rows);
  p.max_q_len = int(query_limit(call, sizes).tokens);
  p.q_offsets = indices_of(sequences.q_offsets);
  p.q_lengths = indices_of(sequences.q_lengths);
}

void lower_keys(const Call& call, const Sizes& sizes, Problem& p) {
  p.kv_rows = int(sizes.kv_rows);
  p.max_kv_len = int(key_limit(call, sizes).tokens);
  p.kv_offsets = indices_of(call.options.sequences.kv_offsets);
  p.kv_lengths = indices_of(call.options.sequences.kv_lengths);
  if (call.cache != nullptr) return;
  p.k = tokens_view(call.tensors.k);
  p.v = tokens_view(call.tensors.v);
  p.lengths_include_new = true;
  if (p.q_offsets && !p.kv_offsets) {
    p.kv_offsets = p.q_offsets;
    p.max_kv_len = min(p.max_kv_len, p.max_q_len);
  }
}

void lower_cache(const KVCache& cache, const Tensors& tensors, const Sizes& sizes, Problem& p) {
  p.k = tokens_view(cache.k);
  p.v = tokens_view(cache.v);
  p.new_k = optional_tokens_view(tensors.k);
  p.new_v = optional_tokens_view(tensors.v);
  p.cache_lengths = indices_of(cache.lengths);
  p.left_padding = indices_of(cache.left_padding);
  p.lengths_include_new = cache.lengths_include_new || !tensors.k;
  p.features.own_new_len = sizes.own_new_len;
  p.features.latent = sizes.latent;
  p.features.cyclic = cache.ring.has_value();
  p.cache.new_rows = int(sizes.new_rows);
  p.cache.ring_start = int(sizes.ring_start);
  p.cache.ring_size = int(sizes.ring_size);
}

void lower_pages(const KVCache& cache, Problem& p) {
  const Tensor& table = cache.page_table;
  const auto page_size = u32(cache.k.shape[1]);
  p.features.paged = bool(table);
  p.page_table = {.data = indices_of(table).data,
                  .sequence_stride = stride_of(table, -2),
                  .entry_stride = stride_of(table, -1),
                  .width = int(size_of(table, -1)),
                  .page_size = int(page_size),
                  .page_shift = std::has_single_bit(page_size) ? std::countr_zero(page_size) : -1,
                  .pages = int(cache.k.shape[0])};

  p.features.two_tables = bool(cache.v_page_table);
  p.cache.v_table = indices_of(cache.v_page_table).data;
  p.cache.v_sequence_stride = stride_of(cache.v_page_table, -2);
  p.cache.v_entry_stride = stride_of(cache.v_page_table, -1);

  if (!has_entries(cache.second_k)) return;
  p.features.two_pools = true;
  p.cache.second_k = static_cast<char*>(cache.second_k.data);
  p.cache.second_v = static_cast<char*>(cache.second_v.data);
  p.cache.second_pages = int(cache.second_k.shape[0]);
  if (p.page_table.pages > 1) return;
  // The pools share their strides, which the first is too small to show.
  const auto laid_out_like = [](View first, const Tensor& second) {
    View view = tokens_view(second);
    view.data = first.data;
    return view;
  };
  p.k = laid_out_like(p.k, cache.second_k);
  p.v = laid_out_like(p.v, cache.second_v);
}

void lower_beams(const Beams& beams, Problem& p) {
  p.cache.beam_width = int(size_of(beams.indirection, -2));
  p.features.beams = p.cache.beam_width > 1;
  if (!p.features.beams) return;
  p.cache.indirection = view_of(beams.indirection, -3, -1, -2, kNoAxis);
  p.cache.prompt_lengths = indices_of(beams.prompt_lengths);
}

void lower_rope(const Rope& rope, Problem& p) {
  if (!rope.table) return;
  p.features.rope = rope.style == Rope::Style::kGptj ? rules::RopeStyle::kGptj : rules::RopeStyle::kNeox;
  p.features.own_positions = rope.positions || rope.position_offsets || rope.table.rank == 4;
  p.rope_table = reinterpret_cast<const float*>(address_if_given(rope.table));
  p.rope_positions = int(size_of(rope.table, -3));
  p.rope_dim = 2 * int(size_of(rope.table, -2));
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
  if (call.tensors.k) {  // what a cache holds has had its turn
    inputs.k_bias = heads_view(given.qkv_bias.k);
    inputs.v_bias = heads_view(given.qkv_bias.v);
    inputs.k_norm = heads_view(given.qk_norm.k);
  }
  inputs.norm_epsilon = float(given.qk_norm.epsilon);
  inputs.logn = view_of(given.logn, kNoAxis, -1, kNoAxis, kNoAxis);
  inputs.logn_positions = int(size_of(given.logn, -1));
  p.features.input_bias =
      inputs.q_bias.data != nullptr || inputs.k_bias.data != nullptr || inputs.v_bias.data != nullptr;
  p.features.norm = inputs.q_norm.data != nullptr || inputs.k_norm.data != nullptr;
  p.features.logn = bool(given.logn);
}

void lower_output(const Call& call, Problem& p) {
  if (!kQuantizedOutputs.contains(call.tensors.out.dtype)) return;
  const Quantization& given = call.options.quantization;
  p.features.output = element_of(call.tensors.out.dtype);
  p.scales.out = reinterpret_cast<const float*>(address_if_given(given.out_scale));
  p.scales.out_blocks = static_cast<u8*>(given.out_block_scales.data);
  p.scales.first_out_token = int(given.first_out_token);
}

void lower_quantization(const Call& call, Problem& p) {
  const Quantization& given = call.options.quantization;
  if (given.precision != Precision::kNative) {
    p.features.products = given.precision == Precision::kEightBit ? Element::kInt8 : Element::kE4M3;
  }
  if (kQuantizedInputs.contains(call.tensors.q.dtype)) {
    p.features.input = p.features.products = Element::kE4M3;
    p.scales.q = per_head_view(given.qkv_scales.q);
    p.scales.k = per_head_view(given.qkv_scales.k);
    p.scales.v = per_head_view(given.qkv_scales.v);
  } else if (const KVCache* cache = call.cache; cache != nullptr && kQuantizedCaches.contains(cache->k.dtype)) {
    p.features.stored = element_of(cache->k.dtype);
    p.scales.k = per_head_view(cache->k_scale);
    p.scales.v = per_head_view(p.features.latent ? cache->k_scale : cache->v_scale);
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
  p.sinks = per_head_view(score.sinks);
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
  // No key comes after a lone query, but that it is alone depends on its batch mates.
  const bool lone_query = p.max_q_len <= 1 && !p.top_left && !p.features.invariant;
  if (lone_query || mask.tree.words) p.reach_right = kMaxTokens;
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

void lower_mask(const Call& call, Problem& p) {
  const Mask& mask = call.options.mask;
  lower_left_bound(call, p);
  lower_right_bound(call, p);
  lower_blocks(mask, p);
  lower_bits(mask, p);
  p.features.mask = mask.dense ? element_of(mask.dense.dtype) : Element::kNone;
  p.mask = scores_view(mask.dense);
}

// Packed rows and no sequence: every row becomes zero. Kernels see one empty sequence, since the only offset has a
// stride of 0, and so need no case for an empty batch.
void lower_no_sequences(Problem& p) {
  p.batch = 1;
  p.k = p.q;
  p.v = p.out;
  p.lengths_include_new = true;
  p.reach_left = p.reach_right = kMaxTokens;
  p.scale = 1;
}

rules::MergePart merge_part(const Partial& part) {
  return {tokens_view(part.out), lse_view(part.lse), element_of(part.out.dtype)};
}

}  // namespace

Problem lower(const Call& call, const Sizes& sizes) {
  Problem p{};
  lower_queries(call, sizes, p);
  lower_output(call, p);
  if (p.batch == 0) {
    lower_no_sequences(p);
    return p;
  }
  lower_keys(call, sizes, p);
  if (call.cache != nullptr) {
    lower_cache(*call.cache, call.tensors, sizes, p);
    lower_pages(*call.cache, p);
    lower_beams(call.cache->beams, p);
  }
  lower_rope(call.options.rope, p);
  lower_inputs(call, p);
  lower_quantization(call, p);
  lower_score(call.options, p);
  lower_mask(call, p);  // last, since what it keeps depends on the rest
  return p;
}

rules::MergeProblem lower_merge(std::span<const Partial> parts, const Partial& result) {
  rules::MergeProblem p{};
  for (const Partial& part : parts) p.parts[p.count++] = merge_part(part);
  p.result = merge_part(result);
  p.batch = int(size_of(result.out, -4));
  p.tokens = int(size_of(result.out, kTokenAxis));
  p.heads = int(size_of(result.out, kHeadAxis));
  p.v_dim = int(size_of(result.out, kChannelAxis));
  return p;
}

}  // namespace foveal::core
