#include "plugin/buffer.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <span>

#include "foveal/foveal.h"
#include "plugin/errors.h"
#include "plugin/kernels.h"

namespace foveal::trt {
namespace {

template <class Sizes>
std::string in_brackets(const Sizes& sizes) {
  std::string text;
  for (const std::int64_t size : sizes)
    text += (text.empty() ? "" : ", ") + (size == kAny ? "any" : std::to_string(size));
  return "[" + text + "]";
}

bool is_empty(const Tensor& tensor) { return std::count(&tensor.shape[0], &tensor.shape[0] + tensor.rank, 0) > 0; }

// A null pointer, as in workspace sizing, stays null.
Tensor advanced(Tensor tensor, std::int64_t elements) {
  if (tensor.data) tensor.data = static_cast<char*>(tensor.data) + elements * bytes_of(tensor.dtype);
  return tensor;
}

Tensor checked_view(const Buffer& buffer, Tensor view, std::int64_t first) {
  std::int64_t last = first;
  for (int axis = 0; axis < view.rank; ++axis) last += (view.shape[axis] - 1) * view.strides[axis];
  if (is_empty(view)) return view;
  if (buffer.data && (first < 0 || (last + 1) * bytes_of(view.dtype) > std::int64_t(buffer.bytes()))) {
    refuse(buffer.name, " has shape ", in_brackets(buffer.shape), "; it must hold at least ", last + 1, " elements");
  }
  return advanced(view, first);
}

const Buffer& named(const std::vector<Buffer>& buffers, std::string_view name) {
  static const Buffer absent;
  const auto found = std::ranges::find(buffers, name, &Buffer::name);
  return found == buffers.end() ? absent : *found;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, Type type) {
  constexpr std::array kNames{"float32", "float16",  "int8",  "int32", "bool", "uint8",
                              "fp8",     "bfloat16", "int64", "int4",  "fp4"};
  return std::size_t(type) < kNames.size() ? out << kNames[std::size_t(type)] : out << "type " << int(type);
}

std::size_t bytes_of(Type type, std::int64_t elements) {
  constexpr std::array kBits{32, 16, 8, 32, 8, 8, 8, 16, 64, 4, 4};
  return ceil_div<std::size_t>(elements * kBits.at(std::size_t(type)), 8);
}

int bytes_of(DType dtype) {
  if (dtype == DType::kFloat64) return 8;
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? 2 : 1;
}

std::string shape_text(const Tensor& tensor) { return in_brackets(std::span(tensor.shape).first(tensor.rank)); }

std::int64_t Buffer::elements() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

DType Buffer::dtype() const {
  switch (type) {
    case Type::kFloat32:
      return DType::kFloat32;
    case Type::kFloat16:
      return DType::kFloat16;
    case Type::kBFloat16:
      return DType::kBFloat16;
    case Type::kInt32:
      return DType::kInt32;
    case Type::kInt8:
      return DType::kInt8;
    case Type::kBool:
      return DType::kBool;
    case Type::kFloat8:
      return DType::kFloat8E4M3;
    case Type::kFloat4:
      return DType::kFloat4E2M1x2;
    default:
      refuse<TypeError>(name, " is ", type, ", which no tensor of Foveal's can be");
  }
}

void Buffer::expect(Axes sizes) const {
  const auto fits = [](std::int64_t size, std::int64_t wanted) { return wanted == kAny || size == wanted; };
  if (*this && !std::ranges::equal(shape, sizes, fits)) {
    refuse(name, " has shape ", in_brackets(shape), "; it must be ", in_brackets(sizes));
  }
}

Tensor Buffer::view() const {
  if (!*this) return {};
  if (rank() > Tensor::kMaxRank) refuse(name, " has shape ", in_brackets(shape), "; it must have at most 4 axes");
  Tensor tensor{.data = data, .dtype = dtype(), .device = device, .rank = std::max(rank(), 1), .shape = {1}};
  std::ranges::copy(shape, tensor.shape.begin());
  if (type == Type::kFloat4) tensor.shape[tensor.rank - 1] /= 2;
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; stride *= tensor.shape[axis--]) tensor.strides[axis] = stride;
  return tensor;
}

Tensor Buffer::view(Axes sizes, std::int64_t first) const {
  return *this ? checked_view(*this, contiguous(data, dtype(), sizes, device), first) : Tensor{};
}

Tensor Buffer::view(Axes sizes, Axes strides, std::int64_t first) const {
  if (!*this) return {};
  Tensor tensor = contiguous(data, dtype(), sizes, device);
  std::copy_n(strides.begin(), tensor.rank, tensor.strides.begin());
  return checked_view(*this, tensor, first);
}

const Buffer& Buffers::input(std::string_view name) const { return named(inputs, name); }
const Buffer& Buffers::output(std::string_view name) const { return named(outputs, name); }

Tensor slice(const Tensor& tensor, int axis, std::int64_t first, std::int64_t count) {
  if (!tensor) return {};
  if (first < 0 || count < 0 || first + count > tensor.shape[axis]) {
    refuse("a tensor has shape ", shape_text(tensor), "; its axis ", axis, " must hold ", count, " entries from ",
           first, " on");
  }
  Tensor part = tensor;
  part.shape[axis] = count;
  return is_empty(part) ? part : advanced(part, first * tensor.strides[axis]);
}

Tensor permute(const Tensor& tensor, std::initializer_list<int> order) {
  Tensor result = tensor;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    result.shape[axis] = tensor.shape[order.begin()[axis]];
    result.strides[axis] = tensor.strides[order.begin()[axis]];
  }
  return result;
}

}  // namespace foveal::trt
