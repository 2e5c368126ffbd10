// The most queries and keys that a call's tensors and bounds allow.
#include "core/validate.h"

#include <optional>

namespace foveal::core {
namespace {

constexpr std::int64_t kBitsPerWord = 32;

void tighten(Limit& limit, const char* source, std::optional<std::int64_t> tokens) {
  if (tokens && *tokens < limit.tokens) limit = {*tokens, source};
}

// The tokens that a tensor's negative axis has entries for.
std::optional<std::int64_t> span_of(const Tensor& tensor, int axis, std::int64_t tokens_per_entry = 1) {
  if (!tensor) return std::nullopt;
  return min(size_of(tensor, axis), kMaxCount) * tokens_per_entry;
}

std::optional<std::int64_t> span_unless_broadcast(const Tensor& tensor, int axis, std::int64_t tokens_per_entry = 1) {
  return size_of(tensor, axis) == 1 ? std::nullopt : span_of(tensor, axis, tokens_per_entry);
}

}  // namespace

Limit query_limit(const Call& call, const Sizes& sizes) {
  const Mask& mask = call.options.mask;
  Limit limit{sizes.q_rows, "the shape of q"};
  tighten(limit, "max_q_len", call.options.sequences.max_q_len);
  tighten(limit, "the shape of mask", span_unless_broadcast(mask.dense, -2));
  tighten(limit, "the shape of block_map.keep", span_unless_broadcast(mask.block_map.keep, -2, mask.block_map.rows));
  tighten(limit, "the shape of bit_mask.words", span_unless_broadcast(mask.bit_mask.words, -2));
  tighten(limit, "the shape of tree.words", span_of(mask.tree.words, -1, kBitsPerWord));
  if (const KeyList& list = mask.key_list; list.indices) {
    tighten(limit, "the shape of key_list.indices", span_unless_broadcast(list.indices, -2, list.rows));
    tighten(limit, "the shape of key_list.counts", span_unless_broadcast(list.counts, -1, list.rows));
  }
  return limit;
}

Limit key_limit(const Call& call, const Sizes& sizes) {
  const Mask& mask = call.options.mask;
  Limit limit{sizes.kv_rows, "the shape of k"};
  if (call.cache != nullptr && call.cache->ring) {
    limit = {kMaxCount, "a cyclic cache"};
  } else if (call.cache != nullptr) {
    limit.source = "the capacity of the cache";
    tighten(limit, "the shape of cache.beams.indirection", span_of(call.cache->beams.indirection, -1));
  }
  tighten(limit, "max_kv_len", call.options.sequences.max_kv_len);
  tighten(limit, "the shape of mask", span_unless_broadcast(mask.dense, -1));
  tighten(limit, "the shape of block_map.keep", span_unless_broadcast(mask.block_map.keep, -1, mask.block_map.keys));
  tighten(limit, "the shape of bit_mask.words", span_of(mask.bit_mask.words, -1, kBitsPerWord));
  return limit;
}

}  // namespace foveal::core
