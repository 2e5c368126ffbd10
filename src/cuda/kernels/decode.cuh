// Decode in one launch: the new tokens' transforms, the append, attention split over the keys, and the merge. decode.h
// defines the terms.
//
// Decode only moves bytes: an SM of an H100 gets a tile of 8 KB every 400 to 600 cycles, and spends under 300
// instructions on it. So each team streams tiles through a ring of its own, and a CTA meets only where a sequence ends.
#pragma once

#include "cuda/kernels/blank_rows.cuh"
#include "cuda/kernels/decode/new_tokens.cuh"
#include "cuda/kernels/decode/partials.cuh"
#include "cuda/kernels/decode/tile_stream.cuh"

namespace foveal::cuda::decoding {

// The last teams take them, since the first have the most stored keys.
FOVEAL_INLINE void attend_to_new_tokens(WarpAttention& attention, const rules::Sequence& s, Shared& shared) {
  FOVEAL_NO_UNROLL
  for (int first = 0; first < kNewTiles; first += kTeams) {
    const int tile = first + kTeams - 1 - team();
    if (tile >= kNewTiles) return;
    attention.attend(shared, shared.new_tile(tile), {s.first_new_key() + tile * kTileKeys, s.keys.end}, /*mixed=*/true);
    sync_team();
  }
}

// A kernel that starts early gets the SMs that are left over. Those are unevenly spread over the GPU's groups of SMs,
// so a next decode would read more slowly from them, and only a short one gains.
FOVEAL_INLINE bool admits_next_kernel(const Column& column, const Schedule& schedule, const Piece& first) {
  return column.params.beside_prefill || (first.steps <= kStages && !schedule.goes_on_at(first.steps));
}

// With the CTA of the next head, if they are a pair. A piece that the ring holds whole is requested at once anyway.
FOVEAL_INLINE bool keeps_step(const Column& column, const Piece& piece) {
  return kVariant.may_pair_heads() && column.params.pairs_heads && piece.steps > kStages;
}

FOVEAL_INLINE void attend_to_share(const Column& column, const Schedule& schedule, TileStream& stream, Shared& shared) {
  stream.start(schedule);
  Piece piece = schedule.piece(0);
  NewTokens tokens(column);
  tokens.fetch(piece);  // before the tiles, so that they are rotated while those are on their way
  ptx::sync_warp();     // or the compiler sinks those loads below the branch and the copies
  if (schedule.idle()) return;

  FOVEAL_UNROLL
  for (int step = 0; step < kStages; ++step) stream.request(schedule, step, shared.stage(step));
  if (kVariant.early && admits_next_kernel(column, schedule, piece)) ptx::admit_next_kernel();
  tokens.clear_unused(shared);
  if constexpr (kCluster > 1) ClusterMerge::open(shared.inbox, column.rows_of(piece.sequence.q_len));

  for (int step = 0;;) {
    const rules::Sequence& s = piece.sequence;
    WarpAttention attention(column, s);
    bool missing = ptx::sync_cta_any(tokens.store(piece, shared));
    if (piece.takes_new) attend_to_new_tokens(attention, s, shared);
    if constexpr (kCluster > 1) ptx::cluster_wait();

    const int stop = step + piece.steps;
    const Piece next = schedule.goes_on_at(stop) ? schedule.piece(stop) : piece;
    if (schedule.goes_on_at(stop)) tokens.fetch(next);

    const bool in_step = keeps_step(column, piece);
    Range keys{piece.first_key + team() * kTileKeys, column.stored_keys(s).end};
    TileCarry carries[kRowTiles];
    FOVEAL_NO_UNROLL
    for (bool is_first = true;; is_first = false) {
      const int segment_end = kVariant.long_sums ? min(stop, step + kVariant.segment_steps()) : stop;
      FOVEAL_NO_UNROLL
      for (; step < segment_end; ++step, keys.begin += Schedule::kKeyStride) {
        const TileStream::Content content = stream.wait();
        if (in_step) ptx::cluster_arrive();
        const bool mixed = content == TileStream::kMixedKeys;
        if (TileStream::has_keys(content)) attention.attend(shared, shared.stage(step), keys, mixed);
        missing |= content == TileStream::kMissing;
        sync_team();
        if (in_step) ptx::cluster_wait();
        stream.request(schedule, step + kStages, shared.stage(step));
      }
      if (!kVariant.long_sums) break;
      attention.end_segment(carries, is_first, step == stop);
      if (step == stop) break;
    }

    if (kHasCodes && !(rules::is_stored_scale(column.k_scale) && rules::is_stored_scale(column.v_scale))) {
      attention.spoil();
      report(column.p, rules::kBadScale);
    }
    if (missing) {
      attention.spoil();
      report(column.p, stream.faults());
    }
    finish(column, piece, attention, shared);
    if (!schedule.goes_on_at(stop)) return;
    piece = next;
  }
}

// The warps of all CTAs that share these sequences take turns at them.
FOVEAL_INLINE void blank_sequences(const Column& column, Range sequences) {
  const Range heads{column.kv_head * column.p.group, (column.kv_head + 1) * column.p.group};
  FOVEAL_NO_UNROLL
  for (int i = sequences.begin + ptx::cta(0) * kWarps + warp(); i < sequences.end; i += ptx::ctas(0) * kWarps) {
    const rules::Sequence s = column.sequence(i);
    if (column.blanks(s)) blank_padding<output_type(kFeatures)>(column.p, s, heads, {ptx::lane(), 32});
  }
}

FOVEAL_INLINE bool blanks_unowned_rows(const Column& column) {
  if (!kVariant.has_q_offsets || !column.params.q_lens.contains(0) || ptx::cta(2) > 0) return false;
  return rules::owned_packed_rows(column.p).size() < column.p.q_rows;
}

FOVEAL_KERNEL(foveal_decode, DecodeParams, kThreads, 1) {
  Shared& shared = ptx::shared_memory<Shared>();
  if (kVariant.early) ptx::await_earlier_kernels();
  const Column column(params);
  TileStream stream(column);
  const Schedule schedule(column, shared);
  attend_to_share(column, schedule, stream, shared);
  if (schedule.has_blank_rows() && column.leads()) blank_sequences(column, schedule.sequences());
  if (blanks_unowned_rows(column)) {
    const int cta = ptx::cta(1) * ptx::ctas(0) + ptx::cta(0), ctas = ptx::ctas(1) * ptx::ctas(0);
    blank_unowned_rows<output_type(kFeatures)>(column.p, {cta * kThreads + ptx::thread(), ctas * kThreads});
  }
}

}  // namespace foveal::cuda::decoding
