// The sizes of one variant of the portable prefill kernel.
#pragma once

#include "cuda/device/cache_format.cuh"
#include "cuda/device/row_map.h"
#include "cuda/kernels/portable/variant.h"

namespace foveal::cuda::portable {

using Variant = PortableVariant;
using Params = PortableParams;

constexpr int kPanelBytes = Variant::kPanelBytes;
constexpr int kStepBytes = 32;  // of each row, that one MMA takes

template <const Variant& kOf>
struct Traits {
  static constexpr Variant kVariant = kOf;
  static constexpr rules::Features kFeatures = kOf.features;
  static constexpr Element kType = kFeatures.element;
  static constexpr int kElementBytes = rules::bytes_of(kType);
  static constexpr int kThreads = kOf.tiling.threads(), kCtasPerSm = kOf.ctas_per_sm, kStages = kOf.tiling.stages;
  static constexpr int kBlocks = kOf.tiling.blocks, kTileKeys = kOf.tiling.keys, kChannels = kOf.slice_channels();
  static constexpr Packing kPacking = kOf.rows_are_heads ? Packing::kHeads : Packing::kTokens;
  static constexpr bool kHasDenseMask = kOf.staged_mask() != Element::kNone;
  static constexpr bool kHasBlocks = rules::CacheFormat::of(kFeatures).has_blocks();
  static constexpr bool kScattered = kFeatures.paged || kFeatures.listed() || kHasBlocks;  // each key is looked up
  static constexpr bool kQuantized = kOf.quantized(), kSinglePrecision = kType == Element::kFloat32 && !kQuantized;
  static constexpr QuantizedSizes kSizes{kOf.dim, kOf.v_dim, rules::bytes_of(kOf.values)};

  // For SplitKv, to which each block of 16 rows is a warp.
  static constexpr int kValueDim = kChannels, kConsumerWarps = kOf.tiling.warps * kBlocks;

  // A long Q K^T is a loop over panels, to keep the code small.
  static constexpr bool kLoopsOverPanels = kSinglePrecision || (kOf.dim > 256 && !kQuantized);
  static constexpr int kDepthBytes = round_up(kOf.k_row_bytes(), kLoopsOverPanels ? kPanelBytes : kStepBytes);

  // Eight threads copy a row, so the CTA copies a tile in passes of this many rows.
  static constexpr int kPassRows = kThreads / 8;
};

}  // namespace foveal::cuda::portable
