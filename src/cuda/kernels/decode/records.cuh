// DeepSeek's records, which a warp group upcasts in shared memory. Both GEMMs then read a latent tile of 16 bits.
#pragma once

#include "cuda/kernels/decode/traits.cuh"

namespace foveal::cuda::decode {

// Eight lanes take 128 bytes of a key. Which half of its result a lane stores first alternates, to spare the banks.
template <class T>
FOVEAL_INLINE void upcast_records(UpcastKeys<T>& to, RecordTile<T>& from) {
  using Format = typename Cache<T>::Format;
  static_assert(T::kGroupWarps == 4);
  const int key = 4 * warp_in_group<T>() + ptx::lane() / 8, own = ptx::lane() % 8 * 16, swapped = own / 64 * 8;
  const auto* scales = reinterpret_cast<const typename Format::Scale*>(from.scales[key]);
  FOVEAL_UNROLL
  for (int first = 0; first < Format::kCodedChannels; first += 128) {
    const int channel = first + own;
    if (first + 128 > Format::kCodedChannels && channel >= Format::kCodedChannels) break;
    const float scale = Format::value_of(scales[u32(channel) / Format::kBlock]);
    FOVEAL_UNROLL
    for (int half = 0; half < 16; half += 8) {
      const uint2 codes = *reinterpret_cast<const uint2*>(from.k.channel(key, channel + (half ^ swapped)));
      const uint2 a = Cache<T>::upcast_scaled(codes.x, scale), b = Cache<T>::upcast_scaled(codes.y, scale);
      *reinterpret_cast<uint4*>(to.channel(key, channel + (half ^ swapped))) = {a.x, a.y, b.x, b.y};
    }
  }
  *reinterpret_cast<uint4*>(to.channel(key, Format::kCodedChannels + own / 2)) =
      *reinterpret_cast<const uint4*>(from.k.channel(key, Format::kTailOffset + own));
  sync_warp_group<T>();
}

}  // namespace foveal::cuda::decode
