#include "core/lower.h"

#include <bit>
#include <cmath>
#include <optional>

#include "rules/sequence.h"

namespace foveal::core {
namespace {

using rules::Element;
using rules::Problem;
using rules::View;

static_assert(kBadLength == rules::kBadLength && kBadPage == rules::kBadPage && kBadPosition == rules::kBadPosition);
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

Limit tightest(Limit limit, std::optional<std::int64_t> bound, const char* bound_name, std::int64_t mask_size) {
  if (bound && *bound < limit.tokens) limit = {*bound, bound_name};
  if (mask_size != 1 && mask_size < limit.tokens) limit = {mask_size, "the shape of mask"};
  return limit;
}

void lower_queries(const Call& call, const Sizes& sizes, Problem& p) {
  const Sequences& sequences = call.options.sequences;
  p.features.element = element_of(call.tensors.q.dtype);
  p.features.ragged = sequences.q_offsets || sequences.q_lengths || call.cache != nullptr;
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
  p.max_q_len = int(query_limit(call, sizes.q_rows).tokens);
  p.q_offsets = indices_of(sequences.q_offsets);
  p.q_lengths = indices_of(sequences.q_lengths);
}

void lower_keys(const Call& call, Problem& p) {
  const Tensor& offsets = call.options.sequences.kv_offsets;
  p.k = tokens_view(call.tensors.k);
  p.v = tokens_view(call.tensors.v);
  p.kv_offsets = offsets ? indices_of(offsets) : p.q_offsets;
  p.lengths_include_new = true;
  if (p.q_offsets && !offsets) p.max_kv_len = min(p.max_kv_len, p.max_q_len);
}

void lower_cache(const KVCache& cache, const Tensors& tensors, Problem& p) {
  p.k = tokens_view(cache.k);
  p.v = tokens_view(cache.v);
  p.new_k = optional_tokens_view(tensors.k);
  p.new_v = optional_tokens_view(tensors.v);
  p.cache_lengths = indices_of(cache.lengths);
  p.left_padding = indices_of(cache.left_padding);
  p.lengths_include_new = cache.lengths_include_new || !tensors.k;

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
}

// A window stays a bound even while the sequences are shorter, so that outgrowing it needs no new kernel.
void lower_mask(const Call& call, Problem& p) {
  const Mask& mask = call.options.mask;
  const Causal causal = mask.causal.value_or(call.cache != nullptr ? Causal::kBottomRight : Causal::kNone);
  const auto reach = [](std::optional<std::int64_t> side) {
    return int(min<i64>(side.value_or(kMaxTokens), kMaxTokens));
  };
  p.top_left = causal == Causal::kTopLeft;
  p.reach_left = reach(mask.window.left);
  p.reach_right = causal == Causal::kNone ? reach(mask.window.right) : 0;
  if (p.max_q_len <= 1 && !p.top_left) p.reach_right = kMaxTokens;  // no key comes after a lone query
  p.features.left_bound = p.reach_left < kMaxTokens;
  p.features.right_bound = p.reach_right < kMaxTokens;

  p.features.mask = mask.dense ? element_of(mask.dense.dtype) : Element::kNone;
  p.mask = view_of(mask.dense, -4, -2, -3, -1);
}

void lower_score(const Options& options, Problem& p) {
  const Score& score = options.score;
  p.scale = float(score.scale ? *score.scale : 1 / std::sqrt(p.dim));
  p.softcap = float(score.softcap);
  p.sinks = view_of(score.sinks, kNoAxis, kNoAxis, -1, kNoAxis);
  const bool float_mask = options.mask.dense && options.mask.dense.dtype != DType::kBool;
  p.features.softcap = p.softcap > 0;
  p.features.logits = p.features.softcap || float_mask || p.scale <= 0;
}

void lower_rope(const Rope& rope, Problem& p) {
  if (!rope.table) return;
  p.features.rope = rope.style == Rope::Style::kGptj ? rules::RopeStyle::kGptj : rules::RopeStyle::kNeox;
  p.rope_table = reinterpret_cast<const float*>(address_if_given(rope.table));
  p.rope_positions = int(rope.table.shape[0]);
  p.rope_dim = 2 * int(rope.table.shape[1]);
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

Limit query_limit(const Call& call, std::int64_t q_rows) {
  const Options& options = call.options;
  return tightest({q_rows, "the shape of q"}, options.sequences.max_q_len, "max_q_len",
                  size_of(options.mask.dense, -2));
}

Limit key_limit(const Call& call, std::int64_t kv_rows) {
  const Options& options = call.options;
  return tightest({kv_rows, call.cache != nullptr ? "the capacity of the cache" : "the shape of k"},
                  options.sequences.max_kv_len, "max_kv_len", size_of(options.mask.dense, -1));
}

Problem lower(const Call& call, const Sizes& sizes) {
  Problem p{};
  lower_queries(call, sizes, p);
  if (p.batch == 0) {
    lower_no_sequences(p);
    return p;
  }
  p.kv_rows = int(sizes.kv_rows);
  p.max_kv_len = int(key_limit(call, sizes.kv_rows).tokens);
  if (call.cache != nullptr) {
    lower_cache(*call.cache, call.tensors, p);
  } else {
    lower_keys(call, p);
  }
  lower_mask(call, p);
  lower_score(call.options, p);
  lower_rope(call.options.rope, p);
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
