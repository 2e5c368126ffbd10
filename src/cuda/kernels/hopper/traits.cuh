// The sizes and the shared memory of one variant of the Hopper kernel.
#pragma once

#include "cuda/device/dense_mask.cuh"
#include "cuda/device/pipeline.cuh"
#include "cuda/kernels/hopper/variant.h"

namespace foveal::cuda::hopper {

using Variant = HopperVariant;
using Params = PersistentParams;

// How a consumer warp treats a work tile.
enum SoftmaxMode : int {
  kSkip,        // the warp's rows are written already, so it only keeps step with the other warps
  kFixedMax,    // keep each row's first row max
  kRunningMax,  // update the row max in every tile, since kFixedMax overflowed
};

template <const Variant& kOf>
struct Traits {
  static constexpr Variant kVariant = kOf;
  static constexpr rules::Features kFeatures = kOf.features;
  static constexpr Element kType = kFeatures.element;
  static constexpr int kThreads = kOf.threads(), kCtasPerSm = 1;

  static constexpr int kWarpgroups = kOf.warpgroups, kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kTileRows = kOf.rows(), kTileKeys = kOf.keys, kValueDim = kOf.v_dim;
  static constexpr int kStages = kOf.stages, kQuerySlots = kOf.q_slots, kOutPanels = kOf.out_panels;
  static constexpr int kQueryPanelBytes = kWarpgroupRows * kPanelRowBytes, kKeyPanelBytes = kTileKeys * kPanelRowBytes;
  static constexpr QuantizedSizes kSizes = kOf.sizes();

  static constexpr bool kQuantized = kOf.quantized(), kMasked = kOf.masked(), kDynamic = kOf.dynamic();
  static constexpr bool kSplits = kOf.splits(), kBoxed = kOf.boxed(), kClips = kOf.clips(),
                        kBackwards = kOf.backwards();

  // Work that waits in one CTA is lost to the others. So a dynamic schedule has few slots, and fetches late unless
  // masks hide how many key tiles are left.
  static constexpr int kWorkSlots = kDynamic ? 2 : 3;
  static constexpr bool kFetchesLate = kDynamic && !kMasked;

  static constexpr int kProducerRegisters = kFeatures.patterned()           ? 56
                                            : kQuantized && kOf.overlap > 0 ? 24
                                            : kWarpgroups > 2               ? 32
                                                                            : 40;
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kWarpgroups + 1) - kProducerRegisters) / kWarpgroups / 8 * 8;

  static_assert(kOf.dim % 16 == 0 && kTileKeys % 16 == 0 && kWarpgroups >= 2 && kWarpgroups <= 4);
  static_assert(kStages >= 2 && kOf.overlap >= 0 && kOf.overlap <= 8);

  struct Shared {
    char q[kQuerySlots][kWarpgroups][kOf.q_bytes()];
    char k[kStages][kOf.k_bytes()];
    char v[kStages][kOf.v_bytes()];
    char out[max(kOutPanels * kTileRows * kPanelRowBytes, kQuantized ? 1024 : 16)];
    // wgmma reads only the first eight rows, but compute-sanitizer expects a whole operand behind them.
    char all_255[kQuantized ? 32 * kTileKeys : 16];
    StagedMask<kFeatures.mask, kTileKeys> mask[kConsumerWarps];
    Pipeline<Traits> pipeline;
    SoftmaxMode modes[kWorkSlots][kConsumerWarps];
  };

  FOVEAL_INLINE static Shared& shared() { return ptx::shared_memory<Shared>(); }
  FOVEAL_INLINE static Pipeline<Traits>& pipeline() { return shared().pipeline; }
};

// A thread's part of a warp's tile of S or P.
template <class T>
using Scores = float[T::kTileKeys / 2];

}  // namespace foveal::cuda::hopper
