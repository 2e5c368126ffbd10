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

#include "cuda/kernels/hopper/consumer.cuh"
#include "cuda/kernels/hopper/dispatcher.cuh"
#include "cuda/kernels/hopper/loader.cuh"

namespace foveal::cuda::hopper {

constexpr int kProducerRegisters = kFeatures.patterned()                          ? 56
                                   : kVariant.quantized() && kVariant.overlap > 0 ? 24
                                   : kVariant.groups > 2                          ? 32
                                                                                  : 40;
constexpr int kLaunchRegisters = 65536 / kVariant.threads() / 8 * 8;
constexpr int kConsumerRegisters =
    (kLaunchRegisters * (kVariant.groups + 1) - kProducerRegisters) / kVariant.groups / 8 * 8;

FOVEAL_INLINE void blank_rows_without_queries(const HopperParams& params, Crew crew) {
  const rules::Problem& p = params.problem;
  FOVEAL_NO_UNROLL
  for (int pair = ptx::cta(); pair < p.batch * p.heads; pair += ptx::ctas()) {
    const rules::Sequence s = rules::sequence_of(kFeatures, p, quotient(pair, p.heads));
    const int head = pair - s.index * p.heads;
    if (params.q_lens.contains(s.q_len)) blank_padding<output_type(kFeatures)>(p, s, {head, head + 1}, crew);
  }
  if (params.q_lens.contains(0)) {
    blank_unowned_rows<output_type(kFeatures)>(p,
                                               {ptx::cta() * crew.threads + crew.thread, ptx::ctas() * crew.threads});
  }
}

FOVEAL_INLINE void produce(const HopperParams& params, int warp) {
  if (warp == 0) {
    if constexpr (kVariant.queued()) {
      dispatch<QueuedSchedule>(params);
    } else {
      dispatch<DealtSchedule>(params);
    }
    ptx::admit_next_kernel();
    if (ptx::cta() == ptx::ctas() - 1) ptx::outlast_earlier_kernels();
  } else if (warp == 1) {
    Loader<rules::Half::kKey>(params).run();
  } else if (warp == 2) {
    Loader<rules::Half::kValue>(params).run();
  } else if (kFeatures.ragged) {
    blank_rows_without_queries(params, {ptx::lane(), 32});
  }
}

template <Element kProducts>
FOVEAL_INLINE void consume(const Warp& warp) {
  if constexpr (kProducts == Element::kNone) {
    attend<Steps16<kType>>(warp);
  } else {
    attend<Steps8<kProducts>>(warp);
  }
}

FOVEAL_INLINE void prefetch(const TensorMaps& maps) {
  ptx::prefetch(maps.whole);
  if (kVariant.cuts()) ptx::prefetch(maps.cut);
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
  ptx::sync_cta();
  if (!params.beside_decode) ptx::await_earlier_kernels();

  const int warp = ptx::uniform(ptx::thread() / 32);
  if (warp < 4) {
    ptx::shrink_registers<kProducerRegisters>();
    produce(params, warp);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    consume<kFeatures.products>({params, warp - 4});
  }
}

}  // namespace foveal::cuda::hopper
