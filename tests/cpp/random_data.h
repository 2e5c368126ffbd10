// Tensors in random layouts, for tests.
#pragma once

#include <algorithm>
#include <deque>
#include <numeric>

#include "support.h"

namespace foveal::test {

using Int = std::int64_t;

constexpr DType kDTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

template <class Value>
Tensor filled(const Tensor& tensor, Value value) {
  for_each_index(tensor, [&](const Index& i) { reference::store(tensor, i, value(i)); });
  return tensor;
}

// Owns tensors and draws their contents.
class Data {
 public:
  explicit Data(unsigned seed) : random_(seed) {}

  int below(Int limit) { return int(random_() % limit); }
  bool one_in(int n) { return below(n) == 0; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  double normal() { return normal_(random_); }

  // All NaN, in an allocation with no slack, so that a sanitizer sees any stray access. A scattered tensor has its
  // axes in any order, and perhaps gaps.
  Tensor blank(DType dtype, const std::vector<Int>& shape, bool scattered = false) {
    Tensor tensor{.dtype = dtype, .rank = int(shape.size())};
    std::vector<int> axes(shape.size());
    std::iota(axes.rbegin(), axes.rend(), 0);
    if (scattered) std::shuffle(axes.begin(), axes.end(), random_);
    Int size = 1;
    for (const int axis : axes) {
      tensor.shape[axis] = shape[axis];
      tensor.strides[axis] = size += scattered ? below(2) : 0;
      size *= shape[axis];
    }
    tensor.data = memory_.emplace_back(size * core::bytes_of(dtype), char(0xFF)).data();
    return tensor;
  }

  Tensor normal(DType dtype, const std::vector<Int>& shape, bool scattered = false) {
    return filled(blank(dtype, shape, scattered), [&](const Index&) { return normal(); });
  }

  Tensor uniform(const std::vector<Int>& shape, double low, double high, bool scattered = false) {
    std::uniform_real_distribution<double> uniform(low, high);
    return filled(blank(DType::kFloat32, shape, scattered), [&](const Index&) { return uniform(random_); });
  }

  Tensor words(const std::vector<Int>& shape, bool scattered = false) {
    return filled(blank(DType::kInt32, shape, scattered), [&](const Index&) { return int(random_()); });
  }

  Tensor indices(const std::vector<int>& values) {
    return filled(blank(DType::kInt32, {Int(values.size())}), [&](const Index& i) { return values[i[3]]; });
  }

  Tensor copy(const Tensor& tensor, bool scattered = false) {
    return filled(blank(tensor.dtype, {tensor.shape.begin(), tensor.shape.begin() + tensor.rank}, scattered),
                  [&](const Index& i) { return reference::load(tensor, i); });
  }

  std::vector<int> permutation(int size) {
    std::vector<int> order(size);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_);
    return order;
  }

 private:
  std::mt19937 random_;
  std::normal_distribution<double> normal_;
  std::deque<std::vector<char>> memory_;
};

}  // namespace foveal::test
