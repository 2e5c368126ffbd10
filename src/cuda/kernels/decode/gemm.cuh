// The two GEMMs of one warp and one tile.
//
// Both are transposed: keys or channels are the 16 side of mma.sync and rows its 8 side, so 8 rows leave nothing idle.
//
// The warps of a group take the blocks of 16 channels in turn, in both GEMMs. For 16 heads on a latent cache that is 64
// accumulators a thread, and 550 cycles of shared memory's bandwidth for a tile of 18 KB, of which an SM gets one every
// 1,400.
//
// float32 keeps that layout but uses plain FMAs, which are exact, and fast enough for its doubled bytes.
//
// The values of an 8-bit cache are upcast in the lane that loads them. So the channels of each block of 16 are
// permuted: q's are stored in the order in which K's arrive, and O is saved from the order in which V's arrive.
// NVFP4 permutes each 32 channels.
#pragma once

#include "cuda/device/cache_format.cuh"
#include "cuda/device/ptx/mma.cuh"
#include "cuda/kernels/decode/nvfp4.cuh"

namespace foveal::cuda::decode {

// The bytes from one of a warp's blocks of 16-bit channels to its next.
template <class T>
constexpr int kBlockStride = 32 * T::kGroupWarps;

template <class T>
using Scores = float[T::kRowTiles][4];
template <class T>
using Outputs = float[T::kRowTiles][4 * T::kValueBlocks];

inline int lane_key(int i) { return Layout::first_column() + Layout::column_of(i); }

// The channel of a lane's accumulator i of the block that begins at `first`.
template <class T>
inline int lane_channel(int first, int i) {
  if (T::kNvfp4Cache) return first / 32 * 32 + ptx::lane() / 4 * 4 + first % 32 / 8 + i / 2;
  return first + (T::k8BitCache ? ptx::lane() / 4 * 2 + i / 2 : lane_key(i));
}

// Stores the four channels of q from a multiple of 4. A lane gets K's 8-bit values four at a time, and mma.sync expects
// its two pairs 8 channels apart.
template <class T>
FOVEAL_INLINE void put_query_run(Queries<T>& q, int row, u32 channel, const typename Slice<T>::Run& run) {
  if constexpr (T::kMultiplies8BitKeys) {
    const uint2 pairs = interleave(run.words[0], run.words[1]);
    const u32 first = channel / 16 * 16 + channel % 16 / 2;
    *reinterpret_cast<u32*>(q.channel(row, first)) = pairs.x;
    *reinterpret_cast<u32*>(q.channel(row, first + 8)) = pairs.y;
  } else if constexpr (T::kNvfp4Cache) {
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      *reinterpret_cast<u16*>(q.channel(row, channel / 32 * 32 + 8 * i + channel % 32 / 4)) =
          run.words[i / 2] >> i % 2 * 16;
    }
  } else {
    run.store(q.channel(row, channel));
  }
}

// The address from which a lane loads two 8-bit blocks, each as two matrices of 8 keys.
template <class T, class Codes>
FOVEAL_INLINE u32 address_of_8_bit_blocks(const Codes& codes, int block) {
  const u32 own = codes.address(ptx::lane() % 16, 16 * warp_in_group<T>() + ptx::lane() / 16 * (kBlockStride<T> / 2));
  return Codes::moved(own, 0, (kBlockStride<T> / 2) * block);
}

template <class T>
FOVEAL_INLINE TwoBlocks load_8_bit_keys(const Keys<T>& k, int block) {
  const auto operand = [](u32 upper_keys, u32 lower_keys) {
    const uint2 a = Cache<T>::to_operands(upper_keys), b = Cache<T>::to_operands(lower_keys);
    return uint4{a.x, b.x, a.y, b.y};
  };
  const uint4 codes = ptx::ldmatrix(address_of_8_bit_blocks<T>(k, block));
  return {operand(codes.x, codes.y), operand(codes.z, codes.w)};
}

// A word has two channels of two keys.
template <class T, Element kType>
FOVEAL_INLINE TwoBlocks load_8_bit_values(const Values<T>& v, int block) {
  const auto operand = [](u32 upper_keys, u32 lower_keys) {
    const uint2 a = upcast<T::kStored, kType>(upper_keys), b = upcast<T::kStored, kType>(lower_keys);
    return uint4{a.x, a.y, b.x, b.y};
  };
  const uint4 codes = ptx::ldmatrix_trans(address_of_8_bit_blocks<T>(v, block));
  return {operand(codes.x, codes.y), operand(codes.z, codes.w)};
}

template <class T>
FOVEAL_INLINE TwoBlocks load_keys(Shared<T>& shared, Tile<T>& tile, int block) {
  if constexpr (T::kMultiplies8BitKeys) return load_8_bit_keys<T>(tile.k, block);
  const u32 own =
      shared.upcast_keys_of(tile).address(ptx::lane() % 16, 32 * warp_in_group<T>() + ptx::lane() / 16 * 16);
  const auto load = [&](int i) { return ptx::ldmatrix(UpcastKeys<T>::moved(own, 0, kBlockStride<T> * i)); };
  const uint4 first = load(block);
  return {first, block + 1 < T::kKeyBlocks ? load(block + 1) : first};
}

// `load(i)` gives the warp's blocks i and i + 1 of K.
template <class T, class Load>
FOVEAL_INLINE void gemm_qk_by_mma(Scores<T>& dots, const Queries<T>& q, Load load) {
  constexpr int kChains =
      T::kRowTiles > 2 || T::kFeatures.invariant ? 1 : 2;  // two halve the latency, and round otherwise
  const int lane = ptx::lane(), own = 32 * warp_in_group<T>();
  const u32 q_address = q.address(lane % 8, own + lane / 8 * 16 + lane / 16 * (kBlockStride<T> - 32));
  Scores<T> chains[kChains] = {};
  FOVEAL_UNROLL
  for (int i = 0; i < T::kKeyBlocks; i += 2) {
    const bool both = i + 1 < T::kKeyBlocks;
    const auto [first, second] = load(i);
    // Two blocks of q load at once. A lone last one pairs with the padding, or in a group with the block before.
    const bool is_second = !both && T::kGroupWarps > 1;
    FOVEAL_UNROLL
    for (int n = 0; n < T::kRowTiles; ++n) {
      const uint4 rows = ptx::ldmatrix(Queries<T>::moved(q_address, kTileRows * n, kBlockStride<T> * (i - is_second)));
      ptx::mma<T::kType>(chains[0][n], first, is_second ? uint2{rows.z, rows.w} : uint2{rows.x, rows.y});
      if (both) ptx::mma<T::kType>(chains[kChains - 1][n], second, {rows.z, rows.w});
    }
  }
  FOVEAL_UNROLL
  for (int n = 0; n < T::kRowTiles; ++n) {
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i)
      dots[n][i] = kChains > 1 ? chains[0][n][i] + chains[kChains - 1][n][i] : chains[0][n][i];
  }
}

template <class T, Element kType, class Source>
FOVEAL_INLINE void gemm_pv_by_mma(Outputs<T>& o, const Scores<T>& p, const Source& tile) {
  uint2 by_row[T::kRowTiles];
  FOVEAL_UNROLL
  for (int n = 0; n < T::kRowTiles; ++n) {
    by_row[n] = {ptx::movmatrix_trans(ptx::pack<kType>(p[n][0], p[n][1])),
                 ptx::movmatrix_trans(ptx::pack<kType>(p[n][2], p[n][3]))};
  }
  const auto add = [&](int block, uint4 channels) {
    FOVEAL_UNROLL
    for (int n = 0; n < T::kRowTiles; ++n) ptx::mma<kType>(&o[n][4 * block], channels, by_row[n]);
  };
  const auto add_all = [&](auto load) {
    FOVEAL_UNROLL
    for (int block = 0; block < T::kValueBlocks; block += 2) {
      const auto [first, second] = load(block);
      add(block, first);
      if (block + 1 < T::kValueBlocks) add(block + 1, second);
    }
  };
  if constexpr (T::kNvfp4Cache) {
    Nvfp4Reader<T, rules::Kv::kValue, kType> values(tile);
    add_all([&](int block) { return values.load(block); });
  } else if constexpr (T::k8BitCache) {
    add_all([&](int block) { return load_8_bit_values<T, kType>(tile.v, block); });
  } else {
    const int lane = ptx::lane();
    const u32 own = tile.v.address(lane % 8 + lane / 16 * 8, 32 * warp_in_group<T>() + lane / 8 % 2 * 16);
    FOVEAL_UNROLL
    for (int block = 0; block < T::kValueBlocks; ++block)
      add(block, ptx::ldmatrix_trans(Values<T>::moved(own, 0, kBlockStride<T> * block)));
  }
}

template <class T>
FOVEAL_INLINE void gemm_qk_by_fma(Scores<T>& dots, const Keys<T>& k, const Queries<T>& q) {
  float4 chains[4] = {};
  FOVEAL_NO_UNROLL
  for (int first = 0; first < Keys<T>::kRowBytes; first += 32) {
    FOVEAL_UNROLL
    for (int byte = 0; byte < 32; byte += 16) {
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float4 a = *reinterpret_cast<const float4*>(k.bytes + Keys<T>::offset(lane_key(i), first + byte));
        const float4 b = *reinterpret_cast<const float4*>(
            q.bytes + Queries<T>::offset(Layout::row(Layout::row_of(i)), first + byte));
        float4& c = chains[i];
        c = {ptx::fma(a.x, b.x, c.x), ptx::fma(a.y, b.y, c.y), ptx::fma(a.z, b.z, c.z), ptx::fma(a.w, b.w, c.w)};
      }
    }
  }
  FOVEAL_UNROLL
  for (int i = 0; i < 4; ++i) dots[0][i] = (chains[i].x + chains[i].y) + (chains[i].z + chains[i].w);
}

template <class T>
FOVEAL_INLINE void gemm_pv_by_fma(Outputs<T>& o, const Scores<T>& p, const Values<T>& v) {
  FOVEAL_NO_UNROLL
  for (int key = 0; key < kTileKeys; ++key) {
    const int holder = key % 8 * 4 + ptx::lane() % 4;
    const float even = ptx::shfl(key < 8 ? p[0][0] : p[0][2], holder);
    const float odd = ptx::shfl(key < 8 ? p[0][1] : p[0][3], holder);
    const u32 offset = Values<T>::offset(key, 4 * lane_key(0));
    FOVEAL_UNROLL
    for (int channel = 0; channel < T::kValueDim; channel += 8) {
      const float x = *reinterpret_cast<const float*>(v.bytes + Values<T>::moved(offset, 0, 4 * channel));
      float* of_rows = &o[0][channel / 4];
      of_rows[0] = ptx::fma(even, x, of_rows[0]);
      of_rows[1] = ptx::fma(odd, x, of_rows[1]);
    }
  }
}

// Every warp of the group gets the same bits, so their softmaxes agree. The group must sync before the next call.
template <class T>
FOVEAL_INLINE void reduce_over_group(Scores<T>& dots, GroupSpace<T>& space) {
  FOVEAL_UNROLL
  for (int n = 0; n < T::kRowTiles; ++n)
    space.dots[warp_in_group<T>()][n][ptx::lane()] = {dots[n][0], dots[n][1], dots[n][2], dots[n][3]};
  sync_warp_group<T>();
  FOVEAL_UNROLL
  for (int n = 0; n < T::kRowTiles; ++n) {
    float4 sum = space.dots[0][n][ptx::lane()];
    FOVEAL_UNROLL
    for (int other = 1; other < T::kGroupWarps; ++other) {
      const float4 x = space.dots[other][n][ptx::lane()];
      sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
    }
    dots[n][0] = sum.x, dots[n][1] = sum.y, dots[n][2] = sum.z, dots[n][3] = sum.w;
  }
}

// S^T = K Q^T
template <class T>
FOVEAL_INLINE void gemm_qk(Scores<T>& dots, Shared<T>& shared, Tile<T>& tile) {
  static_assert(T::kType != Element::kFloat32 || T::kRowTiles * T::kGroupWarps == 1);
  if constexpr (T::kType == Element::kFloat32) {
    gemm_qk_by_fma<T>(dots, tile.k, shared.q);
  } else if constexpr (T::kNvfp4Cache) {
    Nvfp4Reader<T, rules::Kv::kKey, T::kType> keys(tile);
    gemm_qk_by_mma<T>(dots, shared.q, [&](int block) { return keys.load(block); });
    FOVEAL_UNROLL
    for (int i = 0; i < 4 * T::kRowTiles; ++i) dots[i / 4][i % 4] *= kNvfp4Shortfall;
  } else {
    gemm_qk_by_mma<T>(dots, shared.q, [&](int block) { return load_keys(shared, tile, block); });
  }
  if constexpr (T::kGroupWarps > 1) reduce_over_group(dots, shared.of_group[warp_group<T>()]);
}

// An 8-bit V reaches float16 in a quarter of the instructions that bfloat16 takes. A P that would keep fewer bits there
// than bfloat16 has is added by a second product. That comes last, so that no branch holds back the loads of the first.
template <class T>
FOVEAL_INLINE void gemm_pv_in_two_ranges(Outputs<T>& o, const Scores<T>& p, const Tile<T>& tile) {
  Scores<T> large, small;
  float most = 0;
  FOVEAL_UNROLL
  for (int i = 0; i < 4 * T::kRowTiles; ++i) {
    const float x = p[i / 4][i % 4];
    large[i / 4][i % 4] = x < 0x1p-17F ? 0 : x;
    most = ptx::fmax(most, small[i / 4][i % 4] = x < 0x1p-17F ? x : 0);
  }
  gemm_pv_by_mma<T, Element::kFloat16>(o, large, tile);
  if (ptx::vote_any(most > 0)) [[unlikely]]
    gemm_pv_by_mma<T, Element::kBFloat16>(o, small, tile);
}

// O^T += V^T P^T
template <class T, class Source>
FOVEAL_INLINE void gemm_pv(Outputs<T>& o, const Scores<T>& p, const Source& tile) {
  if constexpr (T::k8BitCache && T::kType == Element::kBFloat16) {
    gemm_pv_in_two_ranges<T>(o, p, tile);
  } else if constexpr (T::kType == Element::kFloat32) {
    gemm_pv_by_fma<T>(o, p, tile.v);
  } else {
    gemm_pv_by_mma<T, T::kType>(o, p, tile);
  }
}

}  // namespace foveal::cuda::decode
