// A warp's output, by way of shared memory and the copy engine. Stores of its own would stall it while they drain.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/tma_box.cuh"

namespace foveal::cuda::hopper {

static_assert(kOutputBoxRows == kWarpRows);

// 64 channels of the warp's rows, swizzled.
template <int kCount>
FOVEAL_INLINE void stage_panel(u32 box, const float (&values)[kCount], int panel, const float (&factor)[2]) {
  const auto pair = [&](int i) {
    return i < kCount ? ptx::pack<kType>(values[i] * factor[row_of(i)], values[i + 1] * factor[row_of(i)]) : 0;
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

// `to` is uniform, and the softmax has been totalled up.
template <int kCount>
FOVEAL_INLINE void write_rows(const HopperParams& params, int warp, const Destination& to, const Softmax& softmax,
                              const float (&values)[kCount]) {
  constexpr int kPanels = ceil_div(2 * kCount, kPanelChannels), kAtOnce = kVariant.out_panels;
  const rules::Problem& p = params.problem;
  if constexpr (kAtOnce == 0) {
    store_rows<kFeatures, true>(p, to, softmax, values);
  } else {
    const float factor[2] = {finish_row<kType>(kFeatures, p, to, softmax, 0),
                             finish_row<kType>(kFeatures, p, to, softmax, 1)};
    const Box box = Box::of(params.out, p.out, {{to.sequence, to.first_token}, to.head, kWarpRows, to.rows});
    const auto staged = [&](int panel) {
      return ptx::shared_address(shared().out) +
             (warp * kAtOnce + panel % max(kAtOnce, 1)) * kWarpRows * kPanelRowBytes;
    };
    FOVEAL_UNROLL
    for (int first = 0; first < kPanels; first += kAtOnce) {
      ptx::tma_store_wait_read();
      FOVEAL_UNROLL
      for (int panel = first; panel < min(first + kAtOnce, kPanels); ++panel)
        stage_panel(staged(panel), values, panel, factor);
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

}  // namespace foveal::cuda::hopper
