// Merges results over disjoint sets of keys, each weighted by exp(LSE). A thread takes a run of channels of one row.
#pragma once

#include "cuda/device/channels.cuh"
#include "cuda/kernels/merge/variant.h"

namespace foveal::cuda::merging {

constexpr int kWidth = kVariant.width;

struct Place {
  i64 batch, token;
  int head, channel;

  char* in(const rules::View& out) const { return out.row(batch, token, head) + channel * out.channel; }
  float& lse_of(const rules::MergePart& part) const {
    return *reinterpret_cast<float*>(part.lse.row(batch, token, head));
  }
};

inline void load(const rules::MergePart& part, Place place, float* x) {
  const char* from = place.in(part.out);
  if (part.element == Element::kFloat32) return Channels<Element::kFloat32, kWidth>::load(from).unpack(x);
  if (part.element == Element::kFloat16) return Channels<Element::kFloat16, kWidth>::load(from).unpack(x);
  Channels<Element::kBFloat16, kWidth>::load(from).unpack(x);
}

inline void store(const rules::MergePart& part, Place place, const float* x) {
  char* to = place.in(part.out);
  if (part.element == Element::kFloat32) return Channels<Element::kFloat32, kWidth>::pack(x).store(to);
  if (part.element == Element::kFloat16) return Channels<Element::kFloat16, kWidth>::pack(x).store(to);
  Channels<Element::kBFloat16, kWidth>::pack(x).store(to);
}

inline void merge_at(const rules::MergeProblem& p, Place place) {
  float top = -kInfinity;
  for (int i = 0; i < p.count; ++i) top = ptx::fmax(top, rules::lse_of_part(place.lse_of(p.parts[i])));

  float total[kWidth] = {}, sum = 0;
  FOVEAL_NO_UNROLL
  for (int i = 0; i < p.count; ++i) {
    const float lse = rules::lse_of_part(place.lse_of(p.parts[i]));
    if (lse == -kInfinity) continue;  // the part saw no key, and its output may hold anything
    const float weight = ptx::ex2((lse - top) * kLog2E);
    float x[kWidth];
    load(p.parts[i], place, x);
    FOVEAL_UNROLL
    for (int c = 0; c < kWidth; ++c) total[c] = ptx::fma(weight, x[c], total[c]);
    sum += weight;
  }

  const float factor = sum == 0 ? 0 : 1 / sum;
  FOVEAL_UNROLL
  for (float& x : total) x *= factor;
  store(p.result, place, total);
  if (p.result.lse.data && place.channel == 0) place.lse_of(p.result) = top + ptx::lg2(sum) * kLn2;
}

FOVEAL_KERNEL(foveal_merge, MergeParams, kMergeThreads, 4) {
  const int runs_per_row = params.v_dim / kWidth;
  const i64 runs = i64{params.batch} * params.tokens * params.heads * runs_per_row;
  const i64 threads = i64{ptx::ctas()} * kMergeThreads;
  for (i64 run = i64{ptx::cta()} * kMergeThreads + ptx::thread(); run < runs; run += threads) {
    const i64 row = run / runs_per_row, token = row / params.heads;
    merge_at(params, {.batch = token / params.tokens,
                      .token = token % params.tokens,
                      .head = static_cast<int>(row % params.heads),
                      .channel = static_cast<int>(run % runs_per_row) * kWidth});
  }
}

}  // namespace foveal::cuda::merging
