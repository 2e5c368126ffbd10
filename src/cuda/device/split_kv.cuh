// Joins the parts of an item that several CTAs share. Nobody waits: the last warp to finish its 16 rows merges them,
// always in the same order.
#pragma once

#include "cuda/device/pipeline.cuh"
#include "cuda/device/softmax.cuh"

namespace foveal::cuda::hopper {

// The numerators and denominators of a warp's rows, so far.
struct Rows {
  Softmax softmax;
  float values[kVariant.v_dim / 2] = {};

  // Returns whether nothing has overflowed. Large sums are scaled down, or a merge or a sink would flush their factor.
  FOVEAL_INLINE bool bring_into_range(float scale_log2) {
    // Following the maximum gives sums this large too, so it would save no value from overflowing.
    if (!ptx::vote_any(!(softmax.row_sum[0] + softmax.row_sum[1] < 0x1p16F))) return true;
    float size[4] = {softmax.row_sum[0], softmax.row_sum[1]};
    FOVEAL_UNROLL
    for (int i = 0; i < kVariant.v_dim / 2; ++i) size[i % 4] += ptx::abs(values[i]);
    softmax.shrink(scale_log2).apply_to(values);
    return !ptx::vote_any(!(size[0] + size[1] + size[2] + size[3] < kInfinity));
  }
};

class Partials {
 public:
  FOVEAL_INLINE Partials(const HopperParams& params, int warp) : params_(params), warp_(warp) {}

  // Returns whether `rows` now hold the whole item.
  FOVEAL_INLINE bool merge(Rows& rows, int first_cta, int last_cta) const {
    u32* counter = &params_.counters->arrivals[last_cta * kWarps + warp_];  // every lane counts
    const u32 others = 32 * (last_cta - first_cta);
    const bool ends_item = ptx::cta() == last_cta;
    int cta = last_cta;
    if (ends_item && !ptx::vote_any(ptx::ld_acquire(counter) != others)) {
      *counter = 0;
      --cta;
    } else {
      save(rows, part(ptx::cta(), ends_item));
      if (!ptx::vote_any(ptx::atom_inc_acq_rel(counter, others + 31) == others + 31)) return false;
      ptx::syncwarp();
      rows = {};
    }
    FOVEAL_NO_UNROLL
    for (; cta >= first_cta; --cta) absorb(rows, part(cta, cta == last_cta));
    return true;
  }

 private:
  static constexpr int kStride = kVariant.consumers();

  // A CTA's run holds the end of at most one split item, and at most one other part.
  FOVEAL_INLINE float4* part(int cta, bool ends_item) const {
    const int first = (2 * cta + (ends_item ? 1 : 0)) * kVariant.partial_words() * kStride;
    return reinterpret_cast<float4*>(params_.partials) + first + 32 * warp_ + ptx::lane();
  }

  FOVEAL_INLINE static void save(const Rows& rows, float4* to) {
    const Softmax& softmax = rows.softmax;
    ptx::st_cg(to, {softmax.row_max[0], softmax.row_max[1], softmax.row_sum[0], softmax.row_sum[1]});
    FOVEAL_UNROLL
    for (int i = 0; i < kVariant.v_dim / 2; i += 4) {
      const float* four = rows.values + i;
      ptx::st_cg(to + (1 + i / 4) * kStride, {four[0], four[1], four[2], four[3]});
    }
  }

  FOVEAL_INLINE void absorb(Rows& rows, const float4* from) const {
    const float scale_log2 = rules::scale_log2(kFeatures, params_.problem);
    const float4 totals = ptx::ld_cg(from);
    const MergeFactors factors =
        rows.softmax.merge({.row_max = {totals.x, totals.y}, .row_sum = {totals.z, totals.w}}, scale_log2);
    scale_rows(rows.values, factors.own);
    FOVEAL_UNROLL
    for (int i = 0; i < kVariant.v_dim / 2; i += 4) {
      const float4 four = ptx::ld_cg(from + (1 + i / 4) * kStride);
      rows.values[i] += factors.other[0] * four.x;
      rows.values[i + 1] += factors.other[0] * four.y;
      rows.values[i + 2] += factors.other[1] * four.z;
      rows.values[i + 3] += factors.other[1] * four.w;
    }
  }

  const HopperParams& params_;
  int warp_;
};

}  // namespace foveal::cuda::hopper
