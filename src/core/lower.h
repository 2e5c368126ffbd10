// From validated arguments to the plain data that kernels take. The code is in lower/.
#pragma once

#include <functional>
#include <span>

#include "core/validate.h"

namespace foveal::core {

// An option that cannot change the result turns on no feature.
// An axis of size 1 gets a stride of 0, whatever the caller's was, except that a lone channel counts as contiguous.
// The Problem of a call with float64 tensors only serves to check values, and reaches no kernel.
rules::Problem lower(const Call& call, const Sizes& sizes);
// One sequence of new tokens, with no queries to attend.
rules::Problem lower_write(const Tensor& k, const Tensor& v, const KVCache& cache, const Tensor& slots,
                           const Sizes& sizes);
rules::PrefixProblem lower_prefix_search(const KVCache& cache, const Tensor& prefixes);
rules::MergeProblem lower_merge(std::span<const Partial> parts, const Partial& result);

// For compiling ahead. Visits the call, and samples of those with the same options and no more sequences, queries or
// keys.
void for_each_smaller_problem(const Call& largest, Backend backend,
                              const std::function<void(const rules::Problem&)>& visit);

}  // namespace foveal::core
