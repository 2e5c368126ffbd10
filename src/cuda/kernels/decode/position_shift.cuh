// Under position shift the cache holds unrotated keys, which a team rotates in shared memory.
#pragma once

#include "cuda/device/fill_rows.cuh"
#include "cuda/device/upcast.cuh"
#include "cuda/kernels/decode/row_block.cuh"

namespace foveal::cuda::decoding {

// The codes' scale stays in the score, since it commutes with the rotation.
FOVEAL_INLINE void upcast_keys(UpcastKeys& to, Keys& from) {
  const int thread = 32 * warp_in_group() + ptx::lane(), row = thread % kTileKeys;
  FOVEAL_UNROLL
  for (int first = 0; first < round_up(kDim, 16 * kGroupWarps); first += 16 * kGroupWarps) {
    const int channel = first + thread / kTileKeys * 8;
    const uint2 codes = *reinterpret_cast<const uint2*>(from.channel(row, channel));
    const uint2 a = upcast<kStored, kType>(codes.x), b = upcast<kStored, kType>(codes.y);
    const uint2 low = interleave(a.x, a.y), high = interleave(b.x, b.y);
    *reinterpret_cast<uint4*>(to.channel(row, channel)) = {low.x, low.y, high.x, high.y};
  }
  sync_warp_group();
}

// A thread keeps to one key, and loads the turns of several slices before it uses any.
FOVEAL_INLINE void rotate_keys(const RowBlock& block, const rules::Sequence& s, UpcastKeys& k, int first_key) {
  constexpr int kThreadsPerKey = 32 * kGroupWarps / kTileKeys, kInFlight = kRowTiles > 2 ? 2 : 4;
  const rules::Problem& p = block.p;
  const int thread = 32 * warp_in_group() + ptx::lane(), row = thread % kTileKeys;
  const int position = rules::key_position(kFeatures, p, s, min(first_key + row, s.keys.end - 1));
  const bool live = rules::live_keys(kFeatures, p, s).contains(first_key + row);

  FOVEAL_NO_UNROLL
  for (int first = thread / kTileKeys; live && 8 * first < p.rope_dim; first += kInFlight * kThreadsPerKey) {
    RowTransform transforms[kInFlight];
    FOVEAL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      transforms[i] = RowTransform::of(p, s, {kK, first + i * kThreadsPerKey}, position, 0);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const SlicePlace place = RowTransform::place_of(p, {kK, first + i * kThreadsPerKey});
      if (!place.rotates) continue;
      if (transforms[i].bad_position) report(block.p, rules::kBadPosition);
      char *a = k.channel(row, place.first), *b = k.channel(row, place.second);
      RowSlice slice{RowSlice::Run::load(a), RowSlice::Run::load(b)};
      slice.rotate(transforms[i].cos_sin);
      slice.first.store(a);
      slice.second.store(b);
    }
  }
  sync_warp_group();
}

}  // namespace foveal::cuda::decoding
