// The two matrix products of one warp and one tile.
//
// Both are transposed: keys or channels are the 16 side of mma.sync and rows its 8 side, so 8 rows leave nothing idle.
// Of a 16 x 8 result, lane 4 g + t holds as element i the key or channel g + 8 (i / 2) of row 2 t + i % 2.
//
// float32 keeps that layout but uses plain FMAs, which are exact, and fast enough for its doubled bytes.
#pragma once

#include "cuda/kernels/decode/layout.cuh"
#include "cuda/kernels/ptx/mma.cuh"

namespace foveal::cuda::decoding {

constexpr int kValueBlocks = ceil_div(kValueDim, 16);

using Scores = float[kRowTiles][4];
using Sums = float[kRowTiles][kValueBlocks][4];

inline int lane_key(int i) { return ptx::lane() / 4 + 8 * (i / 2); }
inline int lane_row(int i) { return 2 * (ptx::lane() % 4) + i % 2; }

FOVEAL_INLINE void multiply_keys_on_tensor_cores(Scores& dots, const Keys& k, const Queries& q) {
  constexpr int kDepth = ceil_div(kDim, 16), kChains = kRowTiles > 2 ? 1 : 2;  // two chains halve the latency
  const int lane = ptx::lane();
  const u32 k_address = k.address(lane % 16, lane / 16 * 16), q_address = q.address(lane % 8, lane / 8 * 16);
  Scores chains[kChains] = {};
  FOVEAL_UNROLL
  for (int i = 0; i < kDepth; i += 2) {
    const bool both = i + 1 < kDepth;
    const uint4 first = ptx::load_matrices(Keys::moved(k_address, 0, 32 * i));
    const uint4 second = both ? ptx::load_matrices(Keys::moved(k_address, 0, 32 * i + 32)) : first;
    FOVEAL_UNROLL
    for (int n = 0; n < kRowTiles; ++n) {
      const uint4 rows = ptx::load_matrices(Queries::moved(q_address, kTileRows * n, 32 * i));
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
  const u32 v_address = v.address(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16);
  uint2 by_row[kRowTiles];
  FOVEAL_UNROLL
  for (int n = 0; n < kRowTiles; ++n) {
    by_row[n] = {ptx::transpose(ptx::pack<kType>(weights[n][0], weights[n][1])),
                 ptx::transpose(ptx::pack<kType>(weights[n][2], weights[n][3]))};
  }
  FOVEAL_UNROLL
  for (int block = 0; block < kValueBlocks; ++block) {
    const uint4 channels = ptx::load_matrices_transposed(Values::moved(v_address, 0, 32 * block));
    FOVEAL_UNROLL
    for (int n = 0; n < kRowTiles; ++n) ptx::mma<kType>(sums[n][block], channels, by_row[n]);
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
    const float even = ptx::shuffle(key < 8 ? weights[0][0] : weights[0][2], holder);
    const float odd = ptx::shuffle(key < 8 ? weights[0][1] : weights[0][3], holder);
    const u32 offset = Values::offset(key, 4 * lane_key(0));
    FOVEAL_UNROLL
    for (int channel = 0; channel < kValueDim; channel += 8) {
      const float x = *reinterpret_cast<const float*>(v.bytes + Values::moved(offset, 0, 4 * channel));
      float* of_rows = &sums[0][channel / 16][channel % 16 / 4];
      of_rows[0] = ptx::fma(even, x, of_rows[0]);
      of_rows[1] = ptx::fma(odd, x, of_rows[1]);
    }
  }
}

// dots = k q^T
FOVEAL_INLINE void multiply_keys(Scores& dots, const Keys& k, const Queries& q) {
  static_assert(kType != Element::kFloat32 || kRowTiles == 1);
  kType == Element::kFloat32 ? multiply_keys_by_fma(dots, k, q) : multiply_keys_on_tensor_cores(dots, k, q);
}

// sums += v^T weights
FOVEAL_INLINE void add_values(Sums& sums, const Scores& weights, const Values& v) {
  kType == Element::kFloat32 ? add_values_by_fma(sums, weights, v) : add_values_on_tensor_cores(sums, weights, v);
}

}  // namespace foveal::cuda::decoding
