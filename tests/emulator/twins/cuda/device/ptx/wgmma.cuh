// The host twin of src/cuda/device/ptx/wgmma.cuh.
#pragma once

#include "builtins.h"

namespace foveal::emulator {

// One thread's operands of a wgmma.
struct ProductOperands {
  rules::Element type;
  float* d;  // with kInt8, the bits of integers
  int count;
  const uint4* a_registers;  // null if `a` describes it
  u64 a, b;
  bool b_rows_are_depth, add;
  bool is_unsigned = false;
};

void start_product(ProductOperands operands);
void wgmma_wait(int pending);

}  // namespace foveal::emulator

namespace foveal::ptx {

using rules::Element;

void wgmma_fence();
void wgmma_commit();

template <int kPending>
void wgmma_wait() {
  emulator::wgmma_wait(kPending);
}

template <Element kType, int kCount>
void wgmma_ss(float (&d)[kCount], u64 a, u64 b, bool add) {
  emulator::start_product({kType, d, kCount, nullptr, a, b, false, add});
}

template <Element kType, int kCount>
void wgmma_rs(float (&d)[kCount], const uint4& a, u64 b, bool add) {
  emulator::start_product({kType, d, kCount, &a, 0, b, true, add});
}

enum class Bytes { kSigned, kUnsigned, kE4M3 };

template <Bytes kType, int kCount>
void wgmma_ss_8_bit(u32 (&d)[kCount], u64 a, u64 b, bool add) {
  static_assert(kCount == 64);
  emulator::start_product({kType == Bytes::kE4M3 ? Element::kE4M3 : Element::kInt8, reinterpret_cast<float*>(d), kCount,
                           nullptr, a, b, false, add, kType == Bytes::kUnsigned});
}

template <int kCount>
void wgmma_rs_e4m3(float (&d)[kCount], const uint4& a, u64 b, bool add) {
  emulator::start_product({Element::kE4M3, d, kCount, &a, 0, b, false, add});
}

}  // namespace foveal::ptx
