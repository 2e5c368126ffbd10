// The online softmax of a warp's rows, in any fragment layout.
//
// Probabilities P are relative to a score, the row max. Any value gives the same softmax as long as nothing overflows,
// so the row max may lag behind the true maximum, which saves most rescales. `scale_log2` is rules::scale_log2.
#pragma once

#include "cuda/device/fragment.cuh"
#include "rules/merge.h"

namespace foveal::cuda {

// What the accumulator O must be multiplied by after a row max has risen.
template <class Layout>
struct Rescale {
  bool needed = false;  // by any row of the warp
  float factor[2] = {1, 1};

  template <int kCount>
  FOVEAL_INLINE void apply_to(float (&o)[kCount]) const {
    if (needed) scale_rows<Layout>(o, factor);
  }
};

// What the accumulators of two parts of a row are multiplied by as they are merged.
struct MergeFactors {
  float own[2], other[2];
};

// With kFoldsMax, one FMA both scales a score and subtracts the row max. That needs a check of the row max's size,
// which only pays where a thread has many scores in a tile.
template <class FragmentLayout, bool kFoldsMax = true>
struct Softmax {
  using Layout = FragmentLayout;

  static constexpr float kLag = 8;           // the row max rises only for a P above 2^kLag, which is safe in float16
  static constexpr float kFoldLimit = 1024;  // for a scaled row max above this, the FMA's rounding would show

  float row_max[2] = {rules::kNoScore, rules::kNoScore};
  float row_sum[2] = {};      // this thread's share
  bool unfolded = kFoldsMax;  // some row of the warp has no row max yet, or one above kFoldLimit

  // Raises the row max for a tile. A caller may skip this unless `unfolded`, at the risk of an overflow.
  template <int kCount>
  FOVEAL_INLINE Rescale<Layout> update_row_max(float (&s)[kCount], float scale_log2) {
    const float2 own = thread_max(s);
    const auto exceeds = [&](float score, int row) { return (score - row_max[row]) * scale_log2 > kLag; };

    Rescale<Layout> rescale;
    if (!kFoldsMax || ptx::vote_any(exceeds(own.x, 0) || exceeds(own.y, 1))) {
      const auto higher = [&](float of_thread, int row) {
        const float top = reduce_row<Layout>(of_thread, Max{});
        return exceeds(top, row) ? top : row_max[row];
      };
      rescale = raise_to({higher(own.x, 0), higher(own.y, 1)}, scale_log2);
      unfolded = exceeds_fold_limit(scale_log2);
    }
    if (kFoldsMax && unfolded) {
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) s[i] -= row_max[Layout::row_of(i)];
    }
    return rescale;
  }

  // How far this thread's scores exceed their row max.
  template <int kCount>
  FOVEAL_INLINE float lead_of(const float (&s)[kCount]) const {
    const float2 own = thread_max(s);
    return ptx::fmax(own.x - row_max[0], own.y - row_max[1]);
  }

  FOVEAL_INLINE Rescale<Layout> raise_to(const float (&higher)[2], float scale_log2) {
    Rescale<Layout> rescale{.needed = true};
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      rescale.factor[row] = rules::rescale_factor<Math<Element::kFloat32>>(row_max[row], higher[row], scale_log2);
      row_sum[row] *= rescale.factor[row];
      row_max[row] = higher[row];
    }
    return rescale;
  }

  // No P exceeds its row sum, so until this holds every P fits float16, whatever the row max.
  FOVEAL_INLINE bool outgrows_float16() const { return ptx::vote_any(ptx::fmax(row_sum[0], row_sum[1]) > 0x1p15F); }

  // Raises the row max until the row sums are at most 2^12. Adding up the lanes' shares first could overflow.
  FOVEAL_INLINE Rescale<Layout> shrink(float scale_log2) {
    const auto higher = [&](int row) {
      return row_max[row] + ptx::fmax(ptx::lg2(reduce_row<Layout>(row_sum[row], Max{})) - 10, 0) / scale_log2;
    };
    const Rescale<Layout> rescale = raise_to({higher(0), higher(1)}, scale_log2);
    unfolded = exceeds_fold_limit(scale_log2);
    return rescale;
  }

  // Takes in the softmax of other keys of the same rows.
  FOVEAL_INLINE MergeFactors merge(Softmax other, float scale_log2) {
    const float higher[2] = {ptx::fmax(row_max[0], other.row_max[0]), ptx::fmax(row_max[1], other.row_max[1])};
    const Rescale<Layout> own = raise_to(higher, scale_log2), others = other.raise_to(higher, scale_log2);
    row_sum[0] += other.row_sum[0];
    row_sum[1] += other.row_sum[1];
    return {{own.factor[0], own.factor[1]}, {others.factor[0], others.factor[1]}};
  }

  // What is added to each row's scaled scores. It holds until the row max changes.
  FOVEAL_INLINE float2 offsets(float scale_log2) const {
    const float slope = unfolded ? 0 : -scale_log2;
    return {row_max[0] * slope, row_max[1] * slope};
  }

  // The next two turn the scores from kBegin up to kEnd into P. Both bounds are multiples of 4.
  template <int kBegin, int kEnd, int kCount>
  FOVEAL_INLINE void to_exponents(float (&s)[kCount], float scale_log2, float2 offsets) const {
    FOVEAL_UNROLL
    for (int i = kBegin; i < kEnd; ++i) {
      const int row = Layout::row_of(i);
      s[i] = kFoldsMax ? ptx::fma(s[i], scale_log2, row ? offsets.y : offsets.x) : (s[i] - row_max[row]) * scale_log2;
    }
  }
  template <int kBegin, int kEnd, int kCount>
  FOVEAL_INLINE void exp2(float (&s)[kCount]) {
    if constexpr (kBegin < kEnd) {
      float total[2] = {};
      FOVEAL_UNROLL
      for (int i = kBegin; i < kEnd; ++i) {
        s[i] = ptx::ex2(s[i]);
        float& of_row = total[Layout::row_of(i)];
        of_row = Layout::column_of(i - kBegin) ? of_row + s[i] : s[i];
      }
      row_sum[0] += total[0];
      row_sum[1] += total[1];
    }
  }

  // The rows become NaN, through any merge.
  FOVEAL_INLINE void poison_with_nan() { row_sum[0] = row_sum[1] = kNan; }

  // After the last tile: makes row_sum that of the whole row.
  FOVEAL_INLINE void reduce_row_sum() {
    row_sum[0] = reduce_row<Layout>(row_sum[0], Sum{});
    row_sum[1] = reduce_row<Layout>(row_sum[1], Sum{});
  }

 private:
  // Four chains, for latency.
  template <int kCount>
  FOVEAL_INLINE static float2 thread_max(const float (&s)[kCount]) {
    float best[4] = {s[0], s[1], s[2], s[3]};
    FOVEAL_UNROLL
    for (int i = 4; i < kCount; ++i) best[i % 4] = ptx::fmax(best[i % 4], s[i]);
    constexpr int kSameRow = Layout::row_of(1) == 0 ? 1 : 2;  // as accumulator 0
    return {ptx::fmax(best[0], best[kSameRow]), ptx::fmax(best[3 - kSameRow], best[3])};
  }

  FOVEAL_INLINE bool exceeds_fold_limit(float scale_log2) const {
    return kFoldsMax && ptx::vote_any(ptx::fmax(ptx::abs(row_max[0]), ptx::abs(row_max[1])) * scale_log2 > kFoldLimit);
  }
};

using MmaSoftmax = Softmax<MmaLayout>;

// One step of the online softmax for several blocks of rows: S becomes P, and O is rescaled. Most tiles raise no row
// max, and pay one vote to find that out.
template <class BlockSoftmax, int kBlocks, int kScores, int kOutputs>
FOVEAL_INLINE void online_softmax(BlockSoftmax (&softmax)[kBlocks], float (&s)[kBlocks][kScores],
                                  float (&o)[kBlocks][kOutputs], float scale_log2) {
  float lead = softmax[0].lead_of(s[0]);
  bool unfolded = softmax[0].unfolded;
  FOVEAL_UNROLL
  for (int block = 1; block < kBlocks; ++block) {
    lead = ptx::fmax(lead, softmax[block].lead_of(s[block]));
    unfolded |= softmax[block].unfolded;
  }
  if (ptx::vote_any(unfolded | (lead * scale_log2 > BlockSoftmax::kLag))) {
    FOVEAL_UNROLL
    for (int block = 0; block < kBlocks; ++block)
      softmax[block].update_row_max(s[block], scale_log2).apply_to(o[block]);
  }
  FOVEAL_UNROLL
  for (int block = 0; block < kBlocks; ++block) {
    softmax[block].template to_exponents<0, kScores>(s[block], scale_log2, softmax[block].offsets(scale_log2));
    softmax[block].template exp2<0, kScores>(s[block]);
  }
}

}  // namespace foveal::cuda
