// The two matrix products of a warpgroup. Each is issued here, and waited for by the caller.
#pragma once

#include "cuda/kernels/hopper/shared.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"

namespace foveal::cuda::hopper {

using Scores = float[kKeys / 2];
using Weights = uint4[kKeys / 16];

// Tells wgmma of panels with the 128-byte swizzle. Only the low word differs between matrices.
struct Descriptor {
  u32 low;

  FOVEAL_INLINE static Descriptor of(const char* panels, int panel_bytes) {
    return {(ptx::shared_address(panels) & 0x3ffff) / 16 + (panel_bytes / 16 << 16)};
  }
  FOVEAL_INLINE u64 at(int bytes) const {
    constexpr u64 kSwizzled = 1 << 30, kEightRows = 8 * kPanelRowBytes / 16;
    return (kSwizzled | kEightRows) << 32 | (low + bytes / 16);
  }
};

template <int kCount>
FOVEAL_INLINE void pin(float (&registers)[kCount], int count = kCount) {
  FOVEAL_UNROLL
  for (int i = 0; i < count; ++i) ptx::pin(registers[i]);
}

// scores = Q K^T
FOVEAL_INLINE void issue_scores(Scores& scores, int group, int q_slot, int k_stage) {
  const auto q = Descriptor::of(shared().q[q_slot][0] + group * kGroupRows * kPanelRowBytes, kQueryPanelBytes);
  const auto k = Descriptor::of(shared().k[k_stage][0], kKeyPanelBytes);
  FOVEAL_UNROLL
  for (float& score : scores) ptx::forget(score);
  ptx::begin_products();
  FOVEAL_UNROLL
  for (int step = 0; step < kVariant.dim / 16; ++step) {
    const int panel = step / 4, bytes = step % 4 * 32;
    ptx::multiply_transposed<kType>(scores, q.at(panel * kQueryPanelBytes + bytes),
                                    k.at(panel * kKeyPanelBytes + bytes), step > 0);
  }
  ptx::commit_products();
}

// values += P V
FOVEAL_INLINE void issue_values(float (&values)[kVariant.v_dim / 2], const Weights& weights, int v_stage) {
  const auto v = Descriptor::of(shared().v[v_stage][0], kKeyPanelBytes);
  ptx::begin_products();
  FOVEAL_UNROLL
  for (int step = 0; step < kKeys / 16; ++step) {
    ptx::multiply<kType>(values, weights[step], v.at(step * 16 * kPanelRowBytes), true);
  }
  ptx::commit_products();
}

FOVEAL_INLINE void pack_weights(Weights& weights, const Scores& scores) {
  FOVEAL_UNROLL
  for (int step = 0; step < kKeys / 16; ++step) weights[step] = as_operand<kType>(scores, step);
  FOVEAL_UNROLL
  for (uint4& operand : weights) {
    ptx::pin(operand.x);
    ptx::pin(operand.y);
    ptx::pin(operand.z);
    ptx::pin(operand.w);
  }
}

}  // namespace foveal::cuda::hopper
