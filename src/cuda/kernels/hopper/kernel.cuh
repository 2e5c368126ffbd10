// Prefill on Hopper: TMA, wgmma, warp-specialised, persistent. Start reading at attend, in hopper/consumer.cuh.
//
// 64 rows by 128 keys cost an SM 8 D cycles of tensor work and 512 of exponentials, and the card runs at its power
// limit, so every other instruction counts. A row therefore keeps the maximum of the first tile that it sees as its
// reference: no further maximum, and no rescale until its weights outgrow their type. A warp that then finds an
// overflow of float32 has the piece posted again, and follows the maximum.
//
// One warp, the dispatcher, posts pieces of work and loads their Q. Two loaders stream K and V through rings of
// stages. Warpgroups of consumers own 64 rows each.
#pragma once

#include "cuda/device/tma_loader.cuh"
#include "cuda/kernels/hopper/mainloop.cuh"
#include "cuda/kernels/hopper/producer.cuh"

namespace foveal::cuda::hopper {

constexpr int kProducerRegisters = kFeatures.patterned()                          ? 56
                                   : kVariant.quantized() && kVariant.overlap > 0 ? 24
                                   : kVariant.warpgroups > 2                      ? 32
                                                                                  : 40;
constexpr int kLaunchRegisters = 65536 / kVariant.threads() / 8 * 8;
constexpr int kConsumerRegisters =
    (kLaunchRegisters * (kVariant.warpgroups + 1) - kProducerRegisters) / kVariant.warpgroups / 8 * 8;

FOVEAL_INLINE void fill_rows_without_queries(const HopperParams& params, ThreadRange range) {
  const rules::Problem& p = params.problem;
  FOVEAL_NO_UNROLL
  for (int pair = ptx::cta(); pair < p.batch * p.heads; pair += ptx::ctas()) {
    const rules::Sequence s = rules::sequence_of(kFeatures, p, quotient(pair, p.heads));
    const int head = pair - s.index * p.heads;
    if (params.q_lens.contains(s.q_len)) fill_padding<kFeatures.output_element()>(p, s, {head, head + 1}, range);
  }
  if (params.q_lens.contains(0)) {
    fill_unowned_rows<kFeatures.output_element()>(
        p, {ptx::cta() * range.threads + range.thread, ptx::ctas() * range.threads});
  }
}

FOVEAL_INLINE void produce(const HopperParams& params, int warp) {
  if (warp == 0) {
    if constexpr (kVariant.dynamic()) {
      schedule_work<DynamicScheduler>(params);
    } else {
      schedule_work<StreamKScheduler>(params);
    }
    ptx::griddep_launch_dependents();
    if (ptx::cta() == ptx::ctas() - 1) ptx::griddep_wait_at_exit();
  } else if (warp == 1) {
    Loader<rules::Kv::kKey>(params).run();
  } else if (warp == 2) {
    Loader<rules::Kv::kValue>(params).run();
  } else if (kFeatures.ragged) {
    fill_rows_without_queries(params, {ptx::lane(), 32});
  }
}

template <Element kProducts>
FOVEAL_INLINE void consume(const Consumer& warp) {
  if constexpr (kProducts == Element::kNone) {
    attend<Attention16<kType>>(warp);
  } else {
    attend<Attention8<kProducts>>(warp);
  }
}

FOVEAL_INLINE void prefetch(const TensorMaps& maps) {
  ptx::prefetch_tensormap(maps.whole);
  if (kVariant.cuts()) ptx::prefetch_tensormap(maps.cut);
}

FOVEAL_KERNEL(foveal_hopper, HopperParams, kVariant.threads(), 1) {
  if (ptx::thread() == 0) init_barriers();
  if (ptx::thread() == 32) {
    if (!kVariant.quantized()) {
      prefetch(params.q);
      prefetch(params.k);
      prefetch(params.v);
    }
    if (kVariant.out_panels > 0) prefetch(params.out);
  }
  if (kVariant.quantized()) fill_constant_operands();
  ptx::syncthreads();
  if (!params.beside_previous) ptx::griddep_wait();

  const int warp = ptx::warp_uniform(ptx::thread() / 32);
  if (warp < 4) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    produce(params, warp);
  } else {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    consume<kFeatures.products>({params, warp - 4});
  }
}

}  // namespace foveal::cuda::hopper
