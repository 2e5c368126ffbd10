// The size of an output's axis, as an expression in the sizes of the inputs.
#pragma once

#include <cstdint>
#include <vector>

namespace foveal::trt {

struct DimExpr {
  enum class Op { kConstant, kInput, kSum, kProduct, kCeilDiv };

  DimExpr(std::int64_t constant) : value(constant) {}  // NOLINT(google-explicit-constructor): numbers are expressions
  DimExpr(Op op, const DimExpr& left, const DimExpr& right) : op(op), operands{left, right} {}

  static DimExpr of_input(int input, int axis) {
    DimExpr dim(axis);
    dim.op = Op::kInput;
    dim.input = input;
    return dim;
  }

  Op op = Op::kConstant;
  std::int64_t value = 0;  // the constant, or the input's axis
  int input = 0;
  std::vector<DimExpr> operands;
};

inline DimExpr operator+(const DimExpr& a, const DimExpr& b) { return {DimExpr::Op::kSum, a, b}; }
inline DimExpr operator*(const DimExpr& a, const DimExpr& b) { return {DimExpr::Op::kProduct, a, b}; }
inline DimExpr divide_up(const DimExpr& a, const DimExpr& b) { return {DimExpr::Op::kCeilDiv, a, b}; }

using ShapeExpr = std::vector<DimExpr>;

}  // namespace foveal::trt
