// Adjacent channels of a row, moved with the widest access that their size allows.
#pragma once

#include "cuda/device/convert_8_bit.cuh"
#include "cuda/device/elements.cuh"
#include "cuda/device/ptx/thread.cuh"

namespace foveal::cuda {

// Holds the bits as they are stored, so a load stalls nothing until `unpack`. Addresses are multiples of the size, or
// of 16 if that is less.
template <Element kType, int kCount>
struct Channels {
  static constexpr int kBytes = kCount * rules::bytes_of(kType);
  static_assert(kBytes == 1 || kBytes == 2 || kBytes == 4 || kBytes == 8 || kBytes % 16 == 0);

  u32 words[ceil_div(kBytes, 4)];

  static Channels load(const char* from) {
    if constexpr (kBytes == 1) {
      return {{u8(*from)}};
    } else if constexpr (kBytes == 2) {
      return {{*reinterpret_cast<const u16*>(from)}};
    } else if constexpr (kBytes == 4) {
      return {{*reinterpret_cast<const u32*>(from)}};
    } else if constexpr (kBytes == 8) {
      const uint2 x = *reinterpret_cast<const uint2*>(from);
      return {{x.x, x.y}};
    } else {
      Channels all;
      FOVEAL_UNROLL
      for (int i = 0; i < kBytes / 4; i += 4) {
        const uint4 x = reinterpret_cast<const uint4*>(from)[i / 4];
        all.words[i] = x.x, all.words[i + 1] = x.y, all.words[i + 2] = x.z, all.words[i + 3] = x.w;
      }
      return all;
    }
  }

  void store(char* to) const {
    if constexpr (kBytes == 1) {
      *to = static_cast<char>(words[0]);
    } else if constexpr (kBytes == 2) {
      *reinterpret_cast<u16*>(to) = static_cast<u16>(words[0]);
    } else if constexpr (kBytes == 4) {
      *reinterpret_cast<u32*>(to) = words[0];
    } else if constexpr (kBytes == 8) {
      *reinterpret_cast<uint2*>(to) = uint2{words[0], words[1]};
    } else {
      FOVEAL_UNROLL
      for (int i = 0; i < kBytes / 4; i += 4) {
        reinterpret_cast<uint4*>(to)[i / 4] = uint4{words[i], words[i + 1], words[i + 2], words[i + 3]};
      }
    }
  }

  static Channels pack(const float* x) {
    Channels all;
    FOVEAL_UNROLL
    for (int i = 0; i < ceil_div(kBytes, 4); ++i) {
      if constexpr (kType == Element::kFloat32) {
        all.words[i] = ptx::as_bits(x[i]);
      } else if constexpr (rules::bytes_of(kType) == 1) {
        const auto at = [&](int byte) { return byte < kCount ? x[4 * i + byte] : 0; };
        all.words[i] = pack_codes<kType>(at(0), at(1), at(2), at(3));
      } else {
        all.words[i] = ptx::pack<kType>(x[2 * i], kCount > 1 ? x[2 * i + 1] : 0);
      }
    }
    return all;
  }

  void unpack(float* x) const {
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kType == Element::kFloat32) {
        x[i] = ptx::as_float(words[i]);
      } else if constexpr (rules::bytes_of(kType) == 1) {
        x[i] = unpack_code<kType>(words[i / 4], i % 4);
      } else {
        const float2 pair = ptx::unpack<kType>(words[i / 2]);
        x[i] = i % 2 ? pair.y : pair.x;
      }
    }
  }
};

}  // namespace foveal::cuda
