// From a warp's accumulators to the output and the LSE.
#pragma once

#include "cuda/kernels/prefill/softmax.cuh"
#include "cuda/kernels/ptx/copy.cuh"

namespace foveal::cuda {

// Where a warp's 16 rows belong.
struct Destination {
  int sequence, head;
  int first_token;              // of the warp's row 0, in `out`
  Range rows;                   // those of the 16 that are queries; it may reach beyond them
  Range channels;               // of `out` that the accumulators hold; any past its end are padding
  bool faulty;                  // the rows become NaN
  bool rows_are_heads = false;  // they count on from `head`, and all belong to `first_token`
};

// Lane t of each four gets word t of them all.
FOVEAL_INLINE uint4 transpose_among_four(uint4 words) {
  const auto trade = [](u32& low, u32& high, int lane_bit) {
    const bool upper = ptx::lane() & lane_bit;
    const u32 got = ptx::shuffle_xor(upper ? low : high, lane_bit);
    low = upper ? got : low;
    high = upper ? high : got;
  };
  trade(words.x, words.y, 1);
  trade(words.z, words.w, 1);
  trade(words.x, words.z, 2);
  trade(words.y, words.w, 2);
  return words;
}

// One of the thread's two rows, 16 bytes at a time.
template <Element kType, int kCount>
FOVEAL_INLINE void store_chunks(char* to, int channels, const float (&values)[kCount], int row, float factor) {
  const auto pair = [&](int i) {
    return i < kCount ? ptx::pack<kType>(values[i] * factor, values[i + 1] * factor) : 0;
  };
  const int first = 4 * thread_column();
  FOVEAL_UNROLL
  for (int i = 2 * row; i < kCount; i += 16) {
    const uint4 chunk = transpose_among_four({pair(i), pair(i + 4), pair(i + 8), pair(i + 12)});
    ptx::store_if(first + column_of(i) < channels, to + 2 * (first + column_of(i)), chunk);
  }
}

template <Element kType, int kCount>
FOVEAL_INLINE void store_elements(char* to, i64 stride, int channels, const float (&values)[kCount], int row,
                                  float factor) {
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int channel = thread_column() + column_of(i);
    if (row_of(i) == row && channel < channels) store_element<kType>(to + channel * stride, values[i] * factor);
  }
}

// One of a thread's two rows.
struct OutputRow {
  bool exists;
  int token, head;

  FOVEAL_INLINE static OutputRow of(const Destination& to, int row) {
    const int index = thread_row() + 8 * row;
    const bool exists = to.rows.contains(index);
    return {exists, to.first_token + (to.rows_are_heads ? 0 : index),
            to.head + (to.rows_are_heads && exists ? index : 0)};
  }
};

// Stores a row's LSE, and returns what turns its accumulators into the output. The softmax has been totalled up.
template <Element kType>
FOVEAL_INLINE float finish_row(rules::Features f, const rules::Problem& p, const Destination& to,
                               const Softmax& softmax, int row) {
  const OutputRow at = OutputRow::of(to, row);
  const float sum = to.faulty ? ptx::as_float(0x7fc00000) : softmax.sum[row];
  const rules::RowResult result = rules::finish_row<Math<kType>>(f, p, at.head, softmax.reference[row], sum);
  if (p.lse.data && to.channels.begin == 0) {
    ptx::store_if(at.exists && thread_column() == 0, p.lse.row(to.sequence, at.token, at.head), result.lse);
  }
  return result.factor;
}

// kAligned: the output's rows pass has_aligned_rows.
template <Element kType, bool kAligned, int kCount>
FOVEAL_INLINE void store_rows(rules::Features f, const rules::Problem& p, const Destination& to, const Softmax& softmax,
                              const float (&values)[kCount]) {
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const float factor = finish_row<kType>(f, p, to, softmax, row);
    const OutputRow at = OutputRow::of(to, row);
    const int channels = at.exists ? to.channels.size() : 0;
    char* out = p.out.row(to.sequence, at.token, at.head) + to.channels.begin * p.out.channel;
    if constexpr (kAligned && kType != Element::kFloat32) {
      store_chunks<kType>(out, channels, values, row, factor);
    } else {
      store_elements<kType>(out, p.out.channel, channels, values, row, factor);
    }
  }
}

}  // namespace foveal::cuda
