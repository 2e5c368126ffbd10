// Calls whose tensors have shapes and no memory, and their Problems.
#pragma once

#include "core/lower.h"
#include "support.h"

namespace foveal::test {

inline Tensor planned(Shape shape, DType dtype = DType::kBFloat16) { return contiguous(nullptr, dtype, shape); }

inline Tensors planned_call(int q_len, int kv_len) {
  return {planned({2, q_len, 4, 64}), planned({2, kv_len, 1, 64}), planned({2, kv_len, 1, 64}),
          planned({2, q_len, 4, 64})};
}

inline KVCache planned_cache() {
  return {planned({9, 48, 1, 64}), planned({9, 48, 1, 64}), planned({2}, DType::kInt32),
          planned({2, 4}, DType::kInt32)};
}

inline rules::Problem lowered(const Tensors& tensors, const Options& options = {}, const KVCache* cache = nullptr) {
  const core::Call call{tensors, cache, options};
  return core::lower(call, core::validate(call, Backend::kAuto, core::Purpose::kPlan));
}

}  // namespace foveal::test
