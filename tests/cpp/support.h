// Host tensors that own their memory, for tests.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <random>
#include <vector>

#include "core/validate/tensor_checks.h"
#include "foveal/foveal.h"
#include "reference/elements.h"

namespace foveal::test {

using Shape = std::initializer_list<std::int64_t>;
using Values = std::vector<double>;
using reference::Index;

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN(), kInf = std::numeric_limits<double>::infinity();

// In row-major order. An index lines up with the tensor's last axes.
template <class Visit>
void for_each_index(const Tensor& tensor, Visit visit) {
  using core::size_of;
  for (std::int64_t a = 0; a < size_of(tensor, -4); ++a) {
    for (std::int64_t b = 0; b < size_of(tensor, -3); ++b) {
      for (std::int64_t c = 0; c < size_of(tensor, -2); ++c) {
        for (std::int64_t d = 0; d < size_of(tensor, -1); ++d) visit(Index{a, b, c, d});
      }
    }
  }
}

inline Values values_of(const Tensor& tensor) {
  Values values;
  for_each_index(tensor, [&](const Index& index) { values.push_back(reference::load(tensor, index)); });
  return values;
}

// Hands out contiguous tensors, which live as long as it does. Each is an allocation of exactly its size, so that
// AddressSanitizer sees a stray access.
class Arena {
 public:
  template <class Generate>
  Tensor generated(DType dtype, Shape shape, Generate generate) {
    Tensor tensor = contiguous(nullptr, dtype, shape);
    tensor.data = blocks_.emplace_back(tensor.shape[0] * tensor.strides[0] * core::bytes_of(dtype)).data();
    for_each_index(tensor, [&](const Index& index) { reference::store(tensor, index, generate(index)); });
    return tensor;
  }
  Tensor filled(DType dtype, Shape shape, double value) {
    return generated(dtype, shape, [=](const Index&) { return value; });
  }
  Tensor listed(DType dtype, Shape shape, const Values& values) {
    return generated(dtype, shape, [&, next = 0](const Index&) mutable { return values.at(next++); });
  }
  Tensor ints(const Values& values) { return listed(DType::kInt32, {std::ssize(values)}, values); }
  Tensor floats(const Values& values) { return listed(DType::kFloat32, {std::ssize(values)}, values); }
  Tensor random(DType dtype, Shape shape) {
    return generated(dtype, shape, [&](const Index&) { return normal_(generator_); });
  }

  // Every byte that has been handed out.
  std::vector<std::vector<char>> snapshot() const { return blocks_; }

 private:
  std::vector<std::vector<char>> blocks_;
  std::mt19937 generator_;
  std::normal_distribution<double> normal_;
};

// An infinity or a NaN is near only to its like.
inline testing::AssertionResult near(const Values& actual, const Values& expected, double tolerance) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << "there are " << actual.size() << " values, not " << expected.size();
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double a = actual[i], e = expected[i];
    if (a != e && !(std::abs(a - e) <= tolerance) && !(std::isnan(a) && std::isnan(e))) {
      return testing::AssertionFailure() << "value " << i << " is " << a << ", not " << e;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace foveal::test
