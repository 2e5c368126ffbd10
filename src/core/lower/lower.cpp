// The tensors and the cache, and the order of all steps.
#include "core/lower.h"

#include <bit>

#include "core/lower/views.h"
#include "rules/sequence.h"

namespace foveal::core {
namespace {

using rules::Problem;
using rules::View;

static_assert(kBadLength == rules::kBadLength && kBadPage == rules::kBadPage && kBadPosition == rules::kBadPosition &&
              kBadBeam == rules::kBadBeam && kBadScale == rules::kBadScale && kBadEntry == rules::kBadEntry);
static_assert(kMaxPartials == rules::MergeProblem::kMaxParts);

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
  // Both pools have the same strides, but a first pool of one page has lost its page stride. Take the second's.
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

void lower_output(const Call& call, Problem& p) {
  if (!kQuantizedOutputs.contains(call.tensors.out.dtype)) return;
  const Quantization& given = call.options.quantization;
  p.features.output = element_of(call.tensors.out.dtype);
  p.scales.out = reinterpret_cast<const float*>(address_if_given(given.out_scale));
  p.scales.out_blocks = static_cast<u8*>(given.out_block_scales.data);
  p.scales.first_out_token = int(given.first_out_token);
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
  lower_options(call, p);
  return p;
}

Problem lower_write(const Tensor& k, const Tensor& v, const KVCache& cache, const Tensor& slots, const Sizes& sizes) {
  const KVCache pools{.k = cache.k,
                      .v = cache.v,
                      .k_scale = cache.k_scale,
                      .v_scale = cache.v_scale,
                      .k_block_scales = cache.k_block_scales,
                      .v_block_scales = cache.v_block_scales};
  Problem p = lower({{.q = k, .k = k, .v = v}, &pools, {}}, sizes);
  p.features.ragged = false;
  p.features.paged = p.features.by_slots = true;
  p.cache.slots = {slots.data, stride_of(slots, -1), slots.dtype == DType::kInt64};
  return p;
}

rules::PrefixProblem lower_prefix_search(const KVCache& cache, const Tensor& prefixes) {
  static_assert(kPrefixLevels == rules::kPrefixLevels);
  Problem p{};
  lower_pages({.k = cache.k, .page_table = cache.page_table}, p);
  return {p.page_table, indices_of(cache.lengths), view_of(prefixes, -3, -2, kNoAxis, -1), int(prefixes.shape[0])};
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
