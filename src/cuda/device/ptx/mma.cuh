// Matrix instructions of one warp, from sm_80 on. All 32 lanes must call these together.
#pragma once

#include "rules/problem.h"

namespace foveal::ptx {

using rules::Element;

// Four 8 x 8 matrices of 16-bit elements. Lanes 8 i to 8 i + 7 give the addresses of the rows of matrix i.
inline uint4 ldmatrix(u32 from) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(from)
               : "memory");
  return r;
}
inline uint4 ldmatrix_trans(u32 from) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(from)
               : "memory");
  return r;
}
// The reverse of ldmatrix. Needs sm_90.
inline void stmatrix(u32 to, uint4 r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               :
               : "r"(to), "r"(r.x), "r"(r.y), "r"(r.z), "r"(r.w)
               : "memory");
}
inline u32 movmatrix_trans(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

#define FOVEAL_MMA(shape, type)                                             \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type      \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

// c[0..3] += a b, for 16 rows and 8 columns, over 32 bytes of depth. Of a float32 only the top 19 bits count (TF32).
// E4M3 needs sm_89, where its sums keep only about 13 bits.
template <Element kType>
void mma(float* c, uint4 a, uint2 b) {
  if constexpr (kType == Element::kFloat16) {
    FOVEAL_MMA("m16n8k16", "f16");
  } else if constexpr (kType == Element::kBFloat16) {
    FOVEAL_MMA("m16n8k16", "bf16");
  } else if constexpr (kType == Element::kE4M3) {
    FOVEAL_MMA("m16n8k32", "e4m3");
  } else {
    FOVEAL_MMA("m16n8k8", "tf32");
  }
}

// The same for signed bytes, exactly.
inline void mma_s8(int* c, uint4 a, uint2 b) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

}  // namespace foveal::ptx
