#include "foveal/tensor.h"

#include <algorithm>

#include "core/errors.h"

namespace foveal {

Tensor contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device) {
  if (shape.size() == 0 || shape.size() > Tensor::kMaxRank) {
    core::refuse("shape has ", shape.size(), " axes; it must have 1 to 4");
  }
  Tensor tensor{.data = const_cast<void*>(data), .dtype = dtype, .device = device, .rank = int(shape.size())};
  std::ranges::copy(shape, tensor.shape.begin());
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    if (__builtin_mul_overflow(stride, tensor.shape[axis], &stride)) {
      core::refuse("shape is ", core::shape_of(tensor), "; its sizes must multiply to less than 2^63");
    }
  }
  return tensor;
}

}  // namespace foveal
