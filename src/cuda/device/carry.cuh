// The second level of a long sum: see longest_sum.
#pragma once

#include "cuda/device/softmax.cuh"

namespace foveal::cuda {

// The result of a thread's two rows over their earlier segments. A carry is touched once a segment, so it lies in local
// memory, and takes neither registers nor workspace.
template <int kCount>
class Carry {
 public:
  // After the last segment the arguments hold the whole rows. After any other their sums are zero.
  template <class RowSoftmax>
  FOVEAL_INLINE void end_segment(const rules::Features& f, const rules::Problem& p, RowSoftmax& softmax,
                                 float (&o)[kCount], bool is_first, bool is_last) {
    const float scale_log2 = rules::scale_log2(f, p);
    // The compiler cannot tell that the offset is 0, which keeps the array out of registers.
    const auto at = [&](int i) -> float& { return memory_[(u32(p.heads) >> 31) * 4 + i]; };
    if (!is_first) {
      const MergeFactors factors = softmax.merge({.row_max = {at(0), at(1)}, .row_sum = {at(2), at(3)}}, scale_log2);
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const int row = RowSoftmax::Layout::row_of(i);
        o[i] = ptx::fma(at(4 + i), factors.other[row], o[i] * factors.own[row]);
      }
    }
    if (is_last) return;
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      at(row) = softmax.row_max[row];
      at(2 + row) = softmax.row_sum[row];
      softmax.row_sum[row] = 0;
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) at(4 + i) = o[i], o[i] = 0;
  }

 private:
  alignas(16) float memory_[8 + kCount];
};

}  // namespace foveal::cuda
