// The online softmax of a warp's 16 rows.
//
// A row's weights are measured from a score, its reference. Any reference gives the same softmax as long as nothing
// overflows, so it need not be the maximum. `octaves` is rules::octaves_per_score.
#pragma once

#include "cuda/kernels/prefill/tile.cuh"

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

  float reference[2] = {rules::kNoScore, rules::kNoScore};
  float sum[2] = {};  // this thread's share of the row's weights
  bool far = true;    // some row of the warp has no reference yet, or one past kFar

  // Lets the references catch up with a tile. It may be left out unless `far`, at the risk of overflow.
  template <int kCount>
  FOVEAL_INLINE Rescale follow(float (&scores)[kCount], float octaves) {
    float best[4] = {scores[0], scores[1], scores[2], scores[3]};
    FOVEAL_UNROLL
    for (int i = 4; i < kCount; ++i) best[i % 4] = ptx::fmax(best[i % 4], scores[i]);
    const float own_top[2] = {ptx::fmax(best[0], best[1]), ptx::fmax(best[2], best[3])};
    const auto passes = [&](float score, int row) { return (score - reference[row]) * octaves > kLag; };

    Rescale rescale;
    if (ptx::any(passes(own_top[0], 0) || passes(own_top[1], 1))) {
      const auto higher = [&](int row) {
        const float top = max_over_row(own_top[row]);
        return passes(top, row) ? top : reference[row];
      };
      rescale = move_to({higher(0), higher(1)}, octaves);
      far = is_far(octaves);
    }
    if (far) {
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) scores[i] -= reference[row_of(i)];
    }
    return rescale;
  }

  FOVEAL_INLINE Rescale move_to(const float (&higher)[2], float octaves) {
    Rescale rescale{.needed = true};
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      rescale.factor[row] = ptx::exp2((reference[row] - higher[row]) * octaves);
      sum[row] *= rescale.factor[row];
      reference[row] = higher[row];
    }
    return rescale;
  }

  // No weight exceeds its sum, so until this holds they all fit float16, whatever the reference.
  FOVEAL_INLINE bool outgrows_float16() const { return ptx::any(ptx::fmax(sum[0], sum[1]) > 0x1p15F); }

  // Raises the references until the sums are 2^12 at most. The lanes' sums are not added up, which could overflow.
  FOVEAL_INLINE Rescale shrink(float octaves) {
    const auto higher = [&](int row) {
      return reference[row] + ptx::fmax(ptx::log2(max_over_row(sum[row])) - 10, 0) / octaves;
    };
    const Rescale rescale = move_to({higher(0), higher(1)}, octaves);
    far = is_far(octaves);
    return rescale;
  }

  FOVEAL_INLINE bool is_far(float octaves) const {
    return ptx::any(ptx::fmax(ptx::abs(reference[0]), ptx::abs(reference[1])) * octaves > kFar);
  }

  // Takes in the softmax of other keys of the same rows.
  FOVEAL_INLINE MergeFactors merge(Softmax other, float octaves) {
    const float higher[2] = {ptx::fmax(reference[0], other.reference[0]), ptx::fmax(reference[1], other.reference[1])};
    const Rescale own = move_to(higher, octaves), others = other.move_to(higher, octaves);
    sum[0] += other.sum[0];
    sum[1] += other.sum[1];
    return {{own.factor[0], own.factor[1]}, {others.factor[0], others.factor[1]}};
  }

  // What is added to each row's scores, in octaves. It holds until `follow`.
  FOVEAL_INLINE float2 offsets(float octaves) const {
    const float slope = far ? 0 : -octaves;
    return {reference[0] * slope, reference[1] * slope};
  }

  // Turns the scores from kBegin up to kEnd into weights. Both are multiples of 4.
  template <int kBegin, int kEnd, int kCount>
  FOVEAL_INLINE void weigh(float (&scores)[kCount], float octaves) {
    weigh<kBegin, kEnd>(scores, octaves, offsets(octaves));
  }
  template <int kBegin, int kEnd, int kCount>
  FOVEAL_INLINE void weigh(float (&scores)[kCount], float octaves, float2 offsets) {
    to_exponents<kBegin, kEnd>(scores, octaves, offsets);
    exponentiate<kBegin, kEnd>(scores);
  }

  template <int kBegin, int kEnd, int kCount>
  FOVEAL_INLINE static void to_exponents(float (&scores)[kCount], float octaves, float2 offsets) {
    FOVEAL_UNROLL
    for (int i = kBegin; i < kEnd; ++i) scores[i] = ptx::fma(scores[i], octaves, row_of(i) ? offsets.y : offsets.x);
  }

  template <int kBegin, int kEnd, int kCount>
  FOVEAL_INLINE void exponentiate(float (&scores)[kCount]) {
    if constexpr (kBegin < kEnd) {
      float total[2] = {};
      FOVEAL_UNROLL
      for (int i = kBegin; i < kEnd; ++i) {
        scores[i] = ptx::exp2(scores[i]);
        total[row_of(i)] = column_of(i - kBegin) ? total[row_of(i)] + scores[i] : scores[i];
      }
      sum[0] += total[0];
      sum[1] += total[1];
    }
  }

  // Makes the rows NaN, through any merge.
  FOVEAL_INLINE void spoil() { sum[0] = sum[1] = ptx::as_float(0x7fc00000); }

  // After the last tile: makes `sum` that of the whole row.
  FOVEAL_INLINE void total_up() {
    sum[0] = sum_over_row(sum[0]);
    sum[1] = sum_over_row(sum[1]);
  }
};

}  // namespace foveal::cuda
