// Finds the tiles that a dense mask hides, shows, or does more to. It stops at the first rows of a mixed tile, so a
// bias costs next to nothing and only a mask with tiles to skip is read whole.
#pragma once

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/mask_summary.h"
#include "cuda/kernels/ptx/thread.cuh"

namespace foveal::cuda {

constexpr int kEntryBytes = rules::bytes_of(kVariant.mask), kChunkEntries = 16 / kEntryBytes;

FOVEAL_INLINE u32 cover_of_entry(const char* entry) {
  if constexpr (kVariant.mask == Element::kBool) {
    return rules::cover_of_flag(*entry);
  } else {
    return rules::cover_of_bias(load_element<kVariant.mask>(entry));
  }
}

FOVEAL_INLINE u32 cover_of_word(u32 word) {
  if constexpr (kVariant.mask == Element::kBool) {
    const bool has_zero_byte = (word - 0x01010101) & ~word & 0x80808080;
    return rules::cover_of_flag(word != 0) | rules::cover_of_flag(!has_zero_byte);
  } else if constexpr (kVariant.mask == Element::kFloat32) {
    return rules::cover_of_bias(ptx::as_float(word));
  } else {
    const float2 pair = ptx::unpack<kVariant.mask>(word);
    return rules::cover_of_bias(pair.x) | rules::cover_of_bias(pair.y);
  }
}

FOVEAL_INLINE u32 cover_of_chunk(const char* chunk) {
  const uint4 words = *reinterpret_cast<const uint4*>(chunk);
  return cover_of_word(words.x) | cover_of_word(words.y) | cover_of_word(words.z) | cover_of_word(words.w);
}

// Visits a grid of `rows` by `columns` places, some loads at a time, until the warp has found it mixed.
template <class CoverOf>
FOVEAL_INLINE u32 scan(const char* corner, int rows, i64 row_stride, int columns, i64 column_stride, CoverOf cover_of) {
  constexpr int kLoads = 4;
  const int places = rows * columns;
  u32 cover = 0;
  for (int first = 0; first < places && cover != rules::kMixed; first += 32 * kLoads) {
    FOVEAL_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      const u32 place = min(first + 32 * load + ptx::lane(), places - 1);
      cover |= cover_of(corner + place / columns * row_stride + place % columns * column_stride);
    }
    cover =
        (ptx::any(cover & rules::kShown) ? rules::kShown : 0) | (ptx::any(cover & rules::kHidden) ? rules::kHidden : 0);
  }
  return cover;
}

FOVEAL_KERNEL(foveal_mask_summary, MaskSummaryParams, MaskSummaryVariant::kThreads, 8) {
  const i64 tile = static_cast<i64>(ptx::cta()) * (MaskSummaryVariant::kThreads / 32) + ptx::thread() / 32;
  if (tile >= params.tiles) return;
  const i64 row_of_tiles = tile / params.key_tiles, matrix = row_of_tiles / params.q_tiles;
  const int first_key = static_cast<int>(tile % params.key_tiles) * params.tile_keys;
  const int first_row = static_cast<int>(row_of_tiles % params.q_tiles) * params.tile_rows;
  const int keys = min(params.tile_keys, params.keys - first_key),
            rows = min(params.tile_rows, params.rows - first_row);

  const rules::View& mask = params.mask;
  const char* corner = mask.row(matrix / params.heads, first_row, matrix % params.heads) + first_key * mask.channel;
  const u32 cover =
      params.aligned && keys % kChunkEntries == 0
          ? scan(corner, rows, mask.token, keys / kChunkEntries, 16, [](const char* at) { return cover_of_chunk(at); })
          : scan(corner, rows, mask.token, keys, mask.channel, [](const char* at) { return cover_of_entry(at); });
  if (ptx::lane() == 0) params.covers[tile] = static_cast<u8>(cover);
}

}  // namespace foveal::cuda
