#include "core/tensors.h"

#include <algorithm>

#include "core/errors.h"

namespace foveal {

Tensor core::row_major(std::span<const std::int64_t> shape) {
  if (shape.empty() || shape.size() > Tensor::kMaxRank) {
    refuse("shape has ", shape.size(), " axes; it must have 1 to 4");
  }
  Tensor tensor{.rank = int(shape.size())};
  std::ranges::copy(shape, tensor.shape.begin());
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    if (__builtin_mul_overflow(stride, tensor.shape[axis], &stride)) {
      refuse("shape is ", shape_of(tensor), "; its sizes must multiply to less than 2^63");
    }
  }
  return tensor;
}

Tensor contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device) {
  const Tensor layout = core::row_major(shape);
  return {const_cast<void*>(data), dtype, device, layout.rank, layout.shape, layout.strides};
}

}  // namespace foveal
