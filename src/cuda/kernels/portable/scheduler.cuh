// From a CTA's number to its rows, as PortableGrid lays them out.
#pragma once

#include "cuda/device/fill_rows.cuh"
#include "cuda/kernels/portable/shared_tile.cuh"
#include "rules/address.h"
#include "rules/pattern.h"

namespace foveal::cuda::portable {

template <class T>
struct WorkTile {
  rules::Sequence sequence;
  Range tokens;  // of the sequence; empty if the CTA has nothing to compute
  Range heads;
  int kv_head;
  Range channels;  // of V and of the output

  FOVEAL_INLINE int rows() const { return T::kVariant.rows_are_heads ? heads.size() : tokens.size(); }

  FOVEAL_INLINE RowMap<T::kPacking> row_map(int first_row) const { return {{tokens.begin, heads.begin}, first_row}; }

  // Heads share a CTA only if they share their masks.
  FOVEAL_INLINE rules::Pattern pattern(const rules::Problem& p) const {
    return {T::kFeatures, p, sequence, heads.begin};
  }
};

template <class T>
FOVEAL_INLINE u32 splits_of(const PortableGrid& grid) {
  return T::kFeatures.listed() ? grid.splits : 1;
}

// The key tiles of this CTA's split.
template <class T>
FOVEAL_INLINE Range own_key_tiles(const PortableGrid& grid, Range keys) {
  const u32 splits = splits_of<T>(grid), split = ptx::cta() % splits;
  const Range all{keys.begin / T::kTileKeys, keys.empty() ? 0 : ceil_div(keys.end, T::kTileKeys)};
  return splits == 1 ? all : Range{int(all.end * split / splits), int(all.end * (split + 1) / splits)};
}

struct GridPlace {
  int tile, column;
};

// Counts from the end, so that the section that runs last is a whole one, whose short tiles fill the last gaps.
template <class T>
FOVEAL_INLINE GridPlace place_in(const PortableGrid& grid) {
  const u32 index = u32(ptx::ctas() - 1 - ptx::cta()) / splits_of<T>(grid),
            per_section = grid.section_columns * grid.tiles;
  const u32 first = index / per_section * grid.section_columns, within = index % per_section;
  const u32 columns = min<u32>(grid.section_columns, grid.columns - first);
  return {int(within / columns), int(first + within % columns)};
}

FOVEAL_INLINE int first_tile_of(const rules::Problem& p, TokenTiles tiles, int sequence) {
  return tiles.first_packed(clamp(p.q_offsets[sequence], 0, p.q_rows), sequence);
}

FOVEAL_INLINE int sequence_with_tile(const rules::Problem& p, TokenTiles tiles, int tile) {
  int low = 0;
  for (int high = p.batch; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (first_tile_of(p, tiles, middle) <= tile ? low : high) = middle;
  }
  return low;
}

// Writes the rows of a sequence that are no queries. This CTA is number `rank` of the `count` that may help.
template <class T>
FOVEAL_INLINE void fill_padding_of(const Params& params, int sequence, Range heads, int rank, int count) {
  const rules::Sequence s = rules::sequence_of(T::kFeatures, params.problem, sequence);
  if (rank < count && params.q_lens.contains(s.q_len)) {
    fill_padding<T::kFeatures.output_element()>(params.problem, s, heads,
                                                {rank * T::kThreads + ptx::thread(), count * T::kThreads});
  }
}

// Also does the CTA's share of the rows that attention does not write.
template <class T>
FOVEAL_INLINE WorkTile<T> work_of_cta(const Params& params) {
  constexpr int kMostHelpers = 1024;  // CTAs that fill rows together
  const rules::Problem& p = params.problem;
  const PortableGrid& grid = params.grid;
  constexpr TokenTiles kPlainTiles = TokenTiles::of(T::kVariant.tile_tokens(), T::kVariant.tile_tokens());
  const TokenTiles tiles = T::kFeatures.listed() ? params.token_tiles : kPlainTiles;
  auto [tile, column] = place_in<T>(grid);
  const auto take = [&column = column](u32 count) {
    const int digit = u32(column) % count;
    column = u32(column) / count;
    return digit;
  };
  const int first_channel = take(T::kVariant.slices()) * T::kVariant.slice_channels();
  const int head_in_group = take(grid.head_tiles) * T::kVariant.tile_heads(), kv_head = take(p.kv_heads);
  const int first_head = kv_head * p.group + head_in_group;
  const Range heads{first_head, first_head + min(T::kVariant.tile_heads(), p.group - head_in_group)};
  int sequence = column;

  if constexpr (T::kFeatures.ragged) {
    if (params.q_lens.contains(0) && ptx::cta() < kMostHelpers) {
      fill_unowned_rows<T::kFeatures.output_element()>(
          p, {ptx::cta() * T::kThreads + ptx::thread(), min(ptx::ctas(), kMostHelpers) * T::kThreads});
    }
    if (grid.spans_batch) {
      // By number, since offsets that fall could hide a sequence from the search.
      if (first_channel == 0 && tile < p.batch) fill_padding_of<T>(params, tile, heads, 0, 1);
      sequence = sequence_with_tile(p, tiles, tile);
      tile -= first_tile_of(p, tiles, sequence);
    } else if (first_channel == 0) {
      fill_padding_of<T>(params, sequence, heads, tile, min(grid.tiles, kMostHelpers));
    }
  }

  const rules::Sequence s = rules::sequence_of(T::kFeatures, p, sequence);
  const bool ours = tile >= 0 && tile < tiles.count(s.q_len) && params.q_lens.contains(s.q_len);
  const int first_token = ours ? tiles.first_token(tile) : s.q_len;
  return {.sequence = s,
          .tokens = {first_token, min(first_token + tiles.size(tile), s.q_len)},
          .heads = heads,
          .kv_head = kv_head,
          .channels = {first_channel, min(first_channel + T::kVariant.slice_channels(), T::kVariant.v_dim)}};
}

// Every CTA of a sequence checks all its live pages, so that they agree, and the main loop need check none.
template <class T>
FOVEAL_INLINE bool has_bad_page(const rules::Problem& p, const rules::Sequence& s) {
  if (!T::kFeatures.paged || T::kFeatures.listed()) return false;
  const Range live = rules::live_keys(T::kFeatures, p, s);
  const int end = live.empty() ? 0 : rules::page_index(p.page_table, live.end - 1) + 1;
  bool bad = false;
  FOVEAL_NO_UNROLL
  for (int page = rules::page_index(p.page_table, live.begin) + ptx::thread(); page < end; page += T::kThreads) {
    const auto is_missing = [&](rules::Kv kv) {
      return !rules::exists(T::kFeatures, p, rules::slot_of(T::kFeatures, p, s, page * p.page_table.page_size, kv));
    };
    bad |= is_missing(rules::Kv::kKey) || (T::kFeatures.two_tables && is_missing(rules::Kv::kValue));
  }
  return ptx::warp_uniform(ptx::syncthreads_or(bad));
}

}  // namespace foveal::cuda::portable
