// The sizes and the shared memory of one variant of the Hopper kernel.
#pragma once

#include "cuda/device/dense_mask.cuh"
#include "cuda/device/pipeline.cuh"
#include "cuda/device/step_plan.cuh"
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

// What the warpgroup of a wide head's scores hands to those of its values: each tile's P with the factors of O's rows,
// and at last the row max and the row sum.
template <int kKeys>
struct Handoff {
  union {
    uint4 p[kKeys / 16][128];
    float4 totals[128];
  };
  float2 factors[32];
  ptx::Mbarrier full, empty;

  FOVEAL_INLINE void init() {
    ptx::mbarrier_init(full, 128);
    ptx::mbarrier_init(empty, 256);
  }
};

struct Nothing {};

template <const Variant& kOf>
struct Traits {
  static constexpr Variant kVariant = kOf;
  static constexpr rules::Features kFeatures = kOf.features;
  static constexpr Element kType = kFeatures.element;
  static constexpr int kThreads = kOf.threads(), kCtasPerSm = kOf.ctas_per_sm();

  static constexpr int kWarpgroups = kOf.warpgroups, kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kTileRows = kOf.rows(), kTileKeys = kOf.keys, kValueDim = kOf.v_dim;
  static constexpr int kStages = kOf.stages, kQuerySlots = kOf.q_slots, kOutPanels = kOf.out_panels;
  static constexpr int kQueryPanelBytes = kWarpgroupRows * kPanelRowBytes, kKeyPanelBytes = kTileKeys * kPanelRowBytes;
  static constexpr QuantizedSizes kSizes = kOf.sizes();

  static constexpr bool kQuantized = kOf.quantized(), kMasked = kOf.masked(), kDynamic = kOf.dynamic();
  static constexpr bool kSplits = kOf.splits(), kBoxed = kOf.boxed(), kClips = kOf.clips(),
                        kBackwards = kOf.backwards();
  static constexpr bool kPacked = kOf.packed, kGathers = kOf.gathers;
  static constexpr bool kWide = kOf.wide(), kSharesTiles = kOf.shares_tiles(),
                        kConsumersUpcast = kOf.consumers_upcast();
  static constexpr Packing kPacking = kPacked ? Packing::kBoth : Packing::kTokens;

  // The consumers that read Q and K, and those that read V. The loaders that run a GatherLoader, and all of them.
  static constexpr int kScoreWarps = kWide ? 4 : kConsumerWarps, kValueWarps = kWide ? 8 : kConsumerWarps;
  static constexpr int kProducerWarps = 4 * kOf.producer_warpgroups();
  static constexpr int kGatherWarps = kGathers ? 3 * kOf.producer_warpgroups() : kPacked && !kQuantized ? 1 : 0;
  static constexpr int kLoaderWarps = kGatherWarps + (kGathers ? 0 : kSharesTiles ? 1 : 2);

  // Work that waits in one CTA is lost to the others. So a dynamic schedule has few slots, and fetches late unless
  // masks hide how many key tiles are left.
  static constexpr int kWorkSlots = kDynamic && !kPacked ? 2 : 3;
  static constexpr bool kFetchesLate = kDynamic && !kMasked;

  static constexpr int kProducerRegisters = kWide                                                    ? 72
                                            : kFeatures.patterned() || (kPacked && kWarpgroups <= 2) ? 56
                                            : kQuantized && kOf.overlap > 0                          ? 24
                                            : kWarpgroups > 2                                        ? 32
                                                                                                     : 40;
  static constexpr int kLaunchRegisters = 65536 / (kThreads * kCtasPerSm) / 8 * 8;
  static constexpr int kWideScoreRegisters = 88;
  static constexpr int kConsumerRegisters =
      kWide ? 176 : (kLaunchRegisters * kThreads / 128 - kProducerRegisters * kProducerWarps / 4) / kWarpgroups / 8 * 8;

  static_assert(kOf.dim % 16 == 0 && kTileKeys % 16 == 0 && kWarpgroups >= 1 && kWarpgroups <= 4);
  static_assert(kStages >= (kWide && !kGathers ? 1 : 2) && kOf.overlap >= 0 && kOf.overlap <= 8);

  struct Shared {
    char q[kQuerySlots][kOf.row_groups()][kOf.q_bytes()];
    char k[kStages][kOf.k_bytes()];
    char v[kStages][max(kOf.v_bytes(), 8)];
    char out[max(kOutPanels * kTileRows * kPanelRowBytes, kQuantized ? 1024 : 16)];
    // wgmma reads only the first eight rows, but compute-sanitizer expects a whole operand behind them.
    char all_255[kQuantized ? 32 * kTileKeys : 16];
    StagedMask<kFeatures.mask, kTileKeys> mask[kConsumerWarps];
    Pipeline<Traits> pipeline;
    SoftmaxMode modes[kWorkSlots][kConsumerWarps];
    Select<kPacked, StepPlan, Nothing> plan;
    Select<kWide, Handoff<kTileKeys>, Nothing> handoff;
    // What a listed key adds to its logits.
    alignas(16) Select<kFeatures.listed(), float[kOf.term_laps()][kStages][kTileKeys], Nothing> terms;
    Select<rules::CacheFormat::of(kFeatures).has_blocks(), u32[kStages][kTileKeys][4], Nothing> block_scales;
  };

  FOVEAL_INLINE static Shared& shared() { return ptx::shared_memory<Shared>(); }
  FOVEAL_INLINE static Pipeline<Traits>& pipeline() { return shared().pipeline; }
  FOVEAL_INLINE static char* values(PipelineState<kStages> stage) {
    return kSharesTiles ? &shared().k[stage.index][0] : &shared().v[stage.index][0];
  }
  FOVEAL_INLINE static StageBarriers& value_barriers(PipelineState<kStages> stage) {
    return (kSharesTiles ? pipeline().k : pipeline().v)[stage.index];
  }
  // Full when the loaders are done with K. A tile that K and V share leaves V's barrier free for that.
  FOVEAL_INLINE static ptx::Mbarrier& keys_loaded(PipelineState<kStages> stage) {
    return (kConsumersUpcast ? pipeline().v : pipeline().k)[stage.index].full;
  }
  FOVEAL_INLINE static float* terms(PipelineState<kStages> stage) {
    if constexpr (kFeatures.listed()) return shared().terms[stage.parity % kOf.term_laps()][stage.index];
    return nullptr;
  }
};

// A thread's part of a warp's tile of S or P.
template <class T>
using Scores = float[T::kTileKeys / 2];

}  // namespace foveal::cuda::hopper
