// The TMA coordinates of some rows of a tensor.
#pragma once

#include "cuda/device/persistent.h"
#include "cuda/device/ptx/tma.cuh"
#include "rules/address.h"

namespace foveal::cuda {

// `rows` tokens of one head, of which those in `wanted` belong to the sequence. The others arrive as zeros, and are
// never stored. `wanted` may not both begin and end inside the box.
struct BoxRows {
  rules::Slot first;
  int head, rows;
  Range wanted;
};

struct Box {
  const TensorMap* map;
  int at[3];

  // `start` is the address of the first row.
  template <class T>
  FOVEAL_INLINE static Box of(const TensorMaps& maps, const rules::View& tensor, const char* start, BoxRows box) {
    const bool whole = box.wanted.covers({0, box.rows}) && !rules::in_second_pool(T::kFeatures, box.first);
    if (!T::kClips || whole) return {&maps.whole, {box.first.token, box.head, box.first.page}};
    const int row = box.wanted.begin > 0 ? -box.wanted.begin : max(box.rows - box.wanted.end, 0);
    const u64 distance = u64(start) - u64(tensor.data) - row * tensor.token;
    const int near = int(distance >> TensorMaps::kNearStrideBits) & ((1 << TensorMaps::kDigitBits) - 1);
    return {&maps.clipped, {row, near, int(distance >> TensorMaps::kFarStrideBits)}};
  }
  template <class T>
  FOVEAL_INLINE static Box of(const TensorMaps& maps, const rules::View& tensor, BoxRows box) {
    return of<T>(maps, tensor, tensor.row(box.first.page, box.first.token, box.head), box);
  }
  FOVEAL_INLINE static Box of_zeros(const TensorMaps& maps, int rows) { return {&maps.clipped, {rows, 0, 0}}; }

  template <int kBytes>
  FOVEAL_INLINE void load(char (&tile)[kBytes], int panel_bytes, int first_row, ptx::Mbarrier& barrier) const {
    FOVEAL_UNROLL
    for (int panel = 0; panel < kBytes / panel_bytes; ++panel) {
      ptx::tma_load(ptx::shared_address(tile) + panel * panel_bytes + first_row * kPanelRowBytes, *map,
                    {panel * kPanelChannels, at[0], at[1], at[2]}, barrier);
    }
  }
};

}  // namespace foveal::cuda
