// What the host and the GPU both know of a persistent, warp-specialised kernel that loads its tiles by TMA.
#pragma once

#include "cuda/device/counters.h"
#include "cuda/device/mask_summary.h"
#include "cuda/device/quantized_operands.h"
#include "cuda/device/row_map.h"
#include "cuda/device/tensor_map.h"
#include "rules/address.h"

namespace foveal::cuda {

// Tiles lie in shared memory as panels of 64 channels. TMA fills the channels past the head size with zeros.
constexpr int kPanelChannels = 64, kPanelRowBytes = 128;
constexpr int kWarpgroupRows = 64;
constexpr int kOutputBoxRows = 16;

// The tiles of keys that one tile of queries visits.
struct KeyTiles {
  rules::Band band;  // cut to the keys that those queries see
  int first_key;
  int count;  // at least 1
};

// How the tiles of queries are divided among the CTAs.
//
// With lengths that the host knows, this is a stream-K schedule. An *item* is one tile of one head's queries, and a
// *step* is one of its tiles of keys. A *job* is one item, or a long and a short one, and has at most job_steps steps.
// The steps of the first split_jobs jobs are split into run_steps for each CTA. The other jobs stay whole, and go to
// the CTAs in snake order.
struct Schedule {
  static constexpr int kSplitKeys = 512;  // that a split must save, to pay for its partial result

  int q_tiles, items;  // per head, and in all
  int section_heads;   // Items run over (section, query tile from the last, head of the section).
  int jobs, job_steps, split_jobs, run_steps;
  int item_ctas = 1;  // A dynamic schedule has no jobs. With few items, it may split each over this many CTAs.

  constexpr bool splits() const { return split_jobs > 0 || item_ctas > 1; }
};

// The rows of a packed kernel. cuda/device/step_plan.cuh defines the terms.
struct PackedRows {
  int heads, columns;  // that share a tile of rows, and how many such groups a sequence has
  Divisor by_heads;
  int list_rows, list_tiles;  // that share a key list, and the row tiles that they fill
  int most_keys;              // that a row tile visits
  int partial_rows;           // that the workspace holds

  FOVEAL_INLINE RowMap<Packing::kBoth> map(Query origin, int first_row) const {
    return {origin, first_row, heads, by_heads};
  }
};

constexpr int kMostPlannedSequences = 1024, kMostPlannedSplits = 32;
constexpr int partial_row_bytes(int v_dim) { return 32 + 4 * round_up(v_dim, 16); }

// The two tensor maps of a tensor.
struct TensorMaps {
  static constexpr int kNearStrideBits = 4, kFarStrideBits = 34, kDigitBits = 30;

  TensorMap whole;  // (channel, token, head, batch or page)
  // (channel, row, near, far), in variants that clip. The last two are the digits of a 64-bit distance from the
  // tensor's start, so a box may begin anywhere. `row` is only as long as a box, so a copy can choose where zeros take
  // the place of what lies beyond a sequence. A kernel that uses this map for every box is 6 to 10% slower.
  TensorMap clipped;
};

struct PersistentParams {
  TensorMaps q, k, v, out;

  rules::Problem problem;
  Range q_lens;
  int box_keys;  // in one TMA box of K or V, which lie in one page
  Schedule schedule;
  int cached_keys;  // how many keys of one head, with their values, should share L2
  MaskSummary summary;
  Quantized quantized;
  int first_channel;  // of the output that this launch computes
  char* partials;     // of split-KV: packed.partial_rows, or else float4 [CTA, 2, partial_words, consumer threads]
  Counters* counters;
  bool beside_previous;  // do not wait for the kernel before, which has itself waited for all earlier ones
  const int* runs_if;    // if there is such a word and it is 0, the launch has no work
  PackedRows packed;

  // Packed rows have no use for the maps of q and out, so Sol's pooled keys and values take their places.
  FOVEAL_INLINE const TensorMaps& pooled(rules::Kv kv) const { return kv == rules::Kv::kKey ? q : out; }
};

}  // namespace foveal::cuda
