// From a warp's accumulators to the output and the LSE.
#pragma once

#include "cuda/device/convert_8_bit.cuh"
#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/softmax.cuh"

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
    const u32 got = ptx::shfl_xor(upper ? low : high, lane_bit);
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
    ptx::st_global_if(first + column_of(i) < channels, to + 2 * (first + column_of(i)), chunk);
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
FOVEAL_INLINE float finish_row(const rules::Features& f, const rules::Problem& p, const Destination& to,
                               const Softmax& softmax, int row) {
  const OutputRow at = OutputRow::of(to, row);
  const float sum = to.faulty ? ptx::as_float(0x7fc00000) : softmax.row_sum[row];
  const rules::RowResult result = rules::finish_row<Math<kType>>(f, p, at.head, softmax.row_max[row], sum);
  if (p.lse.data && to.channels.begin == 0) {
    ptx::st_global_if(at.exists && thread_column() == 0, p.lse.row(to.sequence, at.token, at.head), result.lse);
  }
  return result.factor;
}

template <int kCount>
FOVEAL_INLINE u32 e4m3_pairs(const float (&y)[kCount], int i) {
  return i < kCount ? pack_codes<Element::kE4M3>(y[i], y[i + 1], y[i + 2], y[i + 3]) : 0;
}

// The scale of one row's block of 16 channels, whose accumulators start at `i`.
template <int kCount>
FOVEAL_INLINE Nvfp4Scale nvfp4_scale_of(const float (&y)[kCount], int i, int row) {
  const auto of_pair = [&](int j) { return rules::larger_magnitude(y[j + 2 * row], y[j + 2 * row + 1]); };
  float largest = rules::larger_magnitude(of_pair(i), of_pair(i + 4));
  largest = rules::larger_magnitude(largest, ptx::shfl_xor(largest, 1));
  return Nvfp4Scale::of(rules::larger_magnitude(largest, ptx::shfl_xor(largest, 2)));
}

// A thread's two rows of an E4M3 or NVFP4 output.
template <Element kType, bool kAligned>
class CodeRows {
 public:
  FOVEAL_INLINE CodeRows(const rules::Problem& p, const Destination& to) : p_(p), to_(to) {}

  // `y` has been scaled.
  template <int kCount>
  FOVEAL_INLINE void store(const float (&y)[kCount]) const {
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; i += 16) {
      const uint2 low = encode_block(y, i), high = encode_block(y, i + 8);
      if constexpr (kAligned) {
        store_runs(column_of(i) + 4 * thread_column(), transpose_among_four({low.x, low.y, high.x, high.y}));
      } else {
        const u32 pairs[4] = {low.x, low.y, high.x, high.y};
        FOVEAL_UNROLL
        for (int j = 0; j < 4; ++j) store_pairs(column_of(i + 4 * j) + thread_column(), pairs[j]);
      }
    }
  }

 private:
  static constexpr bool kNvfp4 = kType == Element::kNvfp4;

  // Channels count from to_.channels.begin.
  FOVEAL_INLINE bool has(int row, int channel) const {
    return OutputRow::of(to_, row).exists & (channel < to_.channels.size());
  }
  FOVEAL_INLINE char* address(int row, int channel) const {
    const OutputRow at = OutputRow::of(to_, row);
    const int byte = (to_.channels.begin >> kNvfp4) + (channel >> kNvfp4);
    return p_.out.row(to_.sequence, at.token, at.head) + byte * (kAligned ? 1 : p_.out.channel);
  }

  // This thread's two pairs of the 16 channels from accumulator `i` on. Each word has row 0's pair in its low half, and
  // row 1's in its high half. NVFP4's scales are stored on the way.
  template <int kCount>
  FOVEAL_INLINE uint2 encode_block(const float (&y)[kCount], int i) const {
    if constexpr (!kNvfp4) return {e4m3_pairs(y, i), e4m3_pairs(y, i + 4)};
    uint2 pairs{0, 0};
    FOVEAL_UNROLL
    for (int row = 0; row < 2 && i + 8 <= kCount; ++row) {
      const Nvfp4Scale scale = nvfp4_scale_of(y, i, row);
      const OutputRow at = OutputRow::of(to_, row);
      ptx::st_global_if(
          has(row, column_of(i)) & (thread_column() == 0),
          rules::nvfp4_scale_address(p_, to_.sequence, at.token, at.head, to_.channels.begin + column_of(i)),
          scale.code);
      pairs.x |= scale.pack(y[i + 2 * row], y[i + 2 * row + 1]) << 16 * row;
      pairs.y |= scale.pack(y[i + 2 * row + 4], y[i + 2 * row + 5]) << 16 * row;
    }
    return pairs;
  }

  // Four adjacent pairs of each row.
  FOVEAL_INLINE void store_runs(int channel, uint4 pairs) const {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const u32 halves = row ? 0x7632 : 0x5410;
      const uint2 run{ptx::prmt(pairs.x, pairs.y, halves), ptx::prmt(pairs.z, pairs.w, halves)};
      if constexpr (kNvfp4) {
        ptx::st_global_if(has(row, channel), address(row, channel), ptx::prmt(run.x, run.y, 0x6420));
      } else {
        ptx::st_global_if(has(row, channel), address(row, channel), run);
      }
    }
  }

  FOVEAL_INLINE void store_pairs(int channel, u32 pairs) const {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      ptx::st_global_if(has(row, channel), address(row, channel), u8(pairs >> 16 * row));
      if (!kNvfp4) ptx::st_global_if(has(row, channel + 1), address(row, channel + 1), u8(pairs >> (16 * row + 8)));
    }
  }

  const rules::Problem& p_;
  const Destination& to_;
};

// kAligned: the problem passes has_aligned_output.
template <const rules::Features& kFeatures, bool kAligned, int kCount>
FOVEAL_INLINE void store_rows(const rules::Problem& p, const Destination& to, const Softmax& softmax,
                              const float (&values)[kCount]) {
  constexpr Element kType = kFeatures.element;
  if constexpr (kFeatures.output != Element::kNone) {
    const float factor[2] = {finish_row<kType>(kFeatures, p, to, softmax, 0),
                             finish_row<kType>(kFeatures, p, to, softmax, 1)};
    const float scale = rules::output_scale(p);
    float y[kCount];
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) y[i] = values[i] * factor[row_of(i)] * scale;
    CodeRows<kFeatures.output, kAligned>(p, to).store(y);
  } else {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float factor = finish_row<kType>(kFeatures, p, to, softmax, row);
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
}

}  // namespace foveal::cuda
