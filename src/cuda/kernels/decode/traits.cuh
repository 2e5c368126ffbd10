// The decode kernel's sizes and shared memory.
#pragma once

#include "cuda/device/ptx/mbarrier.cuh"
#include "cuda/device/transform.cuh"
#include "cuda/kernels/decode/variant.h"

namespace foveal::cuda::decoding {

constexpr rules::Features kFeatures = kVariant.features;
constexpr Element kType = kFeatures.element;
constexpr int kElementBytes = rules::bytes_of(kType);
constexpr Element kStored = kVariant.features.stored_element();
constexpr bool k8BitCache = kVariant.has_8_bit_cache(), kShiftsKeys = kVariant.shifts_keys();
constexpr bool kMultipliesKeyCodes = k8BitCache && !kShiftsKeys;
constexpr int kDim = kVariant.dim, kValueDim = kVariant.v_dim;
constexpr int kWarps = kVariant.warps, kThreads = kVariant.threads(), kStages = kVariant.stages;
constexpr int kGroupWarps = kVariant.group_warps, kWarpGroups = kVariant.warp_groups();
constexpr int kNewTiles = kVariant.new_tiles;
constexpr bool kAppends = kNewTiles > 0;
constexpr int kTileKeys = kDecodeTileKeys, kStepKeys = kVariant.step_keys();
constexpr int kTileRows = kDecodeTileRows, kRowTiles = kVariant.row_tiles, kRows = kVariant.rows();
constexpr int kSplits = kVariant.splits, kCluster = kVariant.cluster();
constexpr int kQuads = kValueDim / 4;  // results are merged four channels at a time

using RowTransform = Transform<kFeatures, kWidePairs>;
using RowSlice = RowTransform::RowSlice;

inline int warp() { return ptx::thread() >> 5; }
inline int warp_group() { return warp() / static_cast<u32>(kGroupWarps); }
inline int warp_in_group() { return warp() % static_cast<u32>(kGroupWarps); }
inline void sync_warp_group() { kGroupWarps > 1 ? ptx::bar_sync(1 + warp_group(), 32 * kGroupWarps) : ptx::syncwarp(); }

// Rows of channels, stored as panels that are 128 bytes wide. An XOR spreads the same 16 bytes of 8 rows over all
// banks.
template <int kHeight, int kChannels, Element kElement>
struct Matrix {
  static constexpr int kPanels = DecodeVariant::row_bytes(kChannels, kElement) / 128;
  static constexpr int kChannelBytes = rules::bytes_of(kElement), kRowBytes = kChannels * kChannelBytes;

  alignas(128) char bytes[kPanels * kHeight * 128];

  static constexpr u32 offset(u32 row, u32 byte) {
    return byte / 128 * (kHeight * 128) + row * 128 + (byte % 128 ^ row % 8 * 16);
  }
  // Moves an offset or an address on, by one XOR and an immediate. The move may share no bit with its row and byte.
  static constexpr u32 moved(u32 address, u32 rows, u32 bytes) {
    return (address ^ (offset(rows, bytes) & 0x70)) + (offset(rows, bytes) & ~0x70);
  }
  char* channel(u32 row, u32 channel) { return &bytes[0] + offset(row, channel * kChannelBytes); }
  u32 address(int row, int byte) const { return ptx::shared_address(bytes) + offset(row, byte); }
};

using Queries = Matrix<kRows, kDim, kType>;
using Keys = Matrix<kTileKeys, kDim, kStored>;
using Values = Matrix<kTileKeys, kValueDim, kStored>;
using UpcastKeys = Matrix<kTileKeys, kDim, kType>;  // the same as Keys, unless those are codes

template <bool kLatent>
struct TileOf {
  Keys k;
  Values v;
};
template <>
struct TileOf<true> {
  union {
    Keys k;
    Values v;
  };
};
using Tile = TileOf<kFeatures.latent>;

// One row's attention over some of its keys.
struct PartialRow {
  float4 values[kQuads];  // their weighted sum
  float4 totals;          // x is the score that weights are measured from, and y their sum
};
static_assert(sizeof(PartialRow) == kVariant.partial_bytes());

// Where the sequences of a chunk lie when their steps are laid end to end.
struct StreamKPlan {
  static constexpr int kSequences = kSplits > 1 ? 1 : kVariant.stream_k_sequences();

  struct Span {
    int steps, cost;
  } before[kSequences + 1], of_warp[kWarps];
  struct {
    int sequence, step;
  } edges[2];  // of this CTA's share
};

// Row r is merged by the CTA of rank r % kCluster.
struct Inbox {
  PartialRow rows[kCluster > 1 ? ceil_div(kRows, kCluster) : 1][kCluster];
  ptx::Mbarrier barrier;
};

union GroupSpace {
  float4 dots[kGroupWarps][kRowTiles][kGroupWarps > 1 ? 32 : 1];  // during a tile: q . k over each member's channels
  PartialRow rows[kTileRows];                                     // at the end of a sequence
};

struct Shared {
  Tile tiles[kVariant.tiles()];
  Queries q;
  GroupSpace of_group[kWarpGroups];
  union {
    Inbox inbox;
    StreamKPlan plan;
  };

  Tile& stage(u32 step) { return tiles[warp_group() * kStages + step % kStages]; }
  Tile& new_tile(u32 index) { return tiles[kWarpGroups * kStages + (kNewTiles > 1 ? index : u32(kNewTiles - 1))]; }

  // A tile's keys, if they are no codes, and else where their copy goes.
  UpcastKeys& upcast_keys_of(Tile& tile) {
    const int spare = kWarpGroups * kStages + kNewTiles + warp_group() * kVariant.spare_tiles();
    return reinterpret_cast<UpcastKeys&>(kVariant.spare_tiles() > 0 ? tiles[spare].k : tile.k);
  }
};
static_assert(sizeof(Shared) <= kVariant.shared_bytes());

}  // namespace foveal::cuda::decoding
