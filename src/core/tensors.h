// Questions about a Tensor.
#pragma once

#include <span>

#include "foveal/tensor.h"

namespace foveal::core {

constexpr int bytes_of(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kFloat8E4M3:
    case DType::kInt8:
    case DType::kFloat4E2M1x2:
      return 1;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat64:
      return 8;
    default:
      return 4;
  }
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
