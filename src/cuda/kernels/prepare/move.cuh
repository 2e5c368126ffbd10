// A warp moves all heads of one token. A lane thus loads its cosines and weights once, and has several heads in flight.
#pragma once

#include "cuda/device/fill_rows.cuh"
#include "cuda/device/transform.cuh"
#include "cuda/kernels/prepare/variant.h"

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

constexpr bool kStoresCodes = kFeatures.stored != Element::kNone;
using StoredSlice = Slice<kTransforms, kPairs, kStoresCodes ? kFeatures.stored : kFeatures.element>;

FOVEAL_INLINE rules::Kv kv_of(Operand operand) { return operand == kV ? rules::Kv::kValue : rules::Kv::kKey; }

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

FOVEAL_INLINE StoredSlice as_stored(const rules::Problem& p, Part part, int head, auto slice) {
  if constexpr (kStoresCodes) {
    return slice.quantized(rules::storing_factor<Math<kFeatures.element>>(p, head, kv_of(part.operand)));
  } else {
    return slice;
  }
}

// Dequantised, and then turned by a shifted RoPE.
FOVEAL_INLINE RowSlice ready_for_scores(const rules::Problem& p, Part part, int head, auto stored,
                                        const RowTransform& transform) {
  const bool rotates = kFeatures.shift && RowTransform::place_of(p, part).rotates;
  if constexpr (kStoresCodes) {
    RowSlice::Floats x;
    stored.unpack_times(x, rules::stored_scale(p, head, kv_of(part.operand)));
    if (rotates) RowSlice::rotate(x, transform.cos_sin);
    return RowSlice::pack(x);
  } else {
    if (rotates) stored.rotate(transform.cos_sin);
    return stored;
  }
}

FOVEAL_INLINE void deliver(const rules::Problem& p, const Move& move, Part part, int head, StoredSlice stored,
                           const RowTransform& transform) {
  const SlicePlace place = RowTransform::place_of(p, part);
  const int channels = RowTransform::channels_of(p, part);
  if (!kVariant.staging || move.to.data) stored.store(move.to.row(head), move.to.channel, place, channels);
  if (!kVariant.staging || !move.staged.data) return;
  RowSlice ready = ready_for_scores(p, part, head, stored, transform);
  if (move.lost) ready = RowSlice::filled_with(ptx::as_float(kNanBits));
  ready.store(move.staged.row(head), move.staged.channel, place, channels);
}

// Takes this lane's slice of up to kHeadsInFlight heads, `step` apart, through their transforms.
FOVEAL_INLINE void move_given(const rules::Problem& p, const Move& move, Part part, Range heads, int step,
                              const RowTransform& transform, int team_size) {
  const auto head_at = [&](int i) { return heads.begin + i * step; };
  const auto row_at = [&](int i) {
    const int head = min(head_at(i), heads.end - 1);
    return InputRow{move.from.row(head), move.from.channel, head};
  };
  RowTransform::Input held[kHeadsInFlight];
  FOVEAL_UNROLL
  for (int i = 0; i < kHeadsInFlight; ++i) held[i] = RowTransform::load(p, part, row_at(i));
  FOVEAL_UNROLL
  for (int i = 0; i < kHeadsInFlight; ++i) {
    const RowSlice slice = transform.apply(p, part, row_at(i), held[i], team_size);
    const int head = head_at(i);
    if (head >= heads.end) continue;
    if (kStoresCodes && part.operand == kQ) {
      slice.store(move.to.row(head), move.to.channel, RowTransform::place_of(p, part), p.dim);
    } else {
      deliver(p, move, part, head, as_stored(p, part, head, slice), transform);
    }
  }
}

// The same for heads that the cache holds.
FOVEAL_INLINE void move_stored(const rules::Problem& p, const Move& move, Part part, Range heads, int step,
                               const RowTransform& transform) {
  const SlicePlace place = RowTransform::place_of(p, part);
  StoredSlice held[kHeadsInFlight] = {};
  FOVEAL_UNROLL
  for (int i = 0; i < kHeadsInFlight && !move.lost; ++i) {
    const char* row = move.from.row(min(heads.begin + i * step, heads.end - 1));
    held[i] = StoredSlice::load(row, move.from.channel, place, RowTransform::channels_of(p, part));
  }
  FOVEAL_UNROLL
  for (int i = 0; i < kHeadsInFlight; ++i) {
    if (const int head = heads.begin + i * step; head < heads.end) deliver(p, move, part, head, held[i], transform);
  }
}

// The warp splits into teams that each span a row. A norm needs all lanes to take the same way through the loops.
FOVEAL_INLINE void carry_out(const PrepareParams& params, const rules::Sequence& s, const Move& move) {
  const rules::Problem& p = params.problem;
  const int heads = move.operand == kQ ? p.heads : p.kv_heads;
  const int slices = ceil_div(move.operand == kV ? p.v_dim : p.dim, 2 * kPairs);
  const int team_size = kTransforms.norm ? norm_team(slices) : min(slices, 32);
  const int teams = quotient(32, team_size), team = quotient(ptx::lane(), team_size);
  if (team >= teams) return;

  FOVEAL_NO_UNROLL
  for (int first_slice = 0; first_slice < slices; first_slice += team_size) {
    const Part part{move.operand, first_slice + ptx::lane() - team * team_size};
    const RowTransform transform = RowTransform::of(p, s, part, move.position, move.token);
    if (transform.bad_position) report(params.problem, rules::kBadPosition);
    FOVEAL_NO_UNROLL
    for (int first_head = 0; first_head < heads; first_head += teams * kHeadsInFlight) {
      if (kVariant.gathers) {
        move_stored(p, move, part, {first_head + team, heads}, teams, transform);
      } else {
        move_given(p, move, part, {first_head + team, heads}, teams, transform, team_size);
      }
    }
  }
}

}  // namespace foveal::cuda::preparing
