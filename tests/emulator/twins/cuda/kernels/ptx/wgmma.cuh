// The host twin of src/cuda/kernels/ptx/wgmma.cuh.
#pragma once

#include "builtins.h"

namespace foveal::emulator {

// One thread's operands of a wgmma.
struct ProductOperands {
  rules::Element type;
  float* d;
  int count;
  const uint4* a_registers;  // null if `a` describes it
  u64 a, b;
  bool b_rows_are_depth, add;
};

void start_product(ProductOperands operands);
void wait_products(int pending);

}  // namespace foveal::emulator

namespace foveal::ptx {

using rules::Element;

void begin_products();
void commit_products();

template <int kPending>
void wait_products() {
  emulator::wait_products(kPending);
}

template <Element kType, int kCount>
void multiply_transposed(float (&d)[kCount], u64 a, u64 b, bool add) {
  emulator::start_product({kType, d, kCount, nullptr, a, b, false, add});
}

template <Element kType, int kCount>
void multiply(float (&d)[kCount], const uint4& a, u64 b, bool add) {
  emulator::start_product({kType, d, kCount, &a, 0, b, true, add});
}

}  // namespace foveal::ptx
