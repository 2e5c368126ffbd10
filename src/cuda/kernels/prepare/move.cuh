// A warp moves all heads of one token. A lane thus loads its cosines and weights once, and has several heads in flight.
#pragma once

#include "cuda/kernels/blank_rows.cuh"
#include "cuda/kernels/prepare.h"
#include "cuda/kernels/transform.cuh"

namespace foveal::cuda::preparing {

constexpr rules::Features kFeatures = kVariant.features;
constexpr int kPairs = kVariant.pairs;
constexpr int kHeadsInFlight = 4;

// A stored key has had every transform, unless it waits for a shifted RoPE.
constexpr rules::Features pending_transforms(rules::Features f) {
  if (!kVariant.gathers) return f;
  f.input_bias = f.norm = false;
  if (!f.shift) f.rope = rules::RopeStyle::kNone;
  return f;
}
constexpr rules::Features kTransforms = pending_transforms(kFeatures);

using RowTransform = Transform<kTransforms, kPairs>;
using RowSlice = RowTransform::RowSlice;

// One token of a tensor. Absent if `data` is null.
struct Heads {
  char* data;
  i64 head, channel;

  FOVEAL_INLINE static Heads of(const rules::View& view, int batch, int token) {
    return {view.row(batch, token, 0), view.head, view.channel};
  }
  FOVEAL_INLINE char* row(int h) const { return data + h * head; }
};

struct Move {
  Operand operand;
  int position, token;  // as Transform::of takes them
  Heads from;
  Heads to = {};      // gets the token as a cache stores it
  Heads staged = {};  // gets it ready for the scores
  bool lost = false;  // its slot does not exist, so `staged` gets NaN
};

FOVEAL_INLINE void deliver(const rules::Problem& p, const Move& move, Part part, int head, RowSlice slice,
                           const RowTransform& transform) {
  const SlicePlace place = RowTransform::place_of(p, part);
  const int channels = RowTransform::channels_of(p, part);
  if (!kVariant.stages || move.to.data) slice.store(move.to.row(head), move.to.channel, place, channels);
  if (!kVariant.stages || !move.staged.data) return;
  if (kFeatures.shift && place.rotates) slice.rotate(transform.turns);
  if (move.lost) slice = RowSlice::filled_with(ptx::as_float(kNanBits));
  slice.store(move.staged.row(head), move.staged.channel, place, channels);
}

// The warp splits into teams that each span a row. A norm needs all lanes to take the same way through the loops.
FOVEAL_INLINE void carry_out(const PrepareParams& params, const rules::Sequence& s, const Move& move) {
  const rules::Problem& p = params.problem;
  const int heads = move.operand == kQueries ? p.heads : p.kv_heads;
  const int slices = ceil_div(move.operand == kValues ? p.v_dim : p.dim, 2 * kPairs);
  const int team_size = kTransforms.norm ? norm_team(slices) : min(slices, 32);
  const int teams = quotient(32, team_size), team = quotient(ptx::lane(), team_size);
  if (team >= teams) return;

  FOVEAL_NO_UNROLL
  for (int first_slice = 0; first_slice < slices; first_slice += team_size) {
    const Part part{move.operand, first_slice + ptx::lane() - team * team_size};
    const RowTransform transform = RowTransform::of(p, s, part, move.position, move.token);
    if (transform.bad_position) report(params.state, rules::kBadPosition);
    FOVEAL_NO_UNROLL
    for (int first_head = 0; first_head < heads; first_head += teams * kHeadsInFlight) {
      const auto head_at = [&](int i) { return first_head + i * teams + team; };
      const auto row_at = [&](int i) {
        const int head = min(head_at(i), heads - 1);
        return InputRow{move.from.row(head), move.from.channel, head};
      };
      RowTransform::Input held[kHeadsInFlight];
      FOVEAL_UNROLL
      for (int i = 0; i < kHeadsInFlight; ++i) held[i] = RowTransform::load(p, part, row_at(i));
      FOVEAL_UNROLL
      for (int i = 0; i < kHeadsInFlight; ++i) {
        const RowSlice slice = transform.apply(p, part, row_at(i), held[i], team_size);
        if (head_at(i) < heads) deliver(p, move, part, head_at(i), slice, transform);
      }
    }
  }
}

}  // namespace foveal::cuda::preparing
