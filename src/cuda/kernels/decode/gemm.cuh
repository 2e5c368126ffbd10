// The two matrix products of one warp and one tile.
//
// Both are transposed: keys or channels are the 16 side of mma.sync and rows its 8 side, so 8 rows leave nothing idle.
// Of a 16 x 8 result, lane 4 g + t holds as element i the key or channel g + 8 (i / 2) of row 2 t + i % 2.
//
// The members of a team take turns at blocks of 16 channels, in both products. For 16 heads on a latent cache that is
// 64 sums a thread, and 550 cycles of shared memory's bandwidth for a tile of 18 KB, of which an SM gets one every
// 1,400.
//
// float32 keeps that layout but uses plain FMAs, which are exact, and fast enough for its doubled bytes.
//
// The codes of an 8-bit cache are widened in the lane that loads them. So the channels of each block of 16 are
// permuted: q's are stored in the order in which K's arrive, and the sums are saved from the order in which V's do.
#pragma once

#include "cuda/device/ptx/mma.cuh"
#include "cuda/device/upcast.cuh"
#include "cuda/kernels/decode/traits.cuh"

namespace foveal::cuda::decoding {

constexpr int kKeyBlocks = ceil_div(kDim, 16 * kGroupWarps),
              kValueBlocks = ceil_div(kValueDim, 16 * kGroupWarps);                  // of a warp
constexpr int kBlockStride = 32 * kGroupWarps, kCodeBlockStride = 16 * kGroupWarps;  // in bytes

using Scores = float[kRowTiles][4];
using Sums = float[kRowTiles][4 * kValueBlocks];

inline int lane_key(int i) { return ptx::lane() / 4 + 8 * (i / 2); }
inline int lane_row(int i) { return 2 * (ptx::lane() % 4) + i % 2; }

// Within its block, the channel of a lane's sum i.
inline int lane_channel(int i) { return k8BitCache ? ptx::lane() / 4 * 2 + i / 2 : lane_key(i); }

// Stores the four channels of q from a multiple of 4. A lane gets K's codes four at a time, and mma.sync expects its
// two pairs 8 channels apart.
FOVEAL_INLINE void put_query_run(Queries& q, int row, u32 channel, const RowSlice::Run& run) {
  if constexpr (kMultipliesKeyCodes) {
    const uint2 pairs = interleave(run.words[0], run.words[1]);
    const u32 first = channel / 16 * 16 + channel % 16 / 2;
    *reinterpret_cast<u32*>(q.channel(row, first)) = pairs.x;
    *reinterpret_cast<u32*>(q.channel(row, first + 8)) = pairs.y;
  } else {
    run.store(q.channel(row, channel));
  }
}

// The operands of two blocks, the second of which may lie in the padding of the rows.
struct TwoBlocks {
  uint4 first, second;
};

// The address from which a lane loads two blocks of codes, each as two matrices of 8 keys.
template <class Codes>
FOVEAL_INLINE u32 address_of_codes(const Codes& codes, int block) {
  const u32 own = codes.address(ptx::lane() % 16, 16 * warp_in_group() + ptx::lane() / 16 * kCodeBlockStride);
  return Codes::moved(own, 0, kCodeBlockStride * block);
}

FOVEAL_INLINE TwoBlocks load_key_codes(const Keys& k, int block) {
  const auto operand = [](u32 upper_keys, u32 lower_keys) {
    const uint2 a = upcast<kStored, kType>(upper_keys), b = upcast<kStored, kType>(lower_keys);
    return uint4{a.x, b.x, a.y, b.y};
  };
  const uint4 codes = ptx::ldmatrix(address_of_codes(k, block));
  return {operand(codes.x, codes.y), operand(codes.z, codes.w)};
}

// A word has two channels of two keys. float16 would be cheaper, but weights in float16 lack the range of bfloat16.
FOVEAL_INLINE TwoBlocks load_value_codes(const Values& v, int block) {
  const auto operand = [](u32 upper_keys, u32 lower_keys) {
    const uint2 a = upcast<kStored, kType>(upper_keys), b = upcast<kStored, kType>(lower_keys);
    return uint4{a.x, a.y, b.x, b.y};
  };
  const uint4 codes = ptx::ldmatrix_trans(address_of_codes(v, block));
  return {operand(codes.x, codes.y), operand(codes.z, codes.w)};
}

FOVEAL_INLINE TwoBlocks load_keys(Shared& shared, Tile& tile, int block) {
  if constexpr (kMultipliesKeyCodes) return load_key_codes(tile.k, block);
  const u32 own = shared.upcast_keys_of(tile).address(ptx::lane() % 16, 32 * warp_in_group() + ptx::lane() / 16 * 16);
  const auto load = [&](int i) { return ptx::ldmatrix(UpcastKeys::moved(own, 0, kBlockStride * i)); };
  const uint4 first = load(block);
  return {first, block + 1 < kKeyBlocks ? load(block + 1) : first};
}

FOVEAL_INLINE void multiply_keys_on_tensor_cores(Scores& dots, Shared& shared, Tile& tile) {
  constexpr int kChains = kRowTiles > 2 || kFeatures.invariant ? 1 : 2;  // two halve the latency, and round otherwise
  const int lane = ptx::lane(), own = 32 * warp_in_group();
  const u32 q_address = shared.q.address(lane % 8, own + lane / 8 * 16 + lane / 16 * (kBlockStride - 32));
  Scores chains[kChains] = {};
  FOVEAL_UNROLL
  for (int i = 0; i < kKeyBlocks; i += 2) {
    const bool both = i + 1 < kKeyBlocks;
    const auto [first, second] = load_keys(shared, tile, i);
    FOVEAL_UNROLL
    for (int n = 0; n < kRowTiles; ++n) {  // without `both`, half of this load lies past the rows and is not used
      const uint4 rows = ptx::ldmatrix(Queries::moved(q_address, kTileRows * n, kBlockStride * i));
      ptx::mma<kType>(chains[0][n], first, {rows.x, rows.y});
      if (both) ptx::mma<kType>(chains[kChains - 1][n], second, {rows.z, rows.w});
    }
  }
  FOVEAL_UNROLL
  for (int n = 0; n < kRowTiles; ++n) {
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i)
      dots[n][i] = kChains > 1 ? chains[0][n][i] + chains[kChains - 1][n][i] : chains[0][n][i];
  }
}

FOVEAL_INLINE void add_values_on_tensor_cores(Sums& sums, const Scores& weights, const Values& v) {
  const int lane = ptx::lane();
  const u32 v_address = v.address(lane % 8 + lane / 16 * 8, 32 * warp_in_group() + lane / 8 % 2 * 16);
  uint2 by_row[kRowTiles];
  FOVEAL_UNROLL
  for (int n = 0; n < kRowTiles; ++n) {
    by_row[n] = {ptx::movmatrix_trans(ptx::pack<kType>(weights[n][0], weights[n][1])),
                 ptx::movmatrix_trans(ptx::pack<kType>(weights[n][2], weights[n][3]))};
  }
  const auto add = [&](int block, uint4 channels) {
    FOVEAL_UNROLL
    for (int n = 0; n < kRowTiles; ++n) ptx::mma<kType>(&sums[n][4 * block], channels, by_row[n]);
  };
  FOVEAL_UNROLL
  for (int block = 0; block < kValueBlocks; block += k8BitCache ? 2 : 1) {
    if constexpr (k8BitCache) {
      const auto [first, second] = load_value_codes(v, block);
      add(block, first);
      if (block + 1 < kValueBlocks) add(block + 1, second);
    } else {
      add(block, ptx::ldmatrix_trans(Values::moved(v_address, 0, kBlockStride * block)));
    }
  }
}

FOVEAL_INLINE void multiply_keys_by_fma(Scores& dots, const Keys& k, const Queries& q) {
  float4 chains[4] = {};
  FOVEAL_NO_UNROLL
  for (int first = 0; first < Keys::kRowBytes; first += 32) {
    FOVEAL_UNROLL
    for (int byte = 0; byte < 32; byte += 16) {
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float4 a = *reinterpret_cast<const float4*>(k.bytes + Keys::offset(lane_key(i), first + byte));
        const float4 b = *reinterpret_cast<const float4*>(q.bytes + Queries::offset(lane_row(i), first + byte));
        float4& c = chains[i];
        c = {ptx::fma(a.x, b.x, c.x), ptx::fma(a.y, b.y, c.y), ptx::fma(a.z, b.z, c.z), ptx::fma(a.w, b.w, c.w)};
      }
    }
  }
  FOVEAL_UNROLL
  for (int i = 0; i < 4; ++i) dots[0][i] = (chains[i].x + chains[i].y) + (chains[i].z + chains[i].w);
}

FOVEAL_INLINE void add_values_by_fma(Sums& sums, const Scores& weights, const Values& v) {
  FOVEAL_NO_UNROLL
  for (int key = 0; key < kTileKeys; ++key) {
    const int holder = key % 8 * 4 + ptx::lane() % 4;
    const float even = ptx::shfl(key < 8 ? weights[0][0] : weights[0][2], holder);
    const float odd = ptx::shfl(key < 8 ? weights[0][1] : weights[0][3], holder);
    const u32 offset = Values::offset(key, 4 * lane_key(0));
    FOVEAL_UNROLL
    for (int channel = 0; channel < kValueDim; channel += 8) {
      const float x = *reinterpret_cast<const float*>(v.bytes + Values::moved(offset, 0, 4 * channel));
      float* of_rows = &sums[0][channel / 4];
      of_rows[0] = ptx::fma(even, x, of_rows[0]);
      of_rows[1] = ptx::fma(odd, x, of_rows[1]);
    }
  }
}

// Every member gets the same bits, so their softmaxes agree. The team must meet again before the next call.
FOVEAL_INLINE void reduce_over_group(Scores& dots, GroupSpace& space) {
  FOVEAL_UNROLL
  for (int n = 0; n < kRowTiles; ++n)
    space.dots[warp_in_group()][n][ptx::lane()] = {dots[n][0], dots[n][1], dots[n][2], dots[n][3]};
  sync_warp_group();
  FOVEAL_UNROLL
  for (int n = 0; n < kRowTiles; ++n) {
    float4 sum = space.dots[0][n][ptx::lane()];
    FOVEAL_UNROLL
    for (int other = 1; other < kGroupWarps; ++other) {
      const float4 x = space.dots[other][n][ptx::lane()];
      sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
    }
    dots[n][0] = sum.x, dots[n][1] = sum.y, dots[n][2] = sum.z, dots[n][3] = sum.w;
  }
}

// dots = k q^T
FOVEAL_INLINE void multiply_keys(Scores& dots, Shared& shared, Tile& tile) {
  static_assert(kType != Element::kFloat32 || kRowTiles * kGroupWarps == 1);
  kType == Element::kFloat32 ? multiply_keys_by_fma(dots, tile.k, shared.q)
                             : multiply_keys_on_tensor_cores(dots, shared, tile);
  if constexpr (kGroupWarps > 1) reduce_over_group(dots, shared.of_group[warp_group()]);
}

// sums += v^T weights
FOVEAL_INLINE void add_values(Sums& sums, const Scores& weights, const Values& v) {
  kType == Element::kFloat32 ? add_values_by_fma(sums, weights, v) : add_values_on_tensor_cores(sums, weights, v);
}

}  // namespace foveal::cuda::decoding
