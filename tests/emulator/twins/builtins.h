// What the CUDA compiler gives a kernel without an include. Twins include no standard header, so kernels build quickly.
#pragma once

#include "rules/problem.h"

// NOLINTBEGIN(readability-identifier-naming): CUDA's names
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
// NOLINTEND(readability-identifier-naming)

namespace foveal::emulator {

// What a compiled kernel exports under its name.
struct EntryPoint {
  void (*body)(const void* params);
  int params_bytes, threads, ctas_per_sm;
};

}  // namespace foveal::emulator
