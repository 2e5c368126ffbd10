// The host twin of src/cuda/kernels/ptx/mma.cuh.
#pragma once

#include "builtins.h"

namespace foveal::emulator {

float4 mma(rules::Element type, float4 c, uint4 a, uint2 b);

}  // namespace foveal::emulator

namespace foveal::ptx {

using rules::Element;

uint4 load_matrices(u32 from);
uint4 load_matrices_transposed(u32 from);
u32 transpose(u32 matrix);

template <Element kType>
void mma(float* c, uint4 a, uint2 b) {
  const float4 sum = emulator::mma(kType, {c[0], c[1], c[2], c[3]}, a, b);
  c[0] = sum.x, c[1] = sum.y, c[2] = sum.z, c[3] = sum.w;
}

}  // namespace foveal::ptx
