// The variants and the parameters of the two passes that quantise Q, K and V.
#pragma once

#include "cuda/device/quantized_operands.h"

namespace foveal::cuda {

struct QuantizeVariant {
  static constexpr const char* kFamily = "quantize";
  static constexpr int kWarps = 8, kThreads = 32 * kWarps;
  static constexpr int kColumnChannels = 64;  // a warp reads its rows in columns of this width
  static constexpr int kMostHeldWords = 64;   // of a thread's share; rows that need more are read twice

  rules::Features features;  // only those that faults, addresses and padding depend on
  int dim, v_dim;
  rules::Element codes;   // of Q and K: kInt8 or kE4M3
  rules::Element values;  // kE4M3, or kFloat16 on a GPU with no FP8
  bool aligned;           // rows can be read 8 channels at a time
  bool takes_statistics;  // this is the first pass, which takes the statistics

  // Whether the inputs' own codes and scales serve, so that there is no first pass.
  constexpr bool copies() const { return features.input == codes; }

  constexpr QuantizedSizes sizes() const { return {dim, v_dim, rules::bytes_of(values)}; }
  constexpr int widest() const { return round_up(max(dim, v_dim), kColumnChannels); }

  // A CTA of the first pass takes one slice of the channels.
  constexpr int slice_channels() const { return min(widest(), 2 * kColumnChannels); }
  constexpr int slices() const { return ceil_div(widest(), slice_channels()); }
  // A part's floats: one for each channel, and then the number of its keys.
  constexpr int part_pitch() const { return slices() * slice_channels() + 8; }

  constexpr int shared_bytes() const {
    const int transposed = 2 * kColumnChannels * kQuantizedKeys * rules::bytes_of(values);
    return takes_statistics ? kWarps * (slice_channels() + 1) * 4 : transposed + widest() * 4;
  }

  FOVEAL_FIELDS(features, dim, v_dim, codes, values, aligned, takes_statistics)
  bool operator==(const QuantizeVariant&) const = default;
};

// The first pass divides each sequence's tiles among a few parts, and the second adds those up in order.
struct Statistics {
  float* data;  // [KV head, K or V, slot, part_pitch]
  TileSlots slots;
  int most_parts;
};

// The first pass has a CTA for each slot of the statistics, KV head, K or V, and slice, the last counting fastest. The
// second has one for each slot of keys, KV head and K or V, and then one for each slot of queries and head.
struct QuantizeParams {
  rules::Problem problem;
  Range q_lens;
  Quantized quantized;
  Statistics statistics;
};

}  // namespace foveal::cuda
