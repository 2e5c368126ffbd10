// What a prefill kernel knows of each tile of a dense mask and a bit mask, from the scan that precedes it.
#pragma once

#include "rules/visibility.h"

namespace foveal::cuda {

// Whether a prefill kernel must find out what masks do to each tile inside the band. Listed keys are in no
// such tiles.
constexpr bool has_masks(const rules::Features& f) {
  return (f.mask != rules::Element::kNone || f.patterned()) && !f.listed();
}

// Whether there is a summary. Sink tokens move the keys off the summary's tiles, and a ring has lost most of its keys.
constexpr bool has_summary(const rules::Features& f) {
  return (f.mask != rules::Element::kNone || f.bits != rules::BitLayout::kNone) && !f.sink_tokens && !f.cyclic &&
         !f.listed();
}

// One rules::Coverage for each tile of the masks. Tiles start at multiples of their size, and an axis along which both
// are broadcast has a stride of 0.
struct MaskSummary {
  u8* coverages;
  i64 sequence_stride, head_stride, row_stride;
  bool aligned;  // the dense mask's rows can be read 16 bytes at a time

  // Indexed by the tile of keys.
  FOVEAL_INLINE const u8* row_of_tiles(int sequence, int head, int q_tile) const {
    return coverages + sequence * sequence_stride + head * head_stride + q_tile * row_stride;
  }
};

// The bytes between two rows of a mask's tile in shared memory. The padding spreads the rows over the banks.
constexpr int staged_mask_pitch(rules::Element mask, int keys) {
  return mask == rules::Element::kNone ? 0
                                       : keys * rules::bytes_of(mask) + (mask == rules::Element::kFloat32 ? 32 : 16);
}

}  // namespace foveal::cuda
