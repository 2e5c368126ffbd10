// Lists the cells of 64 queries by 64 keys that a block map shows, and finds which is faster for the whole call: to
// visit those cells, or the tiles of two by two cells that have any.
#pragma once

#include "cuda/device/ptx/math.cuh"
#include "cuda/device/ptx/thread.cuh"
#include "cuda/kernels/block_list/variant.h"

namespace foveal::cuda::block_list {

using Variant = BlockListVariant;
using Params = BlockListParams;

template <const Variant& kOf>
struct Traits {
  static constexpr int kThreads = Variant::kThreads, kCtasPerSm = 4;
};

// Writes the lists of a tile of rows. Returns what they save over the tile's key tiles.
FOVEAL_INLINE int write_lists(const Params& params, int sequence, int head, int first_list) {
  const rules::Problem& p = params.problem;
  int counts[2] = {}, saving = 0;
  FOVEAL_NO_UNROLL
  for (int first = 0; first < p.list.width; first += 32) {
    const int entry = first + ptx::lane(), block = quotient(entry * Variant::kCell, p.pattern.map_keys);
    u32 shown[2];
    FOVEAL_UNROLL
    for (int i = 0; i < 2; ++i) {
      const char* row =
          p.pattern.block_map.row(sequence, quotient((first_list + i) * Variant::kCell, p.pattern.map_rows), head);
      const bool is_shown =
          first_list + i < params.lists && entry < p.list.width && row[block * p.pattern.block_map.channel] != 0;
      shown[i] = ptx::vote_ballot(is_shown);
      int* entries = reinterpret_cast<int*>(p.list.entries.row(sequence, first_list + i, head));
      if (is_shown) entries[counts[i] + ptx::popc(shown[i] & ((1U << ptx::lane()) - 1))] = entry;
      counts[i] += ptx::popc(shown[i]);
    }
    constexpr u32 kEven = 0x55555555;
    const u32 any = shown[0] | shown[1], all = shown[0] & shown[1];
    const int tiles = ptx::popc((any | any >> 1) & kEven), whole = ptx::popc(all & all >> 1 & kEven);
    saving += whole * params.costs.whole_tile + (tiles - whole) * params.costs.masked_tile;
  }
  FOVEAL_UNROLL
  for (int i = 0; i < 2; ++i) {
    if (first_list + i < params.lists && ptx::lane() == 0)
      *reinterpret_cast<int*>(p.list.counts.row(sequence, first_list + i, head)) = counts[i];
  }
  return saving - (counts[0] + counts[1]) * params.costs.cell;
}

template <class T>
FOVEAL_INLINE void kernel(const Params& params) {
  const int pairs = ceil_div(params.lists, 2), warps = ptx::ctas() * Variant::kWarps;
  int saving = 0;
  FOVEAL_NO_UNROLL
  for (int i = ptx::cta() * Variant::kWarps + ptx::thread() / 32; i < params.sequences * params.heads * pairs;
       i += warps) {
    const int matrix = quotient(i, pairs), sequence = quotient(matrix, params.heads);
    saving += write_lists(params, sequence, matrix - sequence * params.heads, 2 * (i - matrix * pairs));
  }

  Counters& counters = *params.counters;
  if (ptx::lane() == 0) ptx::red_add_release(&counters.finished, saving);
  ptx::syncthreads();
  const u32 last = ptx::ctas() - 1;
  if (ptx::thread() > 0 || ptx::atom_inc_acq_rel(&counters.departures, last) != last) return;
  const bool by_list = int(ptx::ld_acquire(&counters.finished)) > 0;
  *params.verdict = {by_list, !by_list};
  counters.finished = 0;
}

}  // namespace foveal::cuda::block_list
