// NVFP4: E2M1 codes, and an E4M3 scale for each 16 channels in a tensor of its own.
#pragma once

#include "rules/quantize.h"

namespace foveal::rules {

struct Nvfp4Format {
  static constexpr Element kCode = Element::kNvfp4;
  static constexpr int kBlock = kNvfp4Block, kCodedChannels = kMaxHeadSize, kTailOffset = 0;

  using Scale = u8;
  FOVEAL_INLINE static Scale scale_for(float largest) { return nvfp4_scale(largest); }
  FOVEAL_INLINE static constexpr float value_of(Scale scale) { return from_e4m3(scale); }
};

}  // namespace foveal::rules
