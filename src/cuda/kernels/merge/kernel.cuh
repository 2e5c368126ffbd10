// Merges results over disjoint sets of keys, each weighted by exp(LSE). A thread takes a run of channels of one row.
#pragma once

#include "cuda/device/channels.cuh"
#include "cuda/kernels/merge/variant.h"
#include "rules/merge.h"

namespace foveal::cuda::merge {

using Variant = MergeVariant;
using Params = rules::MergeProblem;

template <const Variant& kOf>
struct Traits {
  static constexpr int kWidth = kOf.width, kThreads = kMergeThreads, kCtasPerSm = 4;
};

struct Place {
  i64 batch, token;
  int head, channel;

  char* in(const rules::View& out) const { return out.row(batch, token, head) + channel * out.channel; }
};

template <class T>
inline void load(const rules::MergePart& part, Place place, float* x) {
  const char* from = place.in(part.out);
  if (part.element == Element::kFloat32) return Channels<Element::kFloat32, T::kWidth>::load(from).unpack(x);
  if (part.element == Element::kFloat16) return Channels<Element::kFloat16, T::kWidth>::load(from).unpack(x);
  Channels<Element::kBFloat16, T::kWidth>::load(from).unpack(x);
}

template <class T>
inline void store(const rules::MergePart& part, Place place, const float* x) {
  char* to = place.in(part.out);
  if (part.element == Element::kFloat32) return Channels<Element::kFloat32, T::kWidth>::pack(x).store(to);
  if (part.element == Element::kFloat16) return Channels<Element::kFloat16, T::kWidth>::pack(x).store(to);
  Channels<Element::kBFloat16, T::kWidth>::pack(x).store(to);
}

template <class T>
inline void merge_at(const rules::MergeProblem& p, Place place) {
  float total[T::kWidth] = {};
  const auto add = [&](const rules::MergePart& part, float factor) {
    float x[T::kWidth];
    load<T>(part, place, x);
    FOVEAL_UNROLL
    for (int c = 0; c < T::kWidth; ++c) total[c] = ptx::fma(factor, x[c], total[c]);
  };
  const auto [factor, lse] = rules::merge_row<Math<Element::kFloat32>>(p, place.batch, place.token, place.head, add);
  FOVEAL_UNROLL
  for (float& x : total) x *= factor;
  store<T>(p.result, place, total);
  if (p.result.lse.data && place.channel == 0) {
    *reinterpret_cast<float*>(p.result.lse.row(place.batch, place.token, place.head)) = lse;
  }
}

template <class T>
FOVEAL_INLINE void kernel(const Params& params) {
  const int runs_per_row = params.v_dim / T::kWidth;
  const i64 runs = i64{params.batch} * params.tokens * params.heads * runs_per_row;
  const i64 threads = i64{ptx::ctas()} * kMergeThreads;
  for (i64 run = i64{ptx::cta()} * kMergeThreads + ptx::thread(); run < runs; run += threads) {
    const i64 row = run / runs_per_row, token = row / params.heads;
    merge_at<T>(params, {.batch = token / params.tokens,
                         .token = token % params.tokens,
                         .head = static_cast<int>(row % params.heads),
                         .channel = static_cast<int>(run % runs_per_row) * T::kWidth});
  }
}

}  // namespace foveal::cuda::merge
