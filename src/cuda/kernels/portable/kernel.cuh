// Prefill with the instructions of sm_80: cp.async, ldmatrix and mma.sync. It takes any problem.
//
// A CTA keeps a tile of rows, and walks the tiles of keys that they see. Its warps share the copies of K and V and
// nothing else, so a tile costs one barrier. Each warp reads all of K and V from shared memory, which at 16 rows a warp
// takes longer than the MMAs on an H100; hence two blocks of 16 rows wherever registers allow. While one warp is
// in its softmax, the tensor core serves a warp of another CTA.
#pragma once

#include "cuda/kernels/portable/listed_keys.cuh"
#include "cuda/kernels/portable/warp_rows.cuh"

namespace foveal::cuda::portable {

template <class T>
struct Stage {
  KTile<T> k;
  VTile<T> v;
};

template <class T>
struct Shared {
  QTile<T> q;
  Stage<T> stages[T::kStages];
  BlockMask<T> masks[T::kHasDenseMask ? T::kVariant.tiling.rows() / MmaLayout::kRows : 1];
  WorkTile<T> work;
  typename ListedKeys<T>::Table listed_keys;
};

template <class T>
FOVEAL_INLINE void request_queries(QTile<T>& to, const rules::Problem& p, const WorkTile<T>& work) {
  const char* first = p.q.row(work.sequence.index, work.sequence.q_start + work.tokens.begin, work.heads.begin);
  const i64 stride = T::kVariant.rows_are_heads ? p.q.head : p.q.token;
  to.request(StridedRows<T>(first, stride), Range{0, work.rows()}, T::kVariant.dim, p.q.channel);
}

// `slot_of(kv)` is the slot of the tile's first key or, where rows are scattered, of the key that this thread finds.
template <class T, class SlotOf, class Present>
FOVEAL_INLINE void request_slots(Stage<T>& to, const rules::Problem& p, const WorkTile<T>& work, SlotOf slot_of,
                                 Present present, bool is_pooled = false) {
  static_assert(T::kTileKeys <= T::kThreads, "each thread looks up one key");
  const rules::Slot key_slot = slot_of(rules::Kv::kKey);
  const auto own_slot = [&](rules::Kv kv) {
    return kv == rules::Kv::kValue && T::kFeatures.two_tables ? slot_of(kv) : key_slot;
  };
  if constexpr (T::kHasBlocks) {
    to.k.read_blocks(p, key_slot, present, work.kv_head, rules::Kv::kKey, {0, T::kVariant.dim});
    return to.v.read_blocks(p, own_slot(rules::Kv::kValue), present, work.kv_head, rules::Kv::kValue, work.channels);
  }
  const auto rows_of = [&](rules::Kv kv, const rules::View& view, int first_channel) {
    const rules::Slot slot = own_slot(kv);
    const char* start = T::kFeatures.two_pools ? rules::stored_row(T::kFeatures, p, slot, work.kv_head, kv)
                                               : view.row(slot.page, slot.token, work.kv_head);
    const char* row = start + first_channel * view.channel;
    if constexpr (T::kScattered) {
      return ScatteredRows<T>(row);
    } else {
      return StridedRows<T>(row, view.token);
    }
  };
  const auto request = [&](auto& into, auto rows, int channels, i64 stride) {
    T::kVariant.dequantizes() ? into.request_8_bit(rows, present, channels, stride)
                              : into.request(rows, present, channels, stride);
  };
  const rules::View k = rules::View::either(is_pooled, p.sol.keys, p.k),
                    v = rules::View::either(is_pooled, p.sol.values, p.v);
  request(to.k, rows_of(rules::Kv::kKey, k, 0), T::kVariant.dim, k.channel);
  request(to.v, rows_of(rules::Kv::kValue, v, work.channels.begin), work.channels.size(), v.channel);
}

template <class T>
FOVEAL_INLINE void request_listed_keys(Stage<T>& to, const rules::Problem& p, const WorkTile<T>& work,
                                       ListedKeys<T>& list, KeyTile tile) {
  if (tile.index < 0) return;
  const FoundKey found = list.find(tile);
  request_slots(
      to, p, work, [&](rules::Kv kv) { return kv == rules::Kv::kKey ? found.key : found.value; }, found.present,
      list.is_pooled(tile));
}

// Slots outside `keys` are not read, since they may hold NaN or lie in a page that is gone.
template <class T>
FOVEAL_INLINE void request_keys(Stage<T>& to, const rules::Problem& p, const WorkTile<T>& work, Range keys,
                                KeyTile tile) {
  if (tile.index < 0) return;
  const int first_key = tile.index * T::kTileKeys;
  const int key =
      T::kScattered ? clamp(first_key + ScatteredRows<T>::row_to_find(), keys.begin, keys.end - 1) : first_key;
  const auto slot_of = [&](rules::Kv kv) { return rules::slot_of(T::kFeatures, p, work.sequence, key, kv); };
  request_slots(to, p, work, slot_of, Range{keys.begin - first_key, keys.end - first_key});
}

// Copies that any thread of the CTA has started become visible to all, with the tile's keys ready for the GEMMs.
template <class T>
FOVEAL_INLINE void await_copies(Stage<T>& stage, const rules::Problem& p, const WorkTile<T>& work, KeyTile tile) {
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  if constexpr (T::kVariant.dequantizes() && !T::kHasBlocks) {
    if (tile.index >= 0) {
      stage.k.dequantize(Cache<T>::scale(p, work.kv_head, rules::Kv::kKey));
      stage.v.dequantize(Cache<T>::scale(p, work.kv_head, rules::Kv::kValue));
    }
  }
  ptx::syncthreads();
}

// Few tiles need the pattern. With its inputs in shared memory, the pattern takes no registers in the other tiles.
template <class T>
FOVEAL_INLINE const WorkTile<T>& keep_for_patterns(Shared<T>& shared, const WorkTile<T>& work) {
  if (!T::kFeatures.patterned()) return work;
  if (ptx::thread() == 0) shared.work = work;
  ptx::syncthreads();
  return shared.work;
}

template <class T>
FOVEAL_INLINE void kernel(const Params& params) {
  static_assert(sizeof(Shared<T>) == T::kVariant.shared_bytes());
  const rules::Problem& p = params.problem;
  const WorkTile<T> work = work_of_cta<T>(params);
  if (work.tokens.empty()) return;
  Shared<T>& shared = ptx::shared_memory<Shared<T>>();
  QuantizedOperands<T> quantized(params, work);
  T::kQuantized ? quantized.request_queries(shared.q) : request_queries(shared.q, p, work);

  const bool bad_scale = rules::has_bad_scale(T::kFeatures, p, work.sequence.index, work.heads.begin, work.kv_head);
  const int fault = (has_bad_page<T>(p, work.sequence) ? rules::kBadPage : 0) | (bad_scale ? rules::kBadScale : 0);
  const bool faulty = fault != 0;
  if (faulty && ptx::thread() == 0) report(p, fault);
  ListedKeys<T> list(p, work, shared.listed_keys);
  const Range keys = faulty ? Range{0, 0}
                     : T::kFeatures.listed()
                         ? list.places()
                         : rules::Band::of(p, work.sequence).seen_by_any(T::kFeatures, p, work.tokens);
  const WorkTile<T>& kept = keep_for_patterns(shared, work);
  const u8* scanned =
      params.summary.row_of_tiles(kept.sequence.index, kept.heads.begin, kept.tokens.begin / T::kVariant.tile_tokens());
  KeyRangeSource<has_masks(T::kFeatures)> tiles(own_key_tiles<T>(params.grid, keys));
  const auto next_tile = [&] {
    return tiles.next([&](int tile) {
      return coverage_of_tile(T::kFeatures, kept.pattern(p), scanned + tile, kept.tokens,
                              {tile * T::kTileKeys, (tile + 1) * T::kTileKeys});
    });
  };
  WarpRows<T> rows(params, kept, shared.masks);
  const auto request = [&](Stage<T>& to, KeyTile tile) {
    if (T::kFeatures.listed()) return request_listed_keys(to, p, work, list, tile);
    T::kQuantized ? quantized.request_keys(to.k, to.v, tile.index) : request_keys(to, p, work, keys, tile);
  };

  KeyTile tile = next_tile();
  request(shared.stages[0], tile);
  rows.request_mask(tile);
  if (T::kQuantized) quantized.read_row_scales(rows.first_row());
  await_copies(shared.stages[0], p, work, tile);
  const Queries<T> queries(shared.q, rows.first_row());

  BlockCarry<T> carries[T::kBlocks];
  for (u32 step = 0;;) {
    const bool is_first = step == 0;
    const int segment_end =
        T::kVariant.long_sums ? round_up(tile.index + 1, T::kVariant.segment_keys() / T::kTileKeys) : 0;
    for (; tile.index >= 0 && (!T::kVariant.long_sums || tile.index < segment_end); ++step) {
      const KeyTile next = next_tile();
      Stage<T>&stage = shared.stages[step % T::kStages], &next_stage = shared.stages[(step + 1) % T::kStages];
      if (T::kStages > 1) request(next_stage, next);

      if (T::kFeatures.listed() ? rows.has_rows() && list.has_keys(tile) : rows.sees(tile)) {
        // S = Q K^T
        Scores<T> s = {};
        T::kQuantized ? quantized.gemm_qk_and_scale(s, queries, stage.k, tile.index) : gemm_qk<T>(s, queries, stage.k);
        T::kFeatures.listed() ? rows.apply_listed_scores(s, list.keys_of(tile)) : rows.apply_scores(s, tile);
        rows.request_mask(next);

        // P = softmax(S), and O += P V
        rows.softmax_and_pv(s, stage.v);
      }

      if (T::kStages == 1) {
        ptx::syncthreads();
        request(next_stage, next);
      }
      await_copies(next_stage, p, work, next);
      tile = next;
    }
    if (!T::kVariant.long_sums) break;
    rows.end_segment(carries, is_first, tile.index < 0);
    if (tile.index < 0) break;
  }
  rows.epilogue((T::kFeatures.listed() && list.report_faults()) || faulty);
}

}  // namespace foveal::cuda::portable
