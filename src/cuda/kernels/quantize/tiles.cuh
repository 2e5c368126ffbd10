// One CTA turns 128 queries, keys or values into the codes and scales of cuda/device/quantized_operands.h.
//
// Each function requests its rows first, so that they travel while the statistics are added up.
#pragma once

#include "cuda/device/channels.cuh"
#include "cuda/kernels/quantize/statistics.cuh"

namespace foveal::cuda::quantize {

template <class T>
struct Shared {
  uint4 transposed[2][T::kValuePanels][kColumnChannels][8];  // double-buffered columns of V
  float of_channels[T::kVariant.widest()];                   // K's means, or V's factors
};

template <class T>
FOVEAL_INLINE Shared<T>& shared() {
  return ptx::shared_memory<Shared<T>>();
}

template <class T>
FOVEAL_INLINE Channels<Element::kFloat32, kLaneChannels> of_channels_in(int column) {
  return Channels<Element::kFloat32, kLaneChannels>::load(
      reinterpret_cast<const char*>(shared<T>().of_channels + first_channel_in(column)));
}

template <class T>
FOVEAL_INLINE rules::Scaling scaling_to_fit(float largest, Element codes) {
  return T::kVariant.copies() ? rules::Scaling{} : rules::Scaling::to_fit<Math<Element::kFloat32>>(largest, codes);
}

// The codes of number(first) and the next three.
template <class T, class Number>
FOVEAL_INLINE u32 encode_four(Number number, int first, float factor) {
  if constexpr (T::kVariant.codes == Element::kE4M3) {
    const auto code = [&](int i) { return number(first + i) * factor; };
    return ptx::pack_e4m3(code(0), code(1), code(2), code(3));
  } else {
    // The sum's lowest byte is the rounded product. A conversion would take eight times as long.
    const auto code = [&](int i) { return ptx::as_bits(ptx::fma(number(first + i), factor, 0x1.8p23F)); };
    return ptx::prmt(ptx::prmt(code(0), code(1), 0x40), ptx::prmt(code(2), code(3), 0x40), 0x5410);
  }
}

// Stores a lane's chunk of one of the `rows` of a block or a tile.
template <class T, class Number>
FOVEAL_INLINE void store_codes(char* to, int rows, int row, int column, float factor, Number number) {
  *reinterpret_cast<uint2*>(to + code_offset(rows, row, first_channel_in(column))) = {
      encode_four<T>(number, 0, factor), encode_four<T>(number, 4, factor)};
}

template <class T>
FOVEAL_INLINE void share_means(const Statistics& statistics, const KeyHead<T>& head) {
  FOVEAL_NO_UNROLL
  for (int channel = ptx::thread(); channel < T::kVariant.widest(); channel += T::kThreads) {
    const bool has_mean = !T::kVariant.copies() && channel < T::kVariant.dim;
    shared<T>().of_channels[channel] = has_mean ? statistic_of<T, Kv::kKey>(statistics, head, channel) : 0;
  }
  ptx::syncthreads();
}

template <class T>
FOVEAL_INLINE void quantize_queries(const Params& params, const KeyHead<T>& keys, int head, int tile) {
  const rules::Problem& p = params.problem;
  const rules::Sequence& s = keys.s;
  RowStarts starts;
  starts.channel_stride = p.q.channel;
  FOVEAL_UNROLL
  for (int row = 0; row < kOctetRows; ++row) {
    const int token = tile * kQuantizedKeys + row_in_tile(row);
    starts.start[row] = p.q.row(s.index, s.q_start + token, head);
    starts.present[row] = token < s.q_len;
  }
  Rows<T, T::kQueryType, T::kVariant.dim> rows(starts, {0, T::kVariant.dim});
  share_means(params.statistics, keys);
  const int block = quotient(tile * kQuantizedKeys + row_in_tile(0), kQuantizedRows);
  if (block * kQuantizedRows >= s.q_len) return;

  float largest[kOctetRows] = {}, shift[kOctetRows] = {};
  if (!T::kVariant.copies()) {
    rows.sweep([&](int column, const auto& chunks) {
      float means[kLaneChannels];
      of_channels_in<T>(column).unpack(means);
      FOVEAL_UNROLL
      for (int i = 0; i < kOctetRows * kLaneChannels; ++i) {
        const int row = i / kLaneChannels, channel = i % kLaneChannels;
        largest[row] = ptx::fmax(largest[row], ptx::abs(chunks[row][channel]));
        shift[row] = ptx::fma(chunks[row][channel], means[channel], shift[row]);
      }
    });
  }

  char* to = params.quantized.queries(head, params.quantized.first_block(s) + block);
  const float given =
      T::kFeatures.input != Element::kNone ? rules::query_scale(p, s.index, head, quotient(head, p.group)) : 1;
  float factor[kOctetRows];
  FOVEAL_UNROLL
  for (int row = 0; row < kOctetRows; ++row) {
    const rules::Scaling scaling = scaling_to_fit<T>(reduce_lanes<1, 8>(largest[row], Max{}), T::kVariant.codes);
    const float whole_shift = reduce_lanes<1, 8>(shift[row], Sum{}) * given * keys.given_scale(Kv::kKey);
    factor[row] = scaling.factor;
    auto* scales = reinterpret_cast<RowScales*>(to + T::kVariant.sizes().query_code_bytes());
    const int token = tile * kQuantizedKeys + row_in_tile(row);
    const bool bad_depth =
        T::kFeatures.input != Element::kNone && token < s.q_len && rules::depth_of(T::kFeatures, p, s, token) < 0;
    if (bad_depth) ptx::atom_or(params.problem.status, rules::kBadPosition);
    const float scale = bad_depth ? kNan : scaling.scale * given;
    if (lane_in_octet() == 0) scales[row_in_tile(row) % kQuantizedRows] = {scale, whole_shift};
  }
  rows.sweep([&](int column, const auto& chunks) {
    FOVEAL_UNROLL
    for (int row = 0; row < kOctetRows; ++row) {
      store_codes<T>(to, kQuantizedRows, row_in_tile(row) % kQuantizedRows, column, factor[row],
                     [&](int channel) { return chunks[row][channel]; });
    }
  });
}

// Warp n takes the keys whose key_scale_index is n.
template <class T>
FOVEAL_INLINE void quantize_keys(const Params& params, const KeyHead<T>& head, int tile) {
  const auto key_in_tile = [](int row) {
    return warp() / 4 * 64 + warp() % 4 * 2 + octet() / 2 * 8 + octet() % 2 + 16 * row;
  };
  const RowStarts starts = head.find(Kv::kKey, [&](int row) { return head.first_key(tile) + key_in_tile(row); });
  Rows<T, T::kKeyType, T::kVariant.dim> rows(starts, {0, T::kVariant.dim});
  share_means(params.statistics, head);
  const auto for_each_centred = [&](auto visit) {
    rows.sweep([&](int column, const auto& chunks) {
      float means[kLaneChannels];
      of_channels_in<T>(column).unpack(means);
      FOVEAL_UNROLL
      for (int row = 0; row < kOctetRows; ++row) {
        const float weight = starts.present[row] ? -1 : 0;
        visit(row, column, [&](int channel) { return ptx::fma(means[channel], weight, chunks[row][channel]); });
      }
    });
  };

  float largest = 0;
  if (!T::kVariant.copies()) {
    for_each_centred([&](int, int, auto number) {
      FOVEAL_UNROLL
      for (int channel = 0; channel < kLaneChannels; ++channel) largest = ptx::fmax(largest, ptx::abs(number(channel)));
    });
  }
  const rules::Scaling scaling = scaling_to_fit<T>(reduce_lanes<1, 32>(largest, Max{}), T::kVariant.codes);

  char* to = params.quantized.keys(head.kv_head, params.quantized.key_slots.first(head.s.index) + tile);
  auto* scales = reinterpret_cast<float*>(to + T::kVariant.sizes().key_code_bytes());
  if (ptx::lane() == 0) scales[warp()] = scaling.scale * head.given_scale(Kv::kKey);
  for_each_centred([&](int row, int column, auto number) {
    store_codes<T>(to, kQuantizedKeys, key_in_tile(row), column, scaling.factor, number);
  });
}

// Leaves each channel's factor in shared memory. The first tile's CTA writes the scales, even if there is no key.
template <class T>
FOVEAL_INLINE void share_value_factors(const Params& params, const KeyHead<T>& head, int tile) {
  float* scales = params.quantized.value_scales(head.p, head.s.index, head.kv_head);
  FOVEAL_NO_UNROLL
  for (int channel = ptx::thread(); channel < T::kVariant.sizes().value_scale_pitch(); channel += T::kThreads) {
    const bool has_largest = !T::kVariant.copies() && channel < T::kVariant.v_dim;
    const float largest = has_largest ? statistic_of<T, Kv::kValue>(params.statistics, head, channel) : 0;
    const rules::Scaling scaling = scaling_to_fit<T>(largest, Element::kE4M3);
    if (channel < T::kVariant.widest()) shared<T>().of_channels[channel] = scaling.factor;
    if (tile == 0) scales[channel] = scaling.scale * head.given_scale(Kv::kValue);
  }
  ptx::syncthreads();
}

// A column's channels become rows on their way through shared memory. There the rows of one lane share a swizzle, so
// that a warp's words have no bank conflict.
template <class T, class Column>
FOVEAL_INLINE void transpose_values(char* to, int column, const Column& chunks) {
  auto& panels = shared<T>().transposed[column % 2];
  float factors[kLaneChannels];
  of_channels_in<T>(column).unpack(factors);
  FOVEAL_UNROLL
  for (int channel = 0; channel < kLaneChannels; ++channel) {
    const auto code = [&](int row) { return chunks[row][channel] * factors[channel]; };
    const auto word = [&](int chunk) -> u32& {
      return (&panels[chunk / 8][first_channel_in(0) + channel][chunk % 8 ^ lane_in_octet()].x)[octet()];
    };
    if constexpr (T::kVariant.values == Element::kE4M3) {
      word(warp()) = ptx::pack_e4m3(code(0), code(1), code(2), code(3));
    } else {
      word(2 * warp()) = ptx::pack<Element::kFloat16>(code(0), code(1));
      word(2 * warp() + 1) = ptx::pack<Element::kFloat16>(code(2), code(3));
    }
  }
  ptx::syncthreads();

  constexpr int kRows = T::kVariant.sizes().value_rows();
  FOVEAL_UNROLL
  for (int first = 0; first < T::kValuePanels * kColumnChannels; first += T::kThreads / 8) {
    const int panel = first / kColumnChannels, row = first % kColumnChannels + 4 * warp() + octet();
    const int channel = column * kColumnChannels + row, byte = panel * kQuantizedPanelBytes + 16 * lane_in_octet();
    if (channel < kRows) {
      *reinterpret_cast<uint4*>(to + value_offset(kRows, channel, byte)) =
          panels[panel][row][lane_in_octet() ^ row / 8];
    }
  }
}

template <class T>
FOVEAL_INLINE void quantize_values(const Params& params, const KeyHead<T>& head, int tile) {
  if (head.live.empty()) return share_value_factors(params, head, tile);
  const RowStarts starts = head.find(Kv::kValue, [&](int row) { return head.first_key(tile) + row_in_tile(row); });
  Rows<T, T::kKeyType, T::kVariant.v_dim> rows(starts, {0, T::kVariant.v_dim});
  share_value_factors(params, head, tile);
  char* to = params.quantized.values(head.kv_head, params.quantized.key_slots.first(head.s.index) + tile);
  rows.sweep([&](int column, const auto& chunks) { transpose_values<T>(to, column, chunks); });
}

}  // namespace foveal::cuda::quantize
