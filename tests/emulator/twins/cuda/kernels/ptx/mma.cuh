// The host twin of src/cuda/kernels/ptx/mma.cuh.
#pragma once

#include "builtins.h"

namespace foveal::emulator {

// With kInt8, the floats hold the bits of integers.
float4 mma(rules::Element type, float4 c, uint4 a, uint2 b);

}  // namespace foveal::emulator

namespace foveal::ptx {

using rules::Element;

uint4 load_matrices(u32 from);
uint4 load_matrices_transposed(u32 from);
void store_matrices(u32 to, uint4 r);
u32 transpose(u32 matrix);

template <Element kType>
void mma(float* c, uint4 a, uint2 b) {
  const float4 sum = emulator::mma(kType, {c[0], c[1], c[2], c[3]}, a, b);
  c[0] = sum.x, c[1] = sum.y, c[2] = sum.z, c[3] = sum.w;
}

inline void mma_int8(int* c, uint4 a, uint2 b) { mma<Element::kInt8>(reinterpret_cast<float*>(c), a, b); }

}  // namespace foveal::ptx
