// Everything that a call can be refused for. Only the checks of values read a tensor's memory. The code is in
// validate/.
#pragma once

#include <cstdint>
#include <span>

#include "core/backend.h"
#include "core/validate/tensor_checks.h"

namespace foveal::core {

// The sizes that validation finds. Each means what it does in rules::Problem.
struct Sizes {
  std::int64_t batch, heads, kv_heads, dim, v_dim;
  std::int64_t q_rows, kv_rows, new_rows;
  std::int64_t ring_start, ring_size;
  bool own_new_len, latent;
};

Sizes validate(const Call& call, Backend backend, Purpose purpose);
Sizes validate_write(const Tensor& k, const Tensor& v, const KVCache& cache, const Tensor& slots, Backend backend);
void validate_prefix_search(const KVCache& cache, const Tensor& prefixes, Backend backend);
void validate_merge(std::span<const Partial> parts, const Partial& result, Backend backend);

// The most tokens that a sequence may have, and the argument that sets this limit.
struct Limit {
  std::int64_t tokens;
  const char* source;
};

Limit query_limit(const Call& call, const Sizes& sizes);
Limit key_limit(const Call& call, const Sizes& sizes);

// Whether cache.k is meant to hold DeepSeek's records, for heads of `dim` channels.
bool holds_records(const Tensor& pool, std::int64_t dim);

// How many lists a query has for all its heads: 1, Hkv or H.
inline std::int64_t list_heads(const KeyList& list) { return max(size_of(list.indices, -3), size_of(list.counts, -2)); }

// Without features.ragged no kernel checks that the position tables are long enough, so the host does, from the shapes.
void check_fixed_lengths(const rules::Problem& problem);

// Refuses in host memory what a GPU can only report as a fault: lengths, offsets, page ids, beams, positions,
// scales and key lists.
void check_values(const Call& call, const Sizes& sizes, const rules::Problem& problem);
void check_write_values(const rules::Problem& problem);  // slots and scales

}  // namespace foveal::core
