// Prefill on Hopper: TMA, wgmma, warp-specialised, persistent. Start reading at mainloop.cuh.
//
// 64 rows by 128 keys cost an SM 8 D cycles of tensor work and 512 of exponentials, and the card runs at its power
// limit, so every other instruction counts. A row therefore keeps the maximum of the first tile that it sees as a fixed
// row max: no further maximum, and no rescale until P outgrows its type. If float32 then overflows, the work tile is
// computed again with a running row max.
#pragma once

#include "cuda/kernels/hopper/mainloop.cuh"
#include "cuda/kernels/hopper/producer.cuh"
#include "cuda/kernels/hopper/wide.cuh"

namespace foveal::cuda::hopper {

template <class T>
FOVEAL_INLINE void prefetch_tensor_maps(const Params& params) {
  const auto prefetch = [](const TensorMaps& maps) {
    ptx::prefetch_tensormap(maps.whole);
    if (T::kClips) ptx::prefetch_tensormap(maps.clipped);
  };
  if (!T::kQuantized && !T::kPacked) prefetch(params.q);
  if (!T::kQuantized && !T::kGathers) prefetch(params.k);
  if (!T::kQuantized && !T::kGathers && !T::kSharesTiles) prefetch(params.v);
  if (T::kOutPanels > 0) prefetch(params.out);
}

// The planner's scratch memory is that of the tiles.
template <class T>
FOVEAL_INLINE void plan_step(const Params& params) {
  using Scratch = typename StepPlanner<T>::Scratch;
  static_assert(sizeof(Scratch) <= sizeof(T::shared().q) + sizeof(T::shared().k) + sizeof(T::shared().v));
  StepPlanner<T>(params, ptx::shared_memory<Scratch>()).make(T::shared().plan);
  ptx::fence_proxy_async();
  ptx::syncthreads();
}

template <class T>
FOVEAL_INLINE void kernel(const Params& params) {
  static_assert(sizeof(T::shared()) <= T::kVariant.shared_bytes());
  if (ptx::thread() == 0) T::pipeline().init();
  if constexpr (T::kWide) {
    if (ptx::thread() == 64) T::shared().handoff.init();
  }
  if (ptx::thread() == 32) prefetch_tensor_maps<T>(params);
  if (T::kQuantized) fill_constant_operands<T>();
  ptx::syncthreads();
  if (!params.beside_previous) ptx::griddep_wait();

  if ((T::kPacked || T::kFeatures.block_map) && params.runs_if && *params.runs_if == 0) return;
  if constexpr (T::kPacked) plan_step<T>(params);

  const int warp = ptx::warp_uniform(ptx::thread() / 32);
  if (warp < T::kProducerWarps) {
    ptx::setmaxnreg_dec<T::kProducerRegisters>();
    produce<T>(params, warp);
  } else if (T::kWide && warp < 8) {
    ptx::setmaxnreg_dec<T::kWideScoreRegisters>();
    if constexpr (T::kWide) compute_scores(Consumer<T>(params, warp - 4));
  } else {
    ptx::setmaxnreg_inc<T::kConsumerRegisters>();
    const int own = warp - (T::kThreads / 32 - T::kValueWarps);
    if constexpr (T::kWide) {
      accumulate_values<T>(params, own);
    } else {
      consume<Select<T::kQuantized, Attention8<T>, Attention16<T>>>(Consumer<T>(params, own));
    }
    if constexpr (T::kPacked) StepMerge<T>(params).template run<T::kValueWarps>(own);
  }
}

}  // namespace foveal::cuda::hopper
