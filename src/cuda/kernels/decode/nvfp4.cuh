// From a tile of NVFP4 to the operands of mma.sync, exactly: a code times its block's scale has 6 significant bits.
//
// ldmatrix gives a lane words of eight codes, and a word becomes four pairs with no exchange between lanes. A word of K
// has eight channels of one key. A word of V, which is loaded transposed, has four channels of two keys.
#pragma once

#include "cuda/device/ptx/mma.cuh"
#include "cuda/kernels/decode/traits.cuh"

namespace foveal::cuda::decode {

// Reads the blocks of 16 channels in their order.
template <class T, rules::Kv kKv, Element kType>
class Nvfp4Reader {
 public:
  FOVEAL_INLINE explicit Nvfp4Reader(const Tile<T>& tile) : tile_(tile) {}

  // The operands are kNvfp4Shortfall times too small.
  FOVEAL_INLINE TwoBlocks load(int block) {
    const bool is_second = block % 4 != 0;
    if (!is_second) fetch(Tile<T>::first_unit(kKv) + block / 4);
    const uint4 upper = upcast_e2m1<kType>(is_second ? codes_.z : codes_.x, scale(0, is_second));
    const uint4 lower = upcast_e2m1<kType>(is_second ? codes_.w : codes_.y, scale(1, is_second));
    if (kIsKey) return {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
    return {{upper.x, upper.y, lower.x, lower.y}, {upper.z, upper.w, lower.z, lower.w}};
  }

 private:
  static constexpr bool kIsKey = kKv == rules::Kv::kKey;

  FOVEAL_INLINE void fetch(int unit) {
    const int lane = ptx::lane();
    const u32 address = Tile<T>::Codes::moved(tile_.codes.address(lane % 16, lane / 16 * 16), 0, 32 * unit);
    codes_ = kIsKey ? ptx::ldmatrix(address) : ptx::ldmatrix_trans(address);
    // Of each 32 channels, a lane's lie in one block.
    const u32 own_bytes = 0x6420 + 0x1111 * (kIsKey ? lane / 2 % 2 : lane / 16);
    const auto of_two_keys = [&](int a, int b) {
      return upcast_block_scales<kType>(ptx::prmt(tile_.scales[unit][a], tile_.scales[unit][b], own_bytes));
    };
    const int key = kIsKey ? lane / 4 : lane % 4 * 2;
    scales_[0] = of_two_keys(key, key + (kIsKey ? 8 : 1));
    if (!kIsKey) scales_[1] = of_two_keys(key + 8, key + 9);
  }

  // For the halves of a word of the upper or the lower eight keys.
  FOVEAL_INLINE u32 scale(int lower, bool is_second) const {
    const uint2 both = scales_[kIsKey ? 0 : lower];
    const u32 pair = is_second ? both.y : both.x;
    return kIsKey ? ptx::prmt(pair, 0, lower ? 0x3232 : 0x1010) : pair;
  }

  const Tile<T>& tile_;
  uint4 codes_{};
  uint2 scales_[2] = {};
};

}  // namespace foveal::cuda::decode
