// DeepSeek's records: E4M3 codes with a scale for each block, and then 64 RoPE channels in bfloat16.
#pragma once

#include "rules/quantize.h"

namespace foveal::rules {

// The biased exponent of the least power of two, from 2^-13 to 2^120, under which E4M3 holds `largest`.
FOVEAL_INLINE constexpr u32 record_exponent(float largest) {
  constexpr u32 kPastLargestFraction = 0x7fffff - (bits_of(kLargestE4M3) & 0x7fffff);
  return clamp((bits_of(largest) + kPastLargestFraction) >> 23, 122U, 255U) - 8;
}

// V3.2: a token is its codes, its four float32 scales, and its tail.
struct Record656Format {
  static constexpr Element kCode = Element::kE4M3;
  static constexpr int kBlock = 128, kCodedChannels = 512, kTailOffset = 528;
  static constexpr int kChannels = 576, kBytes = 656, kRowBytes = kBytes;

  using Scale = float;
  FOVEAL_INLINE static Scale scale_for(float largest) { return float_of(record_exponent(largest) << 23); }
  FOVEAL_INLINE static constexpr float value_of(Scale scale) { return scale; }
};

// V4: a page holds its tokens' rows of codes and tail, and then for each token seven exponents and a spare byte.
struct Record584Format {
  static constexpr Element kCode = Element::kE4M3;
  static constexpr int kBlock = 64, kCodedChannels = 448, kTailOffset = 448;
  static constexpr int kChannels = 512, kBytes = 584, kRowBytes = 576;

  using Scale = u8;
  FOVEAL_INLINE static Scale scale_for(float largest) { return u8(record_exponent(largest)); }
  FOVEAL_INLINE static constexpr float value_of(Scale scale) {
    return scale == 0xff ? kNan : float_of(max(u32{scale} << 23, 0x400000U));
  }
};

}  // namespace foveal::rules
