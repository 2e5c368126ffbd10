// A plugin's inputs and outputs, as TensorRT hands them over: row-major, with no gaps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "foveal/tensor.h"

namespace foveal::trt {

// Numbered as nvinfer1::DataType.
enum class Type { kFloat32, kFloat16, kInt8, kInt32, kBool, kUInt8, kFloat8, kBFloat16, kInt64, kInt4, kFloat4 };
std::ostream& operator<<(std::ostream& out, Type type);

using Shape = std::vector<std::int64_t>;
using Axes = std::initializer_list<std::int64_t>;
inline constexpr std::int64_t kAny = -1;

std::size_t bytes_of(Type type, std::int64_t elements);
int bytes_of(DType dtype);
std::string shape_text(const Tensor& tensor);  // as "[2, 3]"

template <class T>
T* data_of(const Tensor& tensor) {
  return static_cast<T*>(tensor.data);
}

struct Buffer {
  void* data = nullptr;
  Type type = Type::kFloat32;
  Shape shape{};
  std::string_view name{};  // empty if the layer has no such input
  Device device{};

  explicit operator bool() const { return !name.empty(); }
  int rank() const { return static_cast<int>(shape.size()); }
  std::int64_t elements() const;
  std::size_t bytes() const { return bytes_of(type, elements()); }
  DType dtype() const;  // kFloat4 gives the dtype of its pairs, which the views below then count

  // Refuses another rank or size, by name.
  void expect(Axes sizes) const;

  // Each gives "not given" for an absent buffer, and refuses a view that would reach outside it.
  Tensor view() const;
  Tensor view(Axes sizes, std::int64_t first = 0) const;
  Tensor view(Axes sizes, Axes strides, std::int64_t first = 0) const;
};

struct Buffers {
  std::vector<Buffer> inputs, outputs;

  // By the name in the plugin's table. One that this layer lacks is absent.
  const Buffer& input(std::string_view name) const;
  const Buffer& output(std::string_view name) const;
};

// `count` entries of an axis, from `first` on. An absent tensor stays absent.
Tensor slice(const Tensor& tensor, int axis, std::int64_t first, std::int64_t count);

// Axis i of the result is axis order[i] of the tensor.
Tensor permute(const Tensor& tensor, std::initializer_list<int> order);

}  // namespace foveal::trt
