// Strided copies, with a thread for each element, and running sums.
#pragma once

#include "cuda/kernels/arrange.h"
#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/ptx/thread.cuh"

namespace foveal::cuda::arranging {

struct Floats : Math<Element::kFloat32> {
  static void store(Element element, char* to, float x) {
    if (element == Element::kFloat32) return store_element<Element::kFloat32>(to, x);
    if (element == Element::kFloat16) return store_element<Element::kFloat16>(to, x);
    store_element<Element::kBFloat16>(to, x);
  }
};

// shape[3] counts the sums, of which the first is of nothing.
inline void sum_up(const ArrangeParams& p) {
  u32 before = 0;
  for (i64 first = 0; first < p.shape[3]; first += 32) {
    const i64 i = first + ptx::lane();
    u32 sum = i > 0 && i < p.shape[3] ? *reinterpret_cast<const u32*>(p.from.at({0, 0, 0, i - 1})) : 0;
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 earlier = ptx::shuffle(sum, ptx::lane() + 32 - distance);
      if (ptx::lane() >= distance) sum += earlier;
    }
    if (i < p.shape[3]) *reinterpret_cast<u32*>(p.to.at({0, 0, 0, i})) = before + sum;
    before += ptx::shuffle(sum, 31);
  }
}

FOVEAL_KERNEL(foveal_arrange, ArrangeParams, kArrangeThreads, 4) {
  if (kVariant.sums) return sum_up(params);
  const i64 threads = i64{ptx::ctas()} * kArrangeThreads;
  for (i64 flat = i64{ptx::cta()} * kArrangeThreads + ptx::thread(); flat < params.count(); flat += threads) {
    arrange_element<Floats>(params, flat);
  }
}

}  // namespace foveal::cuda::arranging
