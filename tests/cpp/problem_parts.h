// What the planners' tests put together into Problems.
#pragma once

#include <bit>

#include "rules/problem.h"

namespace foveal::cuda {

alignas(16) inline char memory[32];  // planning reads no tensor
inline const rules::Indices kIndices{reinterpret_cast<const int*>(memory), 1};

inline rules::View view(int tokens, int heads, int dim, rules::Element element) {
  const i64 bytes = rules::bytes_of(element);
  return {memory, bytes * dim * heads * tokens, bytes * dim * heads, bytes * dim, bytes};
}

inline rules::PageTable pages_of(unsigned size) {
  rules::PageTable table{};
  table.page_size = int(size);
  table.page_shift = std::has_single_bit(size) ? std::countr_zero(size) : -1;
  return table;
}

}  // namespace foveal::cuda
