// Questions about a Tensor.
#pragma once

#include <span>

#include "foveal/tensor.h"

namespace foveal::core {

constexpr int bytes_of(DType dtype) {
  using enum DType;
  return dtype == kFloat64 || dtype == kInt64      ? 8
         : dtype == kFloat32 || dtype == kInt32    ? 4
         : dtype == kFloat16 || dtype == kBFloat16 ? 2
                                                   : 1;
}

// Counting from the last axis suits packed and unpacked tensors alike.
constexpr int kTokenAxis = -3, kHeadAxis = -2, kChannelAxis = -1;

// The size of a negative axis. One that the tensor lacks has size 1, as in broadcasting.
inline std::int64_t size_of(const Tensor& tensor, int axis) {
  return tensor.rank + axis < 0 ? 1 : tensor.shape[tensor.rank + axis];
}

inline bool is_empty(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return true;
  }
  return false;
}

// Only the rank, the shape and the strides of `contiguous`.
Tensor row_major(std::span<const std::int64_t> shape);

}  // namespace foveal::core
