// The online softmax of a warp's 16 rows.
//
// A row's weights are measured from a score, its reference. Any reference gives the same softmax as long as nothing
// overflows, so it need not be the maximum. `octaves` is rules::scale_log2.
#pragma once

#include "cuda/device/fragment.cuh"

namespace foveal::cuda {

// What the sums of values must be multiplied by, once references have moved.
struct Rescale {
  bool needed = false;  // by any row of the warp
  float factor[2] = {1, 1};

  template <int kCount>
  FOVEAL_INLINE void apply_to(float (&values)[kCount]) const {
    if (needed) scale_rows(values, factor);
  }
};

// What the sums of values of two parts of a row are multiplied by, as they are merged.
struct MergeFactors {
  float own[2], other[2];
};

struct Softmax {
  // A reference moves only when a score passes it by this many octaves. Weights of 2^8 are safe in fp16.
  static constexpr float kLag = 8;
  // One FMA both scales a score and subtracts the reference. Past this many octaves its rounding would show.
  static constexpr float kFar = 1024;

  float row_max[2] = {rules::kNoScore, rules::kNoScore};
  float row_sum[2] = {};  // this thread's share of the row's weights
  bool far = true;        // some row of the warp has no reference yet, or one past kFar

  // Lets the references catch up with a tile. It may be left out unless `far`, at the risk of overflow.
  template <int kCount>
  FOVEAL_INLINE Rescale update_row_max(float (&scores)[kCount], float scale_log2) {
    float best[4] = {scores[0], scores[1], scores[2], scores[3]};
    FOVEAL_UNROLL
    for (int i = 4; i < kCount; ++i) best[i % 4] = ptx::fmax(best[i % 4], scores[i]);
    const float own_top[2] = {ptx::fmax(best[0], best[1]), ptx::fmax(best[2], best[3])};
    const auto passes = [&](float score, int row) { return (score - row_max[row]) * scale_log2 > kLag; };

    Rescale rescale;
    if (ptx::vote_any(passes(own_top[0], 0) || passes(own_top[1], 1))) {
      const auto higher = [&](int row) {
        const float top = max_over_row(own_top[row]);
        return passes(top, row) ? top : row_max[row];
      };
      rescale = move_to({higher(0), higher(1)}, scale_log2);
      far = is_far(scale_log2);
    }
    if (far) {
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) scores[i] -= row_max[row_of(i)];
    }
    return rescale;
  }

  FOVEAL_INLINE Rescale move_to(const float (&higher)[2], float scale_log2) {
    Rescale rescale{.needed = true};
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      rescale.factor[row] = ptx::ex2((row_max[row] - higher[row]) * scale_log2);
      row_sum[row] *= rescale.factor[row];
      row_max[row] = higher[row];
    }
    return rescale;
  }

  // No weight exceeds its sum, so until this holds they all fit float16, whatever the reference.
  FOVEAL_INLINE bool outgrows_float16() const { return ptx::vote_any(ptx::fmax(row_sum[0], row_sum[1]) > 0x1p15F); }

  // Raises the references until the sums are 2^12 at most. The lanes' sums are not added up, which could overflow.
  FOVEAL_INLINE Rescale shrink(float scale_log2) {
    const auto higher = [&](int row) {
      return row_max[row] + ptx::fmax(ptx::lg2(max_over_row(row_sum[row])) - 10, 0) / scale_log2;
    };
    const Rescale rescale = move_to({higher(0), higher(1)}, scale_log2);
    far = is_far(scale_log2);
    return rescale;
  }

  FOVEAL_INLINE bool is_far(float scale_log2) const {
    return ptx::vote_any(ptx::fmax(ptx::abs(row_max[0]), ptx::abs(row_max[1])) * scale_log2 > kFar);
  }

  // Takes in the softmax of other keys of the same rows.
  FOVEAL_INLINE MergeFactors merge(Softmax other, float scale_log2) {
    const float higher[2] = {ptx::fmax(row_max[0], other.row_max[0]), ptx::fmax(row_max[1], other.row_max[1])};
    const Rescale own = move_to(higher, scale_log2), others = other.move_to(higher, scale_log2);
    row_sum[0] += other.row_sum[0];
    row_sum[1] += other.row_sum[1];
    return {{own.factor[0], own.factor[1]}, {others.factor[0], others.factor[1]}};
  }

  // What is added to each row's scores, in octaves. It holds until `follow`.
  FOVEAL_INLINE float2 offsets(float scale_log2) const {
    const float slope = far ? 0 : -scale_log2;
    return {row_max[0] * slope, row_max[1] * slope};
  }

  // Turns the scores from kBegin up to kEnd into weights. Both are multiples of 4.
  template <int kBegin, int kEnd, int kCount>
  FOVEAL_INLINE void weigh(float (&scores)[kCount], float scale_log2) {
    weigh<kBegin, kEnd>(scores, scale_log2, offsets(scale_log2));
  }
  template <int kBegin, int kEnd, int kCount>
  FOVEAL_INLINE void weigh(float (&scores)[kCount], float scale_log2, float2 offsets) {
    to_exponents<kBegin, kEnd>(scores, scale_log2, offsets);
    exponentiate<kBegin, kEnd>(scores);
  }

  template <int kBegin, int kEnd, int kCount>
  FOVEAL_INLINE static void to_exponents(float (&scores)[kCount], float scale_log2, float2 offsets) {
    FOVEAL_UNROLL
    for (int i = kBegin; i < kEnd; ++i) scores[i] = ptx::fma(scores[i], scale_log2, row_of(i) ? offsets.y : offsets.x);
  }

  template <int kBegin, int kEnd, int kCount>
  FOVEAL_INLINE void exponentiate(float (&scores)[kCount]) {
    if constexpr (kBegin < kEnd) {
      float total[2] = {};
      FOVEAL_UNROLL
      for (int i = kBegin; i < kEnd; ++i) {
        scores[i] = ptx::ex2(scores[i]);
        total[row_of(i)] = column_of(i - kBegin) ? total[row_of(i)] + scores[i] : scores[i];
      }
      row_sum[0] += total[0];
      row_sum[1] += total[1];
    }
  }

  // Makes the rows NaN, through any merge.
  FOVEAL_INLINE void poison_with_nan() { row_sum[0] = row_sum[1] = ptx::as_float(0x7fc00000); }

  // After the last tile: makes `sum` that of the whole row.
  FOVEAL_INLINE void reduce_row_sum() {
    row_sum[0] = sum_over_row(row_sum[0]);
    row_sum[1] = sum_over_row(row_sum[1]);
  }
};

}  // namespace foveal::cuda
