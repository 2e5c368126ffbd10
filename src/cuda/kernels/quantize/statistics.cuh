// The mean of each channel of K and the largest magnitude in each channel of V, over the keys that are no padding.
//
// Part n takes the tiles n, n + most_parts and so on. So all parts move along the keys together, and the last keys are
// still in L2 when the second pass starts with them. Every sum has a fixed order.
#pragma once

#include "cuda/kernels/quantize/rows.cuh"

namespace foveal::cuda::quantize {

template <Kv kKv>
FOVEAL_INLINE float add_statistic(float a, float b) {
  return kKv == Kv::kKey ? a + b : rules::larger_magnitude(a, b);
}

template <class T>
FOVEAL_INLINE float* part_of(const Statistics& statistics, const KeyHead<T>& head, Kv kv, int part) {
  const i64 slot = statistics.slots.first(head.s.index) + part;
  return statistics.data + (i64{head.kv_head * 2 + int(kv)} * statistics.slots.count + slot) * T::kVariant.part_pitch();
}

template <class T, Kv kKv>
FOVEAL_INLINE void take_statistics_of_part(const Params& params, const KeyHead<T>& head, int part, int slice) {
  const Range channels{slice * T::kSliceChannels, kKv == Kv::kKey ? T::kVariant.dim : T::kVariant.v_dim};
  if (channels.empty()) return;
  float totals[T::kSliceChannels / kColumnChannels][kLaneChannels] = {}, count = 0;
  FOVEAL_NO_UNROLL
  for (int tile = part; tile < head.tiles(); tile += params.statistics.most_parts) {
    const auto key_of = [&](int row) { return head.first_key(tile) + row_in_tile(row); };
    const RowStarts starts = head.find(kKv, key_of);
    Rows<T, T::kKeyType, T::kSliceChannels>(starts, channels).sweep([&](int column, const auto& chunks) {
      FOVEAL_UNROLL
      for (int i = 0; i < kOctetRows * kLaneChannels; ++i) {
        float& total = totals[column][i % kLaneChannels];
        total = add_statistic<kKv>(total, chunks[i / kLaneChannels][i % kLaneChannels]);
      }
    });
    FOVEAL_UNROLL
    for (int row = 0; T::kCountsKeys && row < kOctetRows; ++row) {
      count += head.has_bad_page(key_of(row)) ? kNan : float(starts.present[row]);
    }
  }

  auto& of_warps = ptx::shared_memory<float[QuantizeVariant::kWarps][T::kSliceChannels + 1]>();
  FOVEAL_UNROLL
  for (int i = 0; i < T::kSliceChannels / kColumnChannels * kLaneChannels; ++i) {
    const int column = i / kLaneChannels, channel = i % kLaneChannels;
    const float total =
        reduce_lanes<8, 32>(totals[column][channel], [](float a, float b) { return add_statistic<kKv>(a, b); });
    if (octet() == 0) of_warps[warp()][first_channel_in(column) + channel] = total;
  }
  count = reduce_lanes<8, 32>(count, Sum{});
  if (ptx::lane() == 0) of_warps[warp()][T::kSliceChannels] = count;
  ptx::syncthreads();

  const bool counts = ptx::thread() == T::kSliceChannels && slice == 0;
  if (ptx::thread() >= T::kSliceChannels && !counts) return;
  float total = 0;
  FOVEAL_UNROLL
  for (const auto& of_warp : of_warps) {
    total = counts ? total + of_warp[ptx::thread()] : add_statistic<kKv>(total, of_warp[ptx::thread()]);
  }
  part_of(params.statistics, head, kKv, part)[counts ? T::kCountIndex : channels.begin + ptx::thread()] = total;
  if (T::kFeatures.paged && counts && rules::is_nan(total)) ptx::atom_or(params.problem.status, rules::kBadPage);
}

// Of all a head's parts: a channel's mean, or its largest magnitude. Either is NaN after a bad page.
template <class T, Kv kKv>
FOVEAL_INLINE float statistic_of(const Statistics& statistics, const KeyHead<T>& head, int channel) {
  constexpr int kAtOnce = 12, kPitch = T::kVariant.part_pitch();
  const int parts = min(head.tiles(), statistics.most_parts);
  float total = 0, count = T::kCountsKeys ? 0 : float(head.live.size());
  FOVEAL_NO_UNROLL
  for (int first = 0; first < parts; first += kAtOnce) {
    const float* from = part_of(statistics, head, kKv, first);
    float totals[kAtOnce], counts[kAtOnce];
    FOVEAL_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      totals[i] = first + i < parts ? from[i * kPitch + channel] : 0;
      counts[i] = T::kCountsKeys && first + i < parts ? from[i * kPitch + T::kCountIndex] : 0;
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kAtOnce; ++i) total = add_statistic<kKv>(total, totals[i]), count += counts[i];
  }
  return rules::is_nan(count) ? count : kKv == Kv::kKey ? total * ptx::rcp(ptx::fmax(count, 1)) : total;
}

}  // namespace foveal::cuda::quantize
