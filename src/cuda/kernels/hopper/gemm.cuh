// What a warpgroup's GEMMs need, in any arithmetic.
#pragma once

#include "cuda/device/ptx/wgmma.cuh"
#include "cuda/kernels/hopper/traits.cuh"

namespace foveal::cuda::hopper {

// A wgmma descriptor of panels with the 128-byte swizzle. Only the low word differs between matrices.
struct Descriptor {
  static constexpr u64 kSwizzled = u64(1) << 62, kEightRows = u64(8 * kPanelRowBytes / 16) << 32;

  u32 low;

  FOVEAL_INLINE static Descriptor of(const char* panels, int panel_bytes) {
    return {(ptx::shared_address(panels) & 0x3ffff) / 16 + (panel_bytes / 16 << 16)};
  }
  FOVEAL_INLINE u64 at(int bytes) const { return kSwizzled | kEightRows | (low + bytes / 16); }
  // The same for panels of kValuePanelBytes, with the 64-byte swizzle.
  FOVEAL_INLINE u64 narrow_at(int bytes) const { return u64(2) << 62 | kEightRows / 2 | (low + bytes / 16); }
  FOVEAL_INLINE u64 first_rows_repeated() const { return kSwizzled | low; }
};

// Calls multiply(q, k, add) for each 32 bytes of a head.
template <class T, int kHeadBytes, class Dot, class Multiply>
FOVEAL_INLINE void gemm_qk(Dot (&s)[T::kTileKeys / 2], int warpgroup, int q_slot, Stage<T> stage, Multiply multiply) {
  const auto q = Descriptor::of(T::shared().q[q_slot][warpgroup], T::kQueryPanelBytes);
  const auto k = Descriptor::of(T::shared().k[stage.index], T::kKeyPanelBytes);
  FOVEAL_UNROLL
  for (Dot& dot : s) ptx::discard_operand(dot);
  ptx::wgmma_fence();
  FOVEAL_UNROLL
  for (int step = 0; step < kHeadBytes / 32; ++step) {
    const int panel = step / 4, bytes = step % 4 * 32;
    multiply(q.at(panel * T::kQueryPanelBytes + bytes), k.at(panel * T::kKeyPanelBytes + bytes), step > 0);
  }
}

// Issues O += P V, for the channels from the panel at `values` on.
template <class T, int kCount>
FOVEAL_INLINE void gemm_pv(float (&o)[kCount], const uint4 (&p)[T::kTileKeys / 16], const char* values) {
  const auto v = Descriptor::of(values, T::kKeyPanelBytes);
  ptx::wgmma_fence();
  FOVEAL_UNROLL
  for (int step = 0; step < T::kTileKeys / 16; ++step) {
    ptx::wgmma_rs<T::kType>(o, p[step], v.at(step * 16 * kPanelRowBytes), true);
  }
  ptx::wgmma_commit();
}

template <class Register, int kCount>
FOVEAL_INLINE void fence_operands(Register (&registers)[kCount], int count = kCount) {
  FOVEAL_UNROLL
  for (int i = 0; i < count; ++i) ptx::fence_operand(registers[i]);
}

template <int kCount>
FOVEAL_INLINE void fence_operands(uint4 (&operands)[kCount]) {
  FOVEAL_UNROLL
  for (uint4& operand : operands) {
    ptx::fence_operand(operand.x);
    ptx::fence_operand(operand.y);
    ptx::fence_operand(operand.z);
    ptx::fence_operand(operand.w);
  }
}

}  // namespace foveal::cuda::hopper
