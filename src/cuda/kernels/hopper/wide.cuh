// The consumers of a head wider than 256 channels, such as MLA's. O of 64 rows fills the registers of two warpgroups,
// so one warpgroup computes S and P, and two others each add P V for half of the channels.
#pragma once

#include "cuda/device/gather_loader.cuh"
#include "cuda/kernels/hopper/attention_16_bit.cuh"

namespace foveal::cuda::hopper {

// The warps of all three warpgroups hold the same rows in the same lanes, so a thread talks only to its two twins.
template <class T>
class Twins {
 public:
  template <class Use>
  FOVEAL_INLINE void send(Use write) {
    ptx::mbarrier_wait(T::shared().handoff.empty, parity_ ^ 1);
    write(T::shared().handoff, ptx::thread() % 128);
    ptx::mbarrier_arrive(T::shared().handoff.full);
    parity_ ^= 1;
  }

  template <class Use>
  FOVEAL_INLINE void receive(Use read) {
    ptx::mbarrier_wait(T::shared().handoff.full, parity_);
    read(T::shared().handoff, ptx::thread() % 128);
    ptx::mbarrier_arrive(T::shared().handoff.empty);
    parity_ ^= 1;
  }

 private:
  int parity_ = 0;
};

template <class T>
FOVEAL_INLINE void compute_scores(Consumer<T> consumer) {
  constexpr int kCount = T::kTileKeys / 2;
  Twins<T> twins;
  Cursor<T> cursor{};
  for (int tiles = 0; (tiles = consumer.take_work(cursor)) != WorkTile::kExit;) {
    if (tiles == WorkTile::kPause) continue;
    consumer.begin_work(cursor);
    const auto bias = consumer.bias_of(cursor);
    MmaSoftmax softmax;
    for (;; consumer.advance(cursor)) {
      // S = Q K^T
      Scores<T> s;
      Attention16<T>::issue_qk(s, consumer, cursor);
      consumer.read_key_tile_info(cursor);
      ptx::wgmma_wait<0>();
      fence_operands(s);
      consumer.apply_scores(s, cursor, bias, {});
      ptx::syncwarp();
      consumer.release_keys(cursor);

      // P = softmax(S)
      consumer.hide_edges(s, cursor);
      const Rescale<MmaLayout> rescale = softmax.update_row_max(s, consumer.scale_log2());
      softmax.to_exponents<0, kCount>(s, consumer.scale_log2(), softmax.offsets(consumer.scale_log2()));
      softmax.exp2<0, kCount>(s);
      twins.send([&](Handoff<T::kTileKeys>& to, int thread) {
        FOVEAL_UNROLL
        for (int step = 0; step < T::kTileKeys / 16; ++step) to.p[step][thread] = as_operand<T::kType>(s, step);
        if (thread % 4 == 0) to.factors[thread / 4] = {rescale.factor[0], rescale.factor[1]};
      });
      if (cursor.at_last_tile()) break;
    }
    softmax.reduce_row_sum();
    twins.send([&](Handoff<T::kTileKeys>& to, int thread) {
      to.totals[thread] = {softmax.row_max[0], softmax.row_max[1], softmax.row_sum[0], softmax.row_sum[1]};
    });
    ptx::mbarrier_arrive(T::pipeline().done[cursor.slot]);
  }
}

// Each of the eight warps takes a quarter of the keys and half of the panels.
template <class T>
FOVEAL_INLINE void upcast_latents(Stage<T> stage, int warp) {
  constexpr int kKeys = T::kTileKeys / 4;
  constexpr bool kHasTail = rules::CacheFormat::of(T::kFeatures).has_blocks();
  constexpr int kPanels = T::kVariant.k_panels() - (kHasTail ? 1 : 0);
  const WarpRows<kKeys, T::kKeyPanelBytes, 1> rows(T::shared().k[stage.index], warp % 4 * kKeys, kKeys);
  const u32(*block_scales)[4] = nullptr;
  if constexpr (kHasTail) block_scales = T::shared().block_scales[stage.index] + warp % 4 * kKeys;
  ptx::mbarrier_wait(T::keys_loaded(stage), stage.parity);
  upcast_rows<T, kPanels / 2>(rows, warp / 4 * (kPanels / 2), block_scales);
  if (kPanels % 2 != 0 && warp < 4) upcast_rows<T, 1>(rows, kPanels - 1, block_scales);
  ptx::fence_proxy_async();
  ptx::mbarrier_arrive(T::pipeline().k[stage.index].full);
}

// `warp` is one of the eight.
template <class T>
FOVEAL_INLINE void accumulate_values(const Params& params, int warp) {
  // ptxas gives one instruction no more registers than a thread has at the launch.
  constexpr int kBlockChannels = 128, kBlocks = T::kValueDim / 2 / kBlockChannels;
  const auto first_channel = [&](int block) { return (warp / 4 * kBlocks + block) * kBlockChannels; };
  Twins<T> twins;
  WorkSlot<T> slots;
  Stage<T> stages;
  for (int tiles = 0; tiles != WorkTile::kExit;) {
    const WorkSlot<T> slot = slots.next();
    ptx::mbarrier_wait(T::pipeline().ready[slot.index], slot.parity);
    const WorkTile& work = T::pipeline().work[slot.index];
    tiles = ptx::warp_uniform(work.tiles.count);
    if (tiles > 0) {
      float o[kBlocks][kBlockChannels / 2] = {};
      if constexpr (T::kConsumersUpcast) upcast_latents<T>(stages, warp);
      FOVEAL_NO_UNROLL
      for (int left = tiles; left > 0; --left) {
        const Stage<T> stage = stages.next();
        // The next tile's codes, while this tile's S is computed
        if constexpr (T::kConsumersUpcast) {
          if (left > 1) upcast_latents<T>(stages, warp);
        }

        uint4 p[T::kTileKeys / 16];
        float2 factors;
        twins.receive([&](const Handoff<T::kTileKeys>& from, int thread) {
          FOVEAL_UNROLL
          for (int step = 0; step < T::kTileKeys / 16; ++step) p[step] = from.p[step][thread];
          factors = from.factors[thread / 4];
        });
        const Rescale<MmaLayout> rescale{ptx::vote_any((factors.x != 1) | (factors.y != 1)), {factors.x, factors.y}};
        FOVEAL_UNROLL
        for (auto& block : o) rescale.apply_to(block), fence_operands(block);

        // O += P V
        Consumer<T>::wait_for_values(stage);
        FOVEAL_UNROLL
        for (int block = 0; block < kBlocks; ++block) {
          gemm_pv<T>(o[block], p, T::values(stage) + first_channel(block) / kPanelChannels * T::kKeyPanelBytes);
        }
        ptx::wgmma_wait<0>();
        FOVEAL_UNROLL
        for (auto& block : o) fence_operands(block);
        Consumer<T>::release_values(stage);
      }
      MmaSoftmax softmax;
      twins.receive([&](const Handoff<T::kTileKeys>& from, int thread) {
        const float4 totals = from.totals[thread];
        softmax = {.row_max = {totals.x, totals.y}, .row_sum = {totals.z, totals.w}};
      });
      if (work.is_faulty()) softmax.poison_with_nan();
      FOVEAL_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        store_piece<T>(params, work, work.first_row + warp % 4 * MmaLayout::kRows, first_channel(block), softmax,
                       o[block]);
      }
    }
    ptx::mbarrier_arrive(T::pipeline().done[slot.index]);
  }
}

}  // namespace foveal::cuda::hopper
