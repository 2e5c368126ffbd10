// The variants and the parameters of the kernel that scans a dense mask and a bit mask.
#pragma once

#include "cuda/device/mask_summary.h"

namespace foveal::cuda {

struct MaskSummaryVariant {
  static constexpr const char* kFamily = "mask_summary";
  static constexpr int kThreads = 128;  // a warp scans a tile

  rules::Element mask;
  rules::BitLayout bits;

  FOVEAL_FIELDS(mask, bits)
  bool operator==(const MaskSummaryVariant&) const = default;
};

struct MaskSummaryGrid {
  int rows, keys;            // of the masks; a broadcast row counts once
  int tile_rows, tile_keys;  // tile_keys is a multiple of 16
  int heads, q_tiles, key_tiles;
  i64 tiles;
};

struct MaskSummaryParams {
  rules::Problem problem;
  MaskSummaryGrid grid;
  MaskSummary summary;
};

}  // namespace foveal::cuda
