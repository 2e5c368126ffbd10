// The epilogue: from a row's accumulator O and softmax to the output and the LSE.
#pragma once

#include "cuda/device/channels.cuh"
#include "cuda/device/convert_8_bit.cuh"
#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/row_map.h"
#include "cuda/device/softmax.cuh"

namespace foveal::cuda {

// Returns the factor that turns O into the output, and stores the LSE. `has_lse` is uniform, and `stores_lse` picks one
// of the row's threads. `query.token` counts the tokens of `out`.
template <class T>
FOVEAL_INLINE float finish_row(const rules::Problem& p, int sequence, Query query, float row_max, float row_sum,
                               bool has_lse, bool stores_lse) {
  const rules::RowResult result =
      rules::finish_row<Math<T::kFeatures.element>>(T::kFeatures, p, query.head, row_max, row_sum);
  if (p.lse.data && has_lse) ptx::st_global_if(stores_lse, p.lse.row(sequence, query.token, query.head), result.lse);
  return result.factor;
}

// The scale of an NVFP4 block whose 16 channels four adjacent lanes hold. The whole warp calls this.
FOVEAL_INLINE Nvfp4Scale nvfp4_scale_of(float a, float b, float c, float d) {
  const float own = rules::larger_magnitude(rules::larger_magnitude(a, b), rules::larger_magnitude(c, d));
  return Nvfp4Scale::of(reduce_lanes<1, 4>(own, [](float x, float y) { return rules::larger_magnitude(x, y); }));
}

// Multiplies kCount channels of a row's accumulator, from a multiple of kCount on, by their gates. `gate` is the row's,
// and `channels` of them exist.
template <class T, int kCount>
FOVEAL_INLINE void apply_gate(const rules::Problem& p, const char* gate, int first, int channels, float* o) {
  constexpr Element kType = T::kFeatures.gate;
  constexpr rules::GateLayout kLayout = T::kFeatures.gate_layout;
  const auto existing = [&](int channel) { return channel < channels ? channel : 0; };  // so that no load has a branch
  float x[kCount];
  if constexpr (kLayout == rules::GateLayout::kQuads) {
    Channels<kType, kCount>::load(gate + existing(first) * rules::bytes_of(kType)).unpack(x);
  } else {
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      x[i] = load_element<kType>(gate +
                                 (kLayout == rules::GateLayout::kPerHead ? 0 : existing(first + i) * p.gate.channel));
    }
  }
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) o[i] = ptx::mul_rn(o[i], rules::gate_factor<Math<T::kFeatures.element>>(x[i]));
}

// The rest is for accumulators in MmaLayout.

// One of a thread's two rows.
struct OutputRow {
  bool exists;
  int token, head;
};

// Where a warp's 16 rows belong.
template <Packing kPacking>
struct Destination {
  int sequence;
  RowMap<kPacking> map;  // its tokens are those of `out`
  Range rows;            // those of the 16 that are queries; the range may reach beyond them
  Range channels;        // of `out` that the accumulators hold; any past its end are padding
  bool faulty;           // the rows become NaN

  // The head of a row that does not exist is still one that does.
  FOVEAL_INLINE OutputRow row(int own) const {
    const int index = MmaLayout::row(own);
    const bool exists = rows.contains(index);
    const Query query = map.at(kPacking == Packing::kTokens || exists ? index : 0);
    return {exists, query.token, query.head};
  }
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
FOVEAL_INLINE void store_chunks(char* to, int channels, const float (&o)[kCount], int row, float factor) {
  const auto pair = [&](int i) { return i < kCount ? ptx::pack<kType>(o[i] * factor, o[i + 1] * factor) : 0; };
  const int first = 4 * MmaLayout::first_column();
  FOVEAL_UNROLL
  for (int i = 2 * row; i < kCount; i += 16) {
    const uint4 chunk = transpose_among_four({pair(i), pair(i + 4), pair(i + 8), pair(i + 12)});
    ptx::st_global_if(first + MmaLayout::column_of(i) < channels, to + 2 * (first + MmaLayout::column_of(i)), chunk);
  }
}

template <Element kType, int kCount>
FOVEAL_INLINE void store_elements(char* to, i64 stride, int channels, const float (&o)[kCount], int row, float factor) {
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int channel = MmaLayout::first_column() + MmaLayout::column_of(i);
    if (MmaLayout::row_of(i) == row && channel < channels) store_element<kType>(to + channel * stride, o[i] * factor);
  }
}

// After Softmax::reduce_row_sum.
template <class T, Packing kPacking>
FOVEAL_INLINE float finish_row(const rules::Problem& p, const Destination<kPacking>& to, const MmaSoftmax& softmax,
                               int row) {
  const OutputRow at = to.row(row);
  return finish_row<T>(p, to.sequence, {at.token, at.head}, softmax.row_max[row],
                       to.faulty ? kNan : softmax.row_sum[row], to.channels.begin == 0,
                       at.exists && MmaLayout::first_column() == 0);
}

template <int kCount>
FOVEAL_INLINE u32 e4m3_pairs(const float (&y)[kCount], int i) {
  return i < kCount ? pack_codes<Element::kE4M3>(y[i], y[i + 1], y[i + 2], y[i + 3]) : 0;
}

// A thread's two rows of an E4M3 or NVFP4 output.
template <Element kType, bool kAligned, Packing kPacking>
class QuantizedRows {
 public:
  FOVEAL_INLINE QuantizedRows(const rules::Problem& p, const Destination<kPacking>& to) : p_(p), to_(to) {}

  // `y` has been scaled.
  template <int kCount>
  FOVEAL_INLINE void store(const float (&y)[kCount]) const {
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; i += 16) {
      const uint2 low = encode_block(y, i), high = encode_block(y, i + 8);
      if constexpr (kAligned) {
        store_runs(MmaLayout::column_of(i) + 4 * MmaLayout::first_column(),
                   transpose_among_four({low.x, low.y, high.x, high.y}));
      } else {
        const u32 pairs[4] = {low.x, low.y, high.x, high.y};
        FOVEAL_UNROLL
        for (int j = 0; j < 4; ++j) store_pairs(MmaLayout::column_of(i + 4 * j) + MmaLayout::first_column(), pairs[j]);
      }
    }
  }

 private:
  static constexpr bool kNvfp4 = kType == Element::kNvfp4;

  // Channels count from to_.channels.begin.
  FOVEAL_INLINE bool has(int row, int channel) const { return to_.row(row).exists & (channel < to_.channels.size()); }
  FOVEAL_INLINE char* address(int row, int channel) const {
    const OutputRow at = to_.row(row);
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
      const Nvfp4Scale scale =
          nvfp4_scale_of(y[i + 2 * row], y[i + 2 * row + 1], y[i + 2 * row + 4], y[i + 2 * row + 5]);
      const OutputRow at = to_.row(row);
      ptx::st_global_if(
          has(row, MmaLayout::column_of(i)) & (MmaLayout::first_column() == 0),
          rules::nvfp4_scale_address(p_, to_.sequence, at.token, at.head, to_.channels.begin + MmaLayout::column_of(i)),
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
  const Destination<kPacking>& to_;
};

// The accumulators, times their gates.
template <class T, int kCount>
struct GatedRows {
  float o[kCount];

  template <Packing kPacking>
  FOVEAL_INLINE GatedRows(const rules::Problem& p, const Destination<kPacking>& to, const float (&plain)[kCount]) {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const OutputRow at = to.row(row);
      const char* gate = at.exists ? p.gate.row(to.sequence, at.token, at.head) : p.gate.data;
      FOVEAL_UNROLL
      for (int i = 2 * row; i < kCount; i += 4) {
        const int first = to.channels.begin + MmaLayout::first_column() + MmaLayout::column_of(i);
        o[i] = plain[i], o[i + 1] = plain[i + 1];
        apply_gate<T, 2>(p, gate, first, to.channels.end, o + i);
      }
    }
  }
};

// Any gate has been applied to `o`.
template <class T, bool kAligned, Packing kPacking, int kCount>
FOVEAL_INLINE void store_results(const rules::Problem& p, const Destination<kPacking>& to, const MmaSoftmax& softmax,
                                 const float (&o)[kCount]) {
  constexpr Element kType = T::kFeatures.element;
  if constexpr (T::kFeatures.output != Element::kNone) {
    const float factor[2] = {finish_row<T>(p, to, softmax, 0), finish_row<T>(p, to, softmax, 1)};
    const float scale = rules::output_scale(p);
    float y[kCount];
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) y[i] = o[i] * factor[MmaLayout::row_of(i)] * scale;
    QuantizedRows<T::kFeatures.output, kAligned, kPacking>(p, to).store(y);
  } else {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float factor = finish_row<T>(p, to, softmax, row);
      const OutputRow at = to.row(row);
      const int channels = at.exists ? to.channels.size() : 0;
      char* out = p.out.row(to.sequence, at.token, at.head) + to.channels.begin * p.out.channel;
      if constexpr (kAligned && kType != Element::kFloat32) {
        store_chunks<kType>(out, channels, o, row, factor);
      } else {
        store_elements<kType>(out, p.out.channel, channels, o, row, factor);
      }
    }
  }
}

// kAligned: the problem passes has_aligned_output.
template <class T, bool kAligned, Packing kPacking, int kCount>
FOVEAL_INLINE void store_rows(const rules::Problem& p, const Destination<kPacking>& to, const MmaSoftmax& softmax,
                              const float (&o)[kCount]) {
  if constexpr (T::kFeatures.gate == Element::kNone) {
    store_results<T, kAligned>(p, to, softmax, o);
  } else {
    store_results<T, kAligned>(p, to, softmax, GatedRows<T, kCount>(p, to, o).o);
  }
}

}  // namespace foveal::cuda
