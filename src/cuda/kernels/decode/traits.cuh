// The decode kernel's sizes and shared memory.
#pragma once

#include "cuda/device/cache_format.cuh"
#include "cuda/device/fragment.cuh"
#include "cuda/device/ptx/mbarrier.cuh"
#include "cuda/device/transform.cuh"
#include "cuda/kernels/decode/variant.h"

namespace foveal::cuda::decode {

using Variant = DecodeVariant;
using Params = DecodeParams;
using Layout = TransposedMmaLayout;

constexpr int kTileKeys = kDecodeTileKeys, kTileRows = kDecodeTileRows;

template <const Variant& kOf>
struct Traits {
  static constexpr Variant kVariant = kOf;
  static constexpr rules::Features kFeatures = kOf.features, kTransforms = kFeatures;
  static constexpr int kPairs = kWidePairs;
  static constexpr Element kType = kFeatures.element, kStored = kOf.cache().element;
  static constexpr int kWarps = kOf.warps, kThreads = kOf.threads(), kCtasPerSm = 1, kStages = kOf.stages;
  static constexpr int kGroupWarps = kOf.group_warps, kWarpGroups = kOf.warp_groups(), kStepKeys = kOf.step_keys();
  static constexpr int kRowTiles = kOf.row_tiles, kRows = kOf.rows(), kNewTiles = kOf.new_tiles;
  static constexpr int kSplits = kOf.splits, kCluster = kOf.cluster();

  static constexpr int kDim = kOf.dim, kValueDim = kOf.v_dim;
  static constexpr int kKeyBlocks = ceil_div(kDim, 16 * kGroupWarps);  // of 16 channels, that one warp multiplies
  static constexpr int kValueBlocks = ceil_div(kValueDim, 16 * kGroupWarps);
  static constexpr int kQuads = kValueDim / 4;  // results are merged four channels at a time

  static constexpr bool kAppends = kNewTiles > 0, kShiftsKeys = kOf.shifts_keys();
  static constexpr bool kNvfp4Cache = kOf.has_nvfp4(), kRecords = kOf.has_records(), kListed = kFeatures.listed();
  static constexpr bool k8BitCache = kOf.cache().quantized() && !kOf.cache().has_blocks();
  static constexpr bool kMultiplies8BitKeys = k8BitCache && !kShiftsKeys;
  static constexpr bool kMasked = kFeatures.mask != Element::kNone,
                        kFloatMask = kMasked && kFeatures.mask != Element::kBool;
};

inline int warp() { return ptx::thread() >> 5; }
template <class T>
inline int warp_group() {
  return warp() / static_cast<u32>(T::kGroupWarps);
}
template <class T>
inline int warp_in_group() {
  return warp() % static_cast<u32>(T::kGroupWarps);
}
template <class T>
inline void sync_warp_group() {
  T::kGroupWarps > 1 ? ptx::bar_sync(1 + warp_group<T>(), 32 * T::kGroupWarps) : ptx::syncwarp();
}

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
  // Advances an offset or an address by one XOR and an immediate. `rows` and `bytes` may share no bit with its own.
  static constexpr u32 moved(u32 address, u32 rows, u32 bytes) {
    return (address ^ (offset(rows, bytes) & 0x70)) + (offset(rows, bytes) & ~0x70);
  }
  char* channel(u32 row, u32 channel) { return &bytes[0] + offset(row, channel * kChannelBytes); }
  u32 address(int row, int byte) const { return ptx::shared_address(bytes) + offset(row, byte); }
};

template <class T>
using Queries = Matrix<T::kRows, T::kDim, T::kType>;
template <class T>
using Keys = Matrix<kTileKeys, T::kRecords ? T::kVariant.cache().row_bytes(T::kDim) : T::kDim, T::kStored>;
template <class T>
using Values = Matrix<kTileKeys, T::kValueDim, T::kRecords ? T::kType : T::kStored>;
template <class T>
using UpcastKeys = Matrix<kTileKeys, T::kDim, T::kType>;  // the same as Keys, unless the cache is quantised

template <class T>
struct SeparateTile {
  Keys<T> k;
  Values<T> v;
};

template <class T>
union LatentTile {
  Keys<T> k;
  Values<T> v;
};

template <class T>
struct RecordTile {
  Keys<T> k;
  u32 scales[kTileKeys][4];
};

// A *unit* is kNvfp4UnitChannels of a key or a value. A row has a key's units and then its value's.
template <class T>
struct Nvfp4Tile {
  static constexpr int kUnits = T::kVariant.nvfp4_units(), kKeyUnits = T::kDim / kNvfp4UnitChannels;
  using Codes = Matrix<kTileKeys, 32 * kUnits, Element::kInt8>;

  Codes codes;
  u32 scales[kUnits][kTileKeys];

  static constexpr int first_unit(rules::Kv kv) { return kv == rules::Kv::kKey || T::kFeatures.latent ? 0 : kKeyUnits; }
};

template <class T>
using Tile = Select<T::kNvfp4Cache, Nvfp4Tile<T>,
                    Select<T::kRecords, RecordTile<T>, Select<T::kFeatures.latent, LatentTile<T>, SeparateTile<T>>>>;

// The operands of two blocks of 16 channels, the second of which may lie in the padding of the rows.
struct TwoBlocks {
  uint4 first, second;
};

// One row's unnormalised result over some of its keys.
template <class T>
struct PartialRow {
  float4 o[T::kQuads];
  float4 totals;  // x is the row max, and y the row sum
};

struct Span {
  int steps, cost;
};

// Where the sequences of a chunk lie when their steps are laid end to end.
template <class T>
struct StreamKPlan {
  static constexpr int kSequences = T::kSplits > 1 ? 1 : T::kVariant.stream_k_sequences();

  Span before[kSequences + 1], of_warp[T::kWarps];
  struct {
    int sequence, step;
  } edges[2];  // of this CTA's share
};

// Row r is merged by the CTA of rank r % kCluster.
template <class T>
struct Inbox {
  PartialRow<T> rows[T::kCluster > 1 ? ceil_div(T::kRows, T::kCluster) : 1][T::kCluster];
  ptx::Mbarrier barrier;
};

template <class T>
union GroupSpace {
  float4 dots[T::kGroupWarps][T::kRowTiles]
             [T::kGroupWarps > 1 ? 32 : 1];  // during a tile: q . k over each warp's channels
  PartialRow<T> rows[kTileRows];             // at the end of a sequence
};

template <class T>
struct Shared {
  Tile<T> tiles[T::kVariant.tiles()];
  Queries<T> q;
  GroupSpace<T> of_group[T::kWarpGroups];
  union {
    Inbox<T> inbox;
    StreamKPlan<T> plan;
  };
  // The new tokens of an NVFP4 cache, before they are encoded: a key's channels, and then its value's.
  static constexpr bool kHasNewRows = T::kNvfp4Cache && T::kAppends;
  alignas(16) u16 new_rows[kHasNewRows ? T::kNewTiles * kTileKeys : 1]
                          [kHasNewRows ? kNvfp4UnitChannels * T::kVariant.nvfp4_units() : 8];

  Tile<T>& stage(u32 step) { return tiles[warp_group<T>() * T::kStages + step % T::kStages]; }
  Tile<T>& new_tile(u32 index) {
    return tiles[T::kWarpGroups * T::kStages + (T::kNewTiles > 1 ? index : u32(T::kNewTiles - 1))];
  }

  // A tile's own keys, or with a quantised cache the place of their 16-bit copy.
  UpcastKeys<T>& upcast_keys_of(Tile<T>& tile) {
    const int spare = T::kWarpGroups * T::kStages + T::kNewTiles + warp_group<T>() * T::kVariant.spare_tiles();
    return reinterpret_cast<UpcastKeys<T>&>(T::kVariant.spare_tiles() > 0 ? tiles[spare].k : tile.k);
  }
};

}  // namespace foveal::cuda::decode
