// The variants and the parameters of the prepare kernel.
#pragma once

#include "cuda/device/slice.h"
#include "rules/problem.h"

namespace foveal::cuda {

constexpr int kPrepareWarps = 4;

struct PrepareVariant {
  static constexpr const char* kFamily = "prepare";

  rules::Features features;  // only those that faults, addresses and transforms depend on
  int pairs;                 // in a thread's slice of a row: kWidePairs, or 1 for any layout
  bool staging;              // the kernel fills the staged copy: see CacheFeatures::staged
  bool gathers;              // the tokens come from the cache, and not from the call

  FOVEAL_FIELDS(features, pairs, staging, gathers)
  bool operator==(const PrepareVariant&) const = default;
};

// The shared memory of a variant whose cache has block scales. Each warp has room for the widest head in float32.
struct alignas(16) BlockBuffers {
  static constexpr int kWarpBytes = 4 * kMaxHeadSize;

  char bytes[kPrepareWarps][kWarpBytes];
};

// Tensors in the workspace, which take the place of the problem's in the prefill. Each is optional.
struct Copies {
  rules::View q, k, v;
};

// The grid is (token rows over kPrepareWarps, operands), or when it gathers (sequences x some CTAs, operands).
struct PrepareParams {
  rules::Problem problem;
  Range q_lens;
  Copies copies;
  int first_operand;
};

// How the tokens of one of the call's own tensors are divided among its sequences.
struct TokenRows {
  rules::Indices offsets;
  int rows;

  FOVEAL_INLINE static TokenRows of(const rules::Features& f, const rules::Problem& p, Operand operand) {
    if (operand == kQ || (p.cache_lengths && !f.own_new_len)) return {p.q_offsets, p.q_rows};
    return {p.kv_offsets, p.cache_lengths ? p.cache.new_rows : p.kv_rows};
  }
  FOVEAL_INLINE i64 in_batch(int batch) const { return i64{rows} * (offsets ? 1 : batch); }
};

}  // namespace foveal::cuda
