// Prefill with the instructions of sm_80: cp.async, ldmatrix and mma.sync. It takes any problem.
//
// A CTA keeps a tile of rows, and walks the tiles of keys that they see. Its warps share the copies of K and V and
// nothing else, so a tile costs one barrier. Each warp reads all of K and V from shared memory, which at 16 rows a warp
// takes longer than the products on an H100; hence two blocks of 16 rows wherever registers allow. While one warp is
// in its softmax, the tensor core serves a warp of another CTA.
#pragma once

#include "cuda/kernels/portable/warp_rows.cuh"

namespace foveal::cuda {

constexpr int kStages = kVariant.tiling.stages;

struct Stage {
  KTile k;
  VTile v;
};

struct Shared {
  QTile q;
  Stage stages[kStages];
  BlockMask masks[kHasDenseMask ? kVariant.tiling.rows() / kWarpRows : 1];
  Work work;
};
static_assert(sizeof(Shared) == kVariant.shared_bytes());

// The tiles that hold any of these keys, less those that masks hide.
class KeyTiles {
 public:
  FOVEAL_INLINE KeyTiles(const PortableParams& params, const Work& work, Range keys)
      : p_(params.problem),
        work_(work),
        left_{keys.begin / kKeys, keys.empty() ? 0 : ceil_div(keys.end, kKeys)},
        scanned_(params.summary.row_of_tiles(work.sequence.index, work.heads.begin,
                                             work.tokens.begin / kVariant.tile_tokens())),
        walk_(left_) {}

  FOVEAL_INLINE KeyTile next() {
    if (!has_masks(kFeatures)) return {left_.empty() ? -1 : left_.begin++, false};
    return walk_.next([&](int tile) {
      const Range keys{tile * kKeys, (tile + 1) * kKeys};
      return coverage_of_tile(kFeatures, work_.pattern(p_), scanned_ + tile, work_.tokens, keys);
    });
  }

 private:
  const rules::Problem& p_;
  const Work& work_;
  Range left_;
  const u8* scanned_;
  TileWalk walk_;
};

FOVEAL_INLINE void request_queries(QTile& to, const rules::Problem& p, const Work& work) {
  const char* first = p.q.row(work.sequence.index, work.sequence.q_start + work.tokens.begin, work.heads.begin);
  const i64 stride = kVariant.rows_are_heads ? p.q.head : p.q.token;
  to.request(StridedRows(first, stride), {0, work.rows()}, kVariant.dim, p.q.channel);
}

// Slots outside `keys` are not read, since they may hold NaN or lie in a page that is gone.
FOVEAL_INLINE void request_keys(Stage& to, const rules::Problem& p, const Work& work, Range keys, KeyTile tile) {
  if (tile.index < 0) return;
  const int first_key = tile.index * kKeys;
  const Range present{keys.begin - first_key, keys.end - first_key};
  static_assert(kKeys <= kThreads, "each thread looks up one key");
  const int key =
      kFeatures.paged ? clamp(first_key + ScatteredRows::row_to_find(), keys.begin, keys.end - 1) : first_key;
  const auto slot_of = [&](rules::Kv kv) { return rules::slot_of(kFeatures, p, work.sequence, key, kv); };
  const rules::Slot key_slot = slot_of(rules::Kv::kKey);
  const auto rows_of = [&](rules::Kv kv, const rules::View& view, int first_channel) {
    const rules::Slot slot = kv == rules::Kv::kValue && kFeatures.two_tables ? slot_of(kv) : key_slot;
    const char* start = kFeatures.two_pools ? rules::stored_row(kFeatures, p, slot, work.kv_head, kv)
                                            : view.row(slot.page, slot.token, work.kv_head);
    const char* row = start + first_channel * view.channel;
    if constexpr (kFeatures.paged) {
      return ScatteredRows(row);
    } else {
      return StridedRows(row, view.token);
    }
  };
  const auto request = [&](auto& into, auto rows, int channels, i64 stride) {
    kVariant.dequantizes() ? into.request_8_bit(rows, present, channels, stride)
                           : into.request(rows, present, channels, stride);
  };
  request(to.k, rows_of(rules::Kv::kKey, p.k, 0), kVariant.dim, p.k.channel);
  request(to.v, rows_of(rules::Kv::kValue, p.v, work.channels.begin), work.channels.size(), p.v.channel);
}

// Copies that any thread of the CTA has started become visible to all, with the tile's keys ready for the products.
FOVEAL_INLINE void await_copies(Stage& stage, const rules::Problem& p, const Work& work, KeyTile tile) {
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  if (kVariant.dequantizes() && tile.index >= 0) {
    stage.k.dequantize(rules::stored_scale(p, work.kv_head, rules::Kv::kKey));
    stage.v.dequantize(rules::stored_scale(p, work.kv_head, rules::Kv::kValue));
  }
  ptx::syncthreads();
}

// Patterns are worked out for few tiles. Read from shared memory, what they need takes no register between those.
FOVEAL_INLINE const Work& keep_for_patterns(Shared& shared, const Work& work) {
  if (!kFeatures.patterned()) return work;
  if (ptx::thread() == 0) shared.work = work;
  ptx::syncthreads();
  return shared.work;
}

FOVEAL_KERNEL(foveal_portable, PortableParams, kThreads, kVariant.ctas_per_sm) {
  const rules::Problem& p = params.problem;
  const Work work = claim_work(params);
  if (work.tokens.empty()) return;
  Shared& shared = ptx::shared_memory<Shared>();
  QuantizedOperands quantized(params, work);
  kQuantized ? quantized.request_queries(shared.q) : request_queries(shared.q, p, work);

  const bool bad_scale = rules::has_bad_scale(kFeatures, p, work.sequence.index, work.heads.begin, work.kv_head);
  const int fault = (has_bad_page(p, work.sequence) ? rules::kBadPage : 0) | (bad_scale ? rules::kBadScale : 0);
  const bool faulty = fault != 0;
  if (faulty && ptx::thread() == 0) report(p, fault);
  const Range keys = faulty ? Range{0, 0} : rules::Band::of(p, work.sequence).seen_by_any(kFeatures, p, work.tokens);
  const Work& kept = keep_for_patterns(shared, work);
  KeyTiles tiles(params, kept, keys);
  WarpRows rows(params, kept, shared.masks);
  const auto request = [&](Stage& to, KeyTile tile) {
    kQuantized ? quantized.request_keys(to.k, to.v, tile.index) : request_keys(to, p, work, keys, tile);
  };

  KeyTile tile = tiles.next();
  request(shared.stages[0], tile);
  rows.request_mask(tile);
  if (kQuantized) quantized.read_row_scales(rows.first_row());
  await_copies(shared.stages[0], p, work, tile);
  const Queries queries(shared.q, rows.first_row());

  BlockCarry carries[kBlocks];
  for (u32 step = 0;;) {
    const bool is_first = step == 0;
    const int segment_end = kVariant.long_sums ? round_up(tile.index + 1, kVariant.segment_keys() / kKeys) : 0;
    for (; tile.index >= 0 && (!kVariant.long_sums || tile.index < segment_end); ++step) {
      const KeyTile next = tiles.next();
      Stage &stage = shared.stages[step % kStages], &next_stage = shared.stages[(step + 1) % kStages];
      if (kStages > 1) request(next_stage, next);

      if (rows.sees(tile)) {
        Scores scores = {};
        kQuantized ? quantized.find_scores(scores, queries, stage.k, tile.index) : add_scores(scores, queries, stage.k);
        rows.apply_rules(scores, tile);
        rows.request_mask(next);
        rows.attend(scores, stage.v);
      }

      if (kStages == 1) {
        ptx::syncthreads();
        request(next_stage, next);
      }
      await_copies(next_stage, p, work, next);
      tile = next;
    }
    if (!kVariant.long_sums) break;
    rows.end_segment(carries, is_first, tile.index < 0);
    if (tile.index < 0) break;
  }
  rows.store(faulty);
}

}  // namespace foveal::cuda
