// Rows of a cache with block scales, to floats and back. The head's own scale is left to the kernels.
#pragma once

#include "cpu/kernels/elements.h"
#include "rules/block_format.h"

namespace foveal::cpu::FOVEAL_ISA {

FOVEAL_INLINE Floats load_e2m1(const char* from) {
  u64 pairs = 0;
  __builtin_memcpy(&pairs, from, kLanes / 2);
  const Words eights = lane_numbers() < 8 ? Words{} + u32(pairs) : Words{} + u32(pairs >> 32);
  const Words codes = eights >> Words(lane_numbers() % 8 * 4), sizes = codes & 7;
  constexpr u32 kHalf = rules::bits_of(0.5F);
  return Floats((sizes < 2 ? -sizes & kHalf : kHalf + (sizes << 22)) | codes >> 3 << 31);
}

// A lookup is several times as fast as a conversion.
template <class Format>
FOVEAL_INLINE float value_of(typename Format::Scale scale) {
  if constexpr (sizeof scale > 1) {
    return Format::value_of(scale);
  } else {
    struct Table {
      float values[256];
    };
    static constexpr Table kTable = [] {
      Table table{};
      for (int code = 0; code < 256; ++code) table.values[code] = Format::value_of(u8(code));
      return table;
    }();
    return kTable.values[scale];
  }
}

template <class Format>
FOVEAL_INLINE void read_blocks(rules::BlockRow row, int channels, float* to) {
  const int coded = min(channels, Format::kCodedChannels);
  for (int first = 0; first < coded; first += Format::kBlock) {
    const float scale = value_of<Format>(row.scale_of<Format>(first));
    FOVEAL_UNROLL
    for (int i = first; i < first + Format::kBlock; i += kLanes) {
      const Floats codes = Format::kCode == Element::kNvfp4 ? load_e2m1(row.codes + (i >> 1))
                                                            : load_elements<Element::kE4M3>(row.codes + i);
      store(to + i, codes * scale);
    }
  }
  for (int i = coded; i < channels; i += kLanes) {
    store(to + i, load_elements<Element::kBFloat16>(row.address_of<Format>(i)));
  }
}

inline void read_blocks(Element stored, rules::BlockRow row, int channels, float* to) {
  rules::visit_block_format(stored, [&]<class Format>(Format) { read_blocks<Format>(row, channels, to); });
}

inline void write_blocks(Element stored, const float* from, int channels, rules::BlockRow row) {
  rules::visit_block_format(stored, [&]<class Format>(Format) {
    for (int first = 0; first < channels; first += Format::kBlock) {
      const int end = min(first + Format::kBlock, channels);
      float largest = 0;
      for (int i = first; i < end; ++i) largest = rules::larger_magnitude(largest, from[i]);
      for (int i = first; i < end; i += rules::kRunChannels) {
        rules::Run<Format>::encode(i, from + i, largest).store(row, i);
      }
    }
  });
}

// Replaces values by what the cache would hold for them.
inline void round_to_blocks(Element stored, int channels, float* values) {
  u64 codes[2 * kMaxHeadSize / sizeof(u64)];
  float scales[kMaxHeadSize / rules::kRunChannels];
  const rules::BlockRow row{reinterpret_cast<char*>(codes), reinterpret_cast<char*>(scales), sizeof(float)};
  write_blocks(stored, values, channels, row);
  read_blocks(stored, row, channels, values);
}

}  // namespace foveal::cpu::FOVEAL_ISA
