// A warp moves all heads of one token. A lane thus loads its cosines and weights once, and has several heads in flight.
#pragma once

#include "cuda/device/cache_format.cuh"
#include "cuda/device/fill_rows.cuh"
#include "cuda/device/transform.cuh"
#include "cuda/kernels/prepare/variant.h"

namespace foveal::cuda::prepare {

using Variant = PrepareVariant;
using Params = PrepareParams;

constexpr int kHeadsInFlight = 4;

// A stored key has had every transform, except a shifted RoPE.
constexpr rules::Features pending_transforms(rules::Features f, bool gathers) {
  if (!gathers) return f;
  f.input_bias = f.norm = f.value_norm = f.across_heads = false;
  if (!f.shift) f.rope = rules::RopeStyle::kNone;
  return f;
}

template <const Variant& kOf>
struct Traits {
  static constexpr Variant kVariant = kOf;
  static constexpr rules::Features kFeatures = kOf.features, kTransforms = pending_transforms(kFeatures, kOf.gathers);
  static constexpr int kPairs = kOf.pairs, kThreads = 32 * kPrepareWarps;
  static constexpr int kCtasPerSm =
      kTransforms.input_bias || kTransforms.norm || kOf.staging || rules::CacheFormat::of(kFeatures).has_blocks() ? 4
                                                                                                                  : 6;
};

template <class T>
using StoredSlice = Slice<T, Cache<T>::kStored>;

FOVEAL_INLINE rules::Kv kv_of(Operand operand) { return operand == kV ? rules::Kv::kValue : rules::Kv::kKey; }

// One token of a tensor. Absent if `data` is null.
struct Heads {
  char* data;
  i64 head, channel;
  rules::Slot slot = {};  // in a cache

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

// Dequantised, and then rotated by a shifted RoPE.
template <class T>
FOVEAL_INLINE Slice<T> ready_for_scores(const rules::Problem& p, Part part, int head, StoredSlice<T> stored,
                                        const Transform<T>& transform) {
  const bool rotates = T::kFeatures.shift && Transform<T>::place_of(p, part).rotates;
  if constexpr (Cache<T>::kQuantized) {
    typename Slice<T>::Floats x;
    Cache<T>::decode(stored, Cache<T>::scale(p, head, kv_of(part.operand)), x);
    if (rotates) Slice<T>::rotate(x, transform.cos_sin);
    return Slice<T>::pack(x);
  } else {
    if (rotates) stored.rotate(transform.cos_sin);
    return stored;
  }
}

template <class T>
FOVEAL_INLINE void deliver(const rules::Problem& p, const Move& move, Part part, int head, StoredSlice<T> stored,
                           const Transform<T>& transform) {
  const SlicePlace place = Transform<T>::place_of(p, part);
  const int channels = Transform<T>::channels_of(p, part);
  if (!T::kVariant.staging || move.to.data) stored.store(move.to.row(head), move.to.channel, place, channels);
  if (!T::kVariant.staging || !move.staged.data) return;
  Slice<T> ready = ready_for_scores<T>(p, part, head, stored, transform);
  if (move.lost) ready = Slice<T>::filled_with(kNan);
  ready.store(move.staged.row(head), move.staged.channel, place, channels);
}

// Takes this lane's slice of up to kHeadsInFlight heads, `step` apart, through their transforms.
template <class T>
FOVEAL_INLINE void move_given(const rules::Problem& p, const Move& move, Part part, Range heads, int step,
                              const Transform<T>& transform, int row_lanes) {
  const auto head_at = [&](int i) { return heads.begin + i * step; };
  const auto row_at = [&](int i) {
    const int head = min(head_at(i), heads.end - 1);
    return InputRow{move.from.row(head), move.from.channel, head, move.from.head};
  };
  typename Transform<T>::Input held[kHeadsInFlight];
  FOVEAL_UNROLL
  for (int i = 0; i < kHeadsInFlight; ++i) held[i] = Transform<T>::load(p, part, row_at(i));
  FOVEAL_UNROLL
  for (int i = 0; i < kHeadsInFlight; ++i) {
    const Slice<T> slice = transform.apply(p, part, row_at(i), held[i], row_lanes);
    const int head = head_at(i);
    if (head >= heads.end) continue;
    if (Cache<T>::kQuantized && part.operand == kQ) {
      slice.store(move.to.row(head), move.to.channel, Transform<T>::place_of(p, part), p.dim);
    } else {
      deliver<T>(p, move, part, head, Cache<T>::encode(slice, Cache<T>::scale(p, head, kv_of(part.operand))),
                 transform);
    }
  }
}

// The same for heads that the cache holds.
template <class T>
FOVEAL_INLINE void move_stored(const rules::Problem& p, const Move& move, Part part, Range heads, int step,
                               const Transform<T>& transform) {
  const SlicePlace place = Transform<T>::place_of(p, part);
  StoredSlice<T> held[kHeadsInFlight] = {};
  FOVEAL_UNROLL
  for (int i = 0; i < kHeadsInFlight && !move.lost; ++i) {
    const char* row = move.from.row(min(heads.begin + i * step, heads.end - 1));
    held[i] = StoredSlice<T>::load(row, move.from.channel, place, Transform<T>::channels_of(p, part));
  }
  FOVEAL_UNROLL
  for (int i = 0; i < kHeadsInFlight; ++i) {
    if (const int head = heads.begin + i * step; head < heads.end) deliver<T>(p, move, part, head, held[i], transform);
  }
}

// The warp's lanes span several rows at once. A norm needs all lanes to take the same way through the loops.
template <class T, bool kIsStored>
FOVEAL_INLINE void move_heads(const Params& params, const rules::Sequence& s, const Move& move, Range heads) {
  const rules::Problem& p = params.problem;
  const int slices = ceil_div(move.operand == kV ? p.v_dim : p.dim, 2 * T::kPairs);
  const int row_lanes = T::kTransforms.norm ? norm_lanes(slices) : min(slices, 32);
  const int rows_at_once = quotient(32, row_lanes), own_row = quotient(ptx::lane(), row_lanes);
  if (own_row >= rows_at_once) return;

  FOVEAL_NO_UNROLL
  for (int first_slice = 0; first_slice < slices; first_slice += row_lanes) {
    const Part part{move.operand, first_slice + ptx::lane() - own_row * row_lanes};
    Transform<T> transform = Transform<T>::of(p, s, part, move.position, move.token);
    if constexpr (T::kTransforms.across_heads && !kIsStored) {
      transform = transform.measured(p, part, {move.from.data, move.from.channel, 0, move.from.head}, row_lanes);
    }
    if (transform.bad_position) report(params.problem, rules::kBadPosition);
    FOVEAL_NO_UNROLL
    for (int first_head = heads.begin; first_head < heads.end; first_head += rows_at_once * kHeadsInFlight) {
      if (kIsStored) {
        move_stored<T>(p, move, part, {first_head + own_row, heads.end}, rows_at_once, transform);
      } else {
        move_given<T>(p, move, part, {first_head + own_row, heads.end}, rows_at_once, transform, row_lanes);
      }
    }
  }
}

}  // namespace foveal::cuda::prepare
