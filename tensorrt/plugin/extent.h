// The size of an output's axis, as an expression in the sizes of the inputs.
#pragma once

#include <cstdint>
#include <vector>

namespace foveal::trt {

struct Extent {
  enum class Op { kConstant, kInput, kSum, kProduct, kCeilDiv };

  Extent(std::int64_t constant) : value(constant) {}  // NOLINT(google-explicit-constructor): numbers are expressions
  Extent(Op op, const Extent& left, const Extent& right) : op(op), operands{left, right} {}

  static Extent of_input(int input, int axis) {
    Extent extent(axis);
    extent.op = Op::kInput;
    extent.input = input;
    return extent;
  }

  Op op = Op::kConstant;
  std::int64_t value = 0;  // the constant, or the input's axis
  int input = 0;
  std::vector<Extent> operands;
};

inline Extent operator+(const Extent& a, const Extent& b) { return {Extent::Op::kSum, a, b}; }
inline Extent operator*(const Extent& a, const Extent& b) { return {Extent::Op::kProduct, a, b}; }
inline Extent divide_up(const Extent& a, const Extent& b) { return {Extent::Op::kCeilDiv, a, b}; }

using Extents = std::vector<Extent>;

}  // namespace foveal::trt
