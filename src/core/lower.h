// From validated arguments to the plain data that kernels take.
#pragma once

#include <cstdint>
#include <span>

#include "core/validate.h"

namespace foveal::core {

// An axis of size 1 gets a stride of 0, whatever the caller's was, except that a lone channel counts as contiguous.
// A float64 call lowers to Element::kNone: its Problem serves to check lengths, and reaches no kernel.
rules::Problem lower(const Call& call, const Sizes& sizes);
rules::MergeProblem lower_merge(std::span<const Partial> parts, const Partial& result);

// The most tokens that a sequence may have, and the argument that says so.
struct Limit {
  std::int64_t tokens;
  const char* source;
};
Limit query_limit(const Call& call, std::int64_t q_rows);
Limit key_limit(const Call& call, std::int64_t kv_rows);

}  // namespace foveal::core
