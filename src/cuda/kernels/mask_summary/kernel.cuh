// Finds which tiles of a dense mask and a bit mask are empty, full or partial. It stops at the first rows of a partial
// tile, so a bias costs next to nothing and only a mask with tiles to skip is read whole.
#pragma once

#include "cuda/device/elements.cuh"
#include "cuda/device/ptx/thread.cuh"
#include "cuda/kernels/mask_summary/variant.h"
#include "rules/pattern.h"

namespace foveal::cuda::mask_summary {

using Variant = MaskSummaryVariant;
using Params = MaskSummaryParams;

template <const Variant& kOf>
struct Traits {
  static constexpr Variant kVariant = kOf;
  // Before 12.8, NVRTC finds a const and a plain operand incompatible here.
  static constexpr Element kMask = kOf.mask == Element::kNone ? Element::kBool : Element{kOf.mask};
  static constexpr int kChunkEntries = 16 / rules::bytes_of(kMask), kThreads = Variant::kThreads, kCtasPerSm = 8;
};

template <class T>
FOVEAL_INLINE u32 coverage_of_entry(const char* entry) {
  if constexpr (T::kMask == Element::kBool) {
    return rules::coverage_of_flag(*entry);
  } else {
    return rules::coverage_of_bias(load_element<T::kMask>(entry));
  }
}

template <class T>
FOVEAL_INLINE u32 coverage_of_word(u32 word) {
  if constexpr (T::kMask == Element::kBool) {
    const bool has_zero_byte = (word - 0x01010101) & ~word & 0x80808080;
    return rules::coverage_of_flag(word != 0) | rules::coverage_of_flag(!has_zero_byte);
  } else if constexpr (T::kMask == Element::kFloat32) {
    return rules::coverage_of_bias(ptx::as_float(word));
  } else {
    const float2 pair = ptx::unpack<T::kMask>(word);
    return rules::coverage_of_bias(pair.x) | rules::coverage_of_bias(pair.y);
  }
}

template <class T>
FOVEAL_INLINE u32 coverage_of_chunk(const char* chunk) {
  const uint4 words = *reinterpret_cast<const uint4*>(chunk);
  return coverage_of_word<T>(words.x) | coverage_of_word<T>(words.y) | coverage_of_word<T>(words.z) |
         coverage_of_word<T>(words.w);
}

// Visits a grid of `rows` by `columns` places, some loads at a time, until the warp has found the grid partial.
template <class CoverOf>
FOVEAL_INLINE rules::Coverage scan(int rows, int columns, CoverOf coverage_of) {
  constexpr int kLoads = 4;
  const int places = rows * columns;
  u32 coverage = 0;
  for (int first = 0; first < places && coverage != rules::kPartial; first += 32 * kLoads) {
    FOVEAL_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      const u32 place = min(first + 32 * load + ptx::lane(), places - 1);
      coverage |= coverage_of(int(place / columns), int(place % columns));
    }
    coverage = (ptx::vote_any(coverage & rules::kFull) ? rules::kFull : 0) |
               (ptx::vote_any(coverage & rules::kEmpty) ? rules::kEmpty : 0);
  }
  return rules::Coverage(coverage);
}

struct MaskTile {
  int sequence, head;
  Range rows, keys;
};

template <class T>
FOVEAL_INLINE rules::Coverage scan_dense_mask(const Params& params, const MaskTile& tile) {
  const rules::Problem& p = params.problem;
  const char* corner = rules::mask_entry(p, tile.sequence, tile.head, tile.rows.begin, tile.keys.begin);
  if (params.summary.aligned && tile.keys.size() % T::kChunkEntries == 0) {
    return scan(tile.rows.size(), tile.keys.size() / T::kChunkEntries,
                [&](int row, int chunk) { return coverage_of_chunk<T>(corner + row * p.mask.token + 16 * chunk); });
  }
  return scan(tile.rows.size(), tile.keys.size(), [&](int row, int key) {
    return coverage_of_entry<T>(corner + row * p.mask.token + key * p.mask.channel);
  });
}

template <class T>
FOVEAL_INLINE rules::Coverage scan_bit_mask(const rules::Problem& p, const MaskTile& tile) {
  const Range words{tile.keys.begin / 32, ceil_div(tile.keys.end, 32)};
  return scan(tile.rows.size(), words.size(), [&](int row, int column) {
    const int word = words.begin + column;
    const u32 inside = rules::low_bits(tile.keys.end - 32 * word) & ~rules::low_bits(tile.keys.begin - 32 * word);
    const u32 bits = rules::word_of_bits(rules::Features::of(rules::MaskFeatures{.bits = T::kVariant.bits}), p,
                                         tile.sequence, tile.head, tile.rows.begin + row, word);
    return u32(bits & inside ? rules::kFull : 0) | u32(~bits & inside ? rules::kEmpty : 0);
  });
}

template <class T>
FOVEAL_INLINE void kernel(const Params& params) {
  const MaskSummaryGrid& grid = params.grid;
  const i64 number = static_cast<i64>(ptx::cta()) * (T::kThreads / 32) + ptx::thread() / 32;
  if (number >= grid.tiles) return;
  const i64 row_of_tiles = number / grid.key_tiles, matrix = row_of_tiles / grid.q_tiles;
  const int first_key = static_cast<int>(number % grid.key_tiles) * grid.tile_keys;
  const int first_row = static_cast<int>(row_of_tiles % grid.q_tiles) * grid.tile_rows;
  const MaskTile tile{.sequence = static_cast<int>(matrix / grid.heads),
                      .head = static_cast<int>(matrix % grid.heads),
                      .rows = {first_row, min(first_row + grid.tile_rows, grid.rows)},
                      .keys = {first_key, min(first_key + grid.tile_keys, grid.keys)}};

  rules::Coverage coverage = rules::kFull;
  if (T::kVariant.bits != rules::BitLayout::kNone) coverage = scan_bit_mask<T>(params.problem, tile);
  if (T::kVariant.mask != Element::kNone && coverage != rules::kEmpty)
    coverage = rules::both(coverage, scan_dense_mask<T>(params, tile));
  if (ptx::lane() == 0) params.summary.coverages[number] = coverage;
}

}  // namespace foveal::cuda::mask_summary
