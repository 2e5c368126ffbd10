// The epilogue by TMA, through shared memory. A warp's own stores would stall it while they drain.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/ptx/mma.cuh"
#include "cuda/device/tma_box.cuh"

namespace foveal::cuda {

static_assert(kOutputBoxRows == MmaLayout::kRows);

// 64 channels of the warp's rows, swizzled.
template <class T, int kCount>
FOVEAL_INLINE void stage_panel(u32 box, const float (&o)[kCount], int panel, const float (&factor)[2]) {
  const auto pair = [&](int i) {
    return i < kCount
               ? ptx::pack<T::kType>(o[i] * factor[MmaLayout::row_of(i)], o[i + 1] * factor[MmaLayout::row_of(i)])
               : 0;
  };
  FOVEAL_UNROLL
  for (int step = 0; step < 4; ++step) {
    const int i = 32 * panel + 8 * step, chunk = (2 * step + ptx::lane() / 16) ^ ptx::lane() % 8;
    if (i < kCount) {
      ptx::stmatrix(box + ptx::lane() % 16 * kPanelRowBytes + 16 * chunk,
                    {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
    }
  }
}

// Any gate has been applied to `o`.
template <class T, int kCount>
FOVEAL_INLINE void store_results_by_tma(const PersistentParams& params, int warp,
                                        const Destination<Packing::kTokens>& to, const MmaSoftmax& softmax,
                                        const float (&o)[kCount]) {
  constexpr int kPanels = ceil_div(2 * kCount, kPanelChannels), kAtOnce = T::kOutPanels;
  const rules::Problem& p = params.problem;
  if constexpr (kAtOnce == 0) {
    store_results<T, true>(p, to, softmax, o);
  } else {
    const float factor[2] = {finish_row<T>(p, to, softmax, 0), finish_row<T>(p, to, softmax, 1)};
    const Box box = Box::of<T>(params.out, p.out,
                               {{to.sequence, to.map.at(0).token}, to.map.at(0).head, MmaLayout::kRows, to.rows});
    const auto staged = [&](int panel) {
      return ptx::shared_address(T::shared().out) +
             (warp * kAtOnce + panel % max(kAtOnce, 1)) * MmaLayout::kRows * kPanelRowBytes;
    };
    FOVEAL_UNROLL
    for (int first = 0; first < kPanels; first += kAtOnce) {
      ptx::tma_store_wait_read();
      FOVEAL_UNROLL
      for (int panel = first; panel < min(first + kAtOnce, kPanels); ++panel)
        stage_panel<T>(staged(panel), o, panel, factor);
      ptx::fence_proxy_async();
      ptx::syncwarp();
      FOVEAL_UNROLL
      for (int panel = first; panel < min(first + kAtOnce, kPanels); ++panel) {
        const int channel = to.channels.begin + panel * kPanelChannels;
        ptx::tma_store_elected(to.rows.contains(0), *box.map, {channel, box.at[0], box.at[1], box.at[2]},
                               staged(panel));
      }
    }
  }
}

// `to` is uniform, and the row sums have been reduced. Without T::kOutPanels the threads store the rows.
template <class T, int kCount>
FOVEAL_INLINE void store_rows_by_tma(const PersistentParams& params, int warp, const Destination<Packing::kTokens>& to,
                                     const MmaSoftmax& softmax, const float (&o)[kCount]) {
  if constexpr (T::kFeatures.gate == Element::kNone) {
    store_results_by_tma<T>(params, warp, to, softmax, o);
  } else {
    store_results_by_tma<T>(params, warp, to, softmax, GatedRows<T, kCount>(params.problem, to, o).o);
  }
}

}  // namespace foveal::cuda
