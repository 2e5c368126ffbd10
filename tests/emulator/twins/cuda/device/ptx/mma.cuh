// The host twin of src/cuda/device/ptx/mma.cuh.
#pragma once

#include "builtins.h"

namespace foveal::emulator {

// With kInt8, the floats hold the bits of integers.
float4 mma(rules::Element type, float4 c, uint4 a, uint2 b);

}  // namespace foveal::emulator

namespace foveal::ptx {

using rules::Element;

uint4 ldmatrix(u32 from);
uint4 ldmatrix_trans(u32 from);
void stmatrix(u32 to, uint4 r);
u32 movmatrix_trans(u32 matrix);

template <Element kType>
void mma(float* c, uint4 a, uint2 b) {
  const float4 sum = emulator::mma(kType, {c[0], c[1], c[2], c[3]}, a, b);
  c[0] = sum.x, c[1] = sum.y, c[2] = sum.z, c[3] = sum.w;
}

inline void mma_s8(int* c, uint4 a, uint2 b) { mma<Element::kInt8>(reinterpret_cast<float*>(c), a, b); }

}  // namespace foveal::ptx
