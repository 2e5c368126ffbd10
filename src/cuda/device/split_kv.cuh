// Split-KV over neighbouring CTAs of a prefill kernel. No CTA waits: the last warp to finish its split of 16 rows
// merges all the splits, always in the same order.
#pragma once

#include "cuda/device/counters.h"
#include "cuda/device/softmax.cuh"

namespace foveal::cuda {

// The unnormalised result of a warp's rows.
template <class T>
struct Accumulator {
  static constexpr int kCount = T::kValueDim / 2;

  MmaSoftmax softmax;
  float o[kCount] = {};

  // Returns true if a fixed row max caused no overflow. Scales large sums down, since a merge or a sink would otherwise
  // flush their factor to zero.
  FOVEAL_INLINE bool bring_into_range(float scale_log2) {
    // A running row max gives sums this large too, so it would save no value from overflowing.
    if (!ptx::vote_any(!(softmax.row_sum[0] + softmax.row_sum[1] < 0x1p16F))) return true;
    float size[4] = {softmax.row_sum[0], softmax.row_sum[1]};
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) size[i % 4] += ptx::abs(o[i]);
    softmax.shrink(scale_log2).apply_to(o);
    return !ptx::vote_any(!(size[0] + size[1] + size[2] + size[3] < kInfinity));
  }
};

// Params has the problem, the counters and the partial results: float4 [CTA, 2, kValueDim / 8 + 1, consumer threads].
template <class T, class Params>
class SplitKv {
 public:
  FOVEAL_INLINE SplitKv(const Params& params, int warp) : params_(params), warp_(warp) {}

  // Returns whether `rows` now hold the result of all the splits.
  FOVEAL_INLINE bool merge(Accumulator<T>& rows, int first_cta, int last_cta) const {
    u32* counter = &params_.counters->arrivals[last_cta * T::kConsumerWarps + warp_];  // every lane counts
    const u32 others = 32 * (last_cta - first_cta);
    const bool is_last_split = ptx::cta() == last_cta;
    int cta = last_cta;
    if (is_last_split && !ptx::vote_any(ptx::ld_acquire(counter) != others)) {
      *counter = 0;
      --cta;
    } else {
      save(rows, partial(ptx::cta(), is_last_split));
      if (!ptx::vote_any(ptx::atom_inc_acq_rel(counter, others + 31) == others + 31)) return false;
      ptx::syncwarp();
      rows = {};
    }
    FOVEAL_NO_UNROLL
    for (; cta >= first_cta; --cta) add(rows, partial(cta, cta == last_cta));
    return true;
  }

 private:
  static constexpr int kCount = Accumulator<T>::kCount, kStride = 32 * T::kConsumerWarps;

  // A CTA has the last split of at most one item, and at most one other split.
  FOVEAL_INLINE float4* partial(int cta, bool is_last_split) const {
    const int first = (2 * cta + (is_last_split ? 1 : 0)) * (kCount / 4 + 1) * kStride;
    return reinterpret_cast<float4*>(params_.partials) + first + 32 * warp_ + ptx::lane();
  }

  FOVEAL_INLINE static void save(const Accumulator<T>& rows, float4* to) {
    const MmaSoftmax& softmax = rows.softmax;
    ptx::st_cg(to, {softmax.row_max[0], softmax.row_max[1], softmax.row_sum[0], softmax.row_sum[1]});
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      const float* four = rows.o + i;
      ptx::st_cg(to + (1 + i / 4) * kStride, {four[0], four[1], four[2], four[3]});
    }
  }

  FOVEAL_INLINE void add(Accumulator<T>& rows, const float4* from) const {
    const float scale_log2 = rules::scale_log2(T::kFeatures, params_.problem);
    const float4 totals = ptx::ld_cg(from);
    const MergeFactors factors =
        rows.softmax.merge({.row_max = {totals.x, totals.y}, .row_sum = {totals.z, totals.w}}, scale_log2);
    scale_rows<MmaLayout>(rows.o, factors.own);
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      const float4 four = ptx::ld_cg(from + (1 + i / 4) * kStride);
      rows.o[i] += factors.other[0] * four.x;
      rows.o[i + 1] += factors.other[0] * four.y;
      rows.o[i + 2] += factors.other[1] * four.z;
      rows.o[i + 3] += factors.other[1] * four.w;
    }
  }

  const Params& params_;
  int warp_;
};

}  // namespace foveal::cuda
