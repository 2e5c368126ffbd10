#include "foveal/tensor.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace foveal {

Tensor contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device) {
  if (shape.size() == 0 || shape.size() > Tensor::kMaxRank) {
    throw std::invalid_argument("shape has " + std::to_string(shape.size()) + " axes; it must have 1 to 4");
  }
  Tensor tensor{.data = const_cast<void*>(data), .dtype = dtype, .device = device, .rank = int(shape.size())};
  std::ranges::copy(shape, tensor.shape.begin());
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    stride *= tensor.shape[axis];
  }
  return tensor;
}

}  // namespace foveal
