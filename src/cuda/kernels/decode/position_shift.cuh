// Under position shift the cache holds unrotated keys, which a team rotates in shared memory.
#pragma once

#include "cuda/kernels/blank_rows.cuh"
#include "cuda/kernels/decode/column.cuh"
#include "cuda/kernels/decode/widen.cuh"

namespace foveal::cuda::decoding {

// The codes' scale stays in the score, since it commutes with the rotation.
FOVEAL_INLINE void widen_keys(WideKeys& to, Keys& from) {
  const int thread = 32 * member() + ptx::lane(), row = thread % kTileKeys;
  FOVEAL_UNROLL
  for (int first = 0; first < round_up(kDim, 16 * kTeam); first += 16 * kTeam) {
    const int channel = first + thread / kTileKeys * 8;
    const uint2 codes = *reinterpret_cast<const uint2*>(from.channel(row, channel));
    const uint2 a = widen<kStored, kType>(codes.x), b = widen<kStored, kType>(codes.y);
    const uint2 low = interleave(a.x, a.y), high = interleave(b.x, b.y);
    *reinterpret_cast<uint4*>(to.channel(row, channel)) = {low.x, low.y, high.x, high.y};
  }
  sync_team();
}

// A thread keeps to one key, and loads the turns of several slices before it uses any.
FOVEAL_INLINE void rotate_keys(const Column& column, const rules::Sequence& s, WideKeys& k, int first_key) {
  constexpr int kThreadsPerKey = 32 * kTeam / kTileKeys, kInFlight = kRowTiles > 2 ? 2 : 4;
  const rules::Problem& p = column.p;
  const int thread = 32 * member() + ptx::lane(), row = thread % kTileKeys;
  const int position = rules::key_position(kFeatures, p, s, min(first_key + row, s.keys.end - 1));
  const bool live = rules::live_keys(kFeatures, p, s).contains(first_key + row);

  FOVEAL_NO_UNROLL
  for (int first = thread / kTileKeys; live && 8 * first < p.rope_dim; first += kInFlight * kThreadsPerKey) {
    RowTransform transforms[kInFlight];
    FOVEAL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      transforms[i] = RowTransform::of(p, s, {kKeys, first + i * kThreadsPerKey}, position, 0);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const SlicePlace place = RowTransform::place_of(p, {kKeys, first + i * kThreadsPerKey});
      if (!place.rotates) continue;
      if (transforms[i].bad_position) report(column.p, rules::kBadPosition);
      char *a = k.channel(row, place.first), *b = k.channel(row, place.second);
      RowSlice slice{RowSlice::Run::load(a), RowSlice::Run::load(b)};
      slice.rotate(transforms[i].turns);
      slice.first.store(a);
      slice.second.store(b);
    }
  }
  sync_team();
}

}  // namespace foveal::cuda::decoding
