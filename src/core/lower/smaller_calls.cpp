// The sizes at which compiling ahead plans a call.
#include <bit>
#include <set>

#include "core/lower.h"
#include "core/schema.h"

namespace foveal::core {
namespace {

using Int = std::int64_t;

struct Extents {
  Int batch, queries, keys;  // the last two are of the longest sequence
};

// Every count up to `dense`, then two in each octave, where plans change slowly, and `most` itself.
std::set<Int> counts_up_to(Int most, Int dense) {
  std::set<Int> counts{most};
  for (Int count = 1; count < most; count += count < dense ? 1 : Int(std::bit_floor(u64(count)) / 2))
    counts.insert(count);
  return counts;
}

// With `compacts` the axes outside this one close up, as in a tensor that was allocated at the smaller size.
void shrink(Tensor& tensor, int negative_axis, Int size, bool compacts) {
  const int axis = tensor.rank + negative_axis;
  if (axis < 0 || tensor.shape[axis] <= size) return;
  const Int span = tensor.shape[axis] * tensor.strides[axis];
  for (Int& stride : tensor.strides) {
    if (compacts && span > 0 && stride % span == 0) stride = stride / tensor.shape[axis] * size;
  }
  tensor.shape[axis] = size;
}

// Lowers afresh, since lowering treats a lone query and an axis of size 1 specially. The tensors that are not shrunk
// here choose no kernel by their sizes, so they may stay too large, and the smaller call is not validated.
rules::Problem lower_smaller(Arguments call, Sizes sizes, Extents to, bool compacts_keys) {
  auto& [q, k, v, out, lse] = call.tensors;
  Mask& mask = call.options.mask;
  const auto rows_for = [&](Int tokens) { return call.options.sequences.q_offsets ? to.batch - 1 + tokens : tokens; };
  call.options.sequences.max_q_len = to.queries;
  call.options.sequences.max_kv_len = to.keys;
  sizes.batch = to.batch;
  sizes.q_rows = min(sizes.q_rows, rows_for(to.queries));

  const auto shrink_tokens = [&](Tensor& tensor, Int rows, bool compacts) {
    shrink(tensor, kTokenAxis, rows, compacts);
    shrink(tensor, -4, to.batch, compacts);
  };
  for (Tensor* tensor : {&q, &out, &call.options.gate}) shrink_tokens(*tensor, sizes.q_rows, true);
  if (!call.cache) {
    sizes.kv_rows = min(sizes.kv_rows, rows_for(to.keys));
    for (Tensor* tensor : {&k, &v}) shrink_tokens(*tensor, sizes.kv_rows, compacts_keys);
  } else {
    sizes.new_rows = min(sizes.new_rows, sizes.own_new_len ? rows_for(to.keys) : sizes.q_rows);
    for (Tensor* tensor : {&k, &v}) shrink_tokens(*tensor, sizes.new_rows, true);
    if (!call.cache->page_table && !call.cache->ring && compacts_keys) {
      sizes.kv_rows = to.keys;
      for (Tensor* tensor : {&call.cache->k, &call.cache->v}) shrink_tokens(*tensor, to.keys, true);
    }
  }

  const auto shrink_mask = [&](Tensor& tensor, Int rows_per_entry, Int keys_per_entry) {
    if (!tensor) return;
    shrink(tensor, -1, ceil_div(to.keys, keys_per_entry), compacts_keys);
    shrink(tensor, -2, ceil_div(to.queries, rows_per_entry), compacts_keys);
    shrink(tensor, -4, to.batch, compacts_keys);
  };
  shrink_mask(mask.dense, 1, 1);
  shrink_mask(mask.block_map.keep, mask.block_map.rows, mask.block_map.keys);
  if (KeyList& list = mask.key_list; list.indices) {
    shrink(list.indices, -2, ceil_div(to.queries, list.rows), compacts_keys);
    shrink(list.counts, -1, ceil_div(to.queries, list.rows), compacts_keys);
  }
  if (mask.bit_mask.layout == BitMask::Layout::kRows) shrink_mask(mask.bit_mask.words, 1, 32);
  return lower(call.call(), sizes);
}

}  // namespace

void for_each_smaller_problem(const Call& largest, Backend backend,
                              const std::function<void(const rules::Problem&)>& visit) {
  const Sizes sizes = validate(largest, backend, Purpose::kPlan);
  visit(lower(largest, sizes));
  const KVCache* cache = largest.cache;
  const Arguments arguments{largest.tensors, cache ? std::optional(*cache) : std::nullopt, largest.options};
  const Int most_queries = query_limit(largest, sizes).tokens, most_keys = key_limit(largest, sizes).tokens;
  if (sizes.batch == 0 || most_queries == 0 || most_keys == 0) return;
  // The caller may slice its largest keys and masks, or allocate smaller ones. Pages are the same either way.
  const bool may_be_sliced = !cache || !cache->page_table || largest.options.mask.dense;

  constexpr Int kMostDecodeQueries = 64;
  for (const Int queries : counts_up_to(most_queries, kMostDecodeQueries)) {
    std::set<Int> key_counts{most_keys};
    for (const Int history : {0, 32, 64}) key_counts.insert(min(queries + history, most_keys));
    for (Int history = 128; queries + history < most_keys; history *= 4) key_counts.insert(queries + history);
    if (!cache || !largest.tensors.k) key_counts.insert({1, min<Int>(64, most_keys)});  // as in cross attention
    for (const Int batch : counts_up_to(sizes.batch, 4)) {
      for (const Int keys : key_counts) {
        visit(lower_smaller(arguments, sizes, {batch, queries, keys}, true));
        if (may_be_sliced) visit(lower_smaller(arguments, sizes, {batch, queries, keys}, false));
      }
    }
  }
}

}  // namespace foveal::core
