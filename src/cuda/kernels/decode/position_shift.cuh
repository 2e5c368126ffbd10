// Under position shift the cache holds unrotated keys, which a warp group rotates in shared memory.
#pragma once

#include "cuda/device/cache_format.cuh"
#include "cuda/device/fill_rows.cuh"
#include "cuda/kernels/decode/row_block.cuh"

namespace foveal::cuda::decode {

// The cache's scale stays in the score, since it commutes with the rotation.
template <class T>
FOVEAL_INLINE void upcast_keys(UpcastKeys<T>& to, Keys<T>& from) {
  const int thread = 32 * warp_in_group<T>() + ptx::lane(), row = thread % kTileKeys;
  FOVEAL_UNROLL
  for (int first = 0; first < round_up(T::kDim, 16 * T::kGroupWarps); first += 16 * T::kGroupWarps) {
    const int channel = first + thread / kTileKeys * 8;
    const uint2 codes = *reinterpret_cast<const uint2*>(from.channel(row, channel));
    const uint2 a = Cache<T>::to_operands(codes.x), b = Cache<T>::to_operands(codes.y);
    const uint2 low = interleave(a.x, a.y), high = interleave(b.x, b.y);
    *reinterpret_cast<uint4*>(to.channel(row, channel)) = {low.x, low.y, high.x, high.y};
  }
  sync_warp_group<T>();
}

// A thread keeps to one key, and loads the cosines and sines of several slices before it uses any.
template <class T>
FOVEAL_INLINE void rotate_keys(const RowBlock<T>& block, const rules::Sequence& s, UpcastKeys<T>& k, int first_key) {
  constexpr int kThreadsPerKey = 32 * T::kGroupWarps / kTileKeys, kInFlight = T::kRowTiles > 2 ? 2 : 4;
  const rules::Problem& p = block.p;
  const int thread = 32 * warp_in_group<T>() + ptx::lane(), row = thread % kTileKeys;
  const int position = rules::key_position(T::kFeatures, p, s, min(first_key + row, s.keys.end - 1));
  const bool live = rules::live_keys(T::kFeatures, p, s).contains(first_key + row);

  FOVEAL_NO_UNROLL
  for (int first = thread / kTileKeys; live && 8 * first < p.rope_dim; first += kInFlight * kThreadsPerKey) {
    Transform<T> transforms[kInFlight];
    FOVEAL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      transforms[i] = Transform<T>::of(p, s, {kK, first + i * kThreadsPerKey}, position, 0);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const SlicePlace place = Transform<T>::place_of(p, {kK, first + i * kThreadsPerKey});
      if (!place.rotates) continue;
      if (transforms[i].bad_position) report(block.p, rules::kBadPosition);
      char *a = k.channel(row, place.first), *b = k.channel(row, place.second);
      Slice<T> slice{Slice<T>::Run::load(a), Slice<T>::Run::load(b)};
      slice.rotate(transforms[i].cos_sin);
      slice.first.store(a);
      slice.second.store(b);
    }
  }
  sync_warp_group<T>();
}

}  // namespace foveal::cuda::decode
