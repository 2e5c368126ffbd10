// The memory that a view covers, and whether two views share any.
#pragma once

#include <cstdint>

#include "foveal/tensor.h"

namespace foveal::core {

// No address space is larger, and a sum of many offsets below this still fits in 64 bits.
constexpr int kMaxSpanBits = 56;

// From a view's lowest byte up to, but not including, `end`. Other views may lie in its gaps.
struct Footprint {
  const char* name;
  const Tensor* tensor;
  std::uintptr_t begin, end;

  bool meets(const Footprint& other) const { return begin < other.end && other.begin < end; }
};

// Refuses a view that spans too much. The tensor's rank and dtype must be valid, and no size negative.
Footprint footprint_of(const char* name, const Tensor& tensor);

// Whether an element of one view shares a byte with an element of the other. This is a knapsack problem, so the search
// is bounded: it may give up and say yes for views that interleave with unrelated strides.
bool overlap(const Footprint& a, const Footprint& b);

}  // namespace foveal::core
