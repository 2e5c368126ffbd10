// The variants and the parameters of the portable prefill kernel.
#pragma once

#include "cuda/device/counters.h"
#include "cuda/device/long_sums.h"
#include "cuda/device/mask_summary.h"
#include "cuda/device/quantized_operands.h"

namespace foveal::cuda {

// How a CTA divides its work.
struct PortableTiling {
  int warps;
  int blocks;  // of 16 rows, in each warp
  int keys;    // in a tile
  int stages;  // tiles of K and V in shared memory: 2, or 1 where two do not fit

  constexpr int threads() const { return 32 * warps; }
  constexpr int rows() const { return 16 * blocks * warps; }
  FOVEAL_FIELDS(warps, blocks, keys, stages)
  bool operator==(const PortableTiling&) const = default;
};

struct PortableVariant {
  static constexpr const char* kFamily = "portable";
  static constexpr int kPanelBytes = 128;  // shared memory holds rows in panels of this width
  static constexpr int kMostSliceChannels = 256;
  static constexpr int kWorkBytes = 128;  // of shared memory, which say what a CTA works on

  rules::Features features;
  int dim, v_dim;
  PortableTiling tiling;
  int ctas_per_sm;
  bool rows_are_heads;  // a CTA's rows are one token of several heads of a group, rather than tokens of one head
  bool aligned_inputs, aligned_output;
  rules::Element codes, values;  // as in QuantizeVariant, or kNone if the kernel reads q, k and v themselves
  bool long_sums;                // a row may have more than segment_keys

  constexpr int segment_keys() const {
    if (!quantized() && features.element == rules::Element::kFloat32) return 2048;  // an addition takes a whole tile
    return 16 * longest_sum(quantized() ? rules::Element::kFloat16 : features.element);
  }
  constexpr bool quantized() const { return codes != rules::Element::kNone; }
  constexpr bool dequantizes() const { return rules::CacheFormat::of(features).quantized() && !quantized(); }

  // A warp's registers hold only so many channels of the output, so each slice of a wider V goes to a CTA of its own.
  constexpr int slices() const { return ceil_div(v_dim, kMostSliceChannels); }
  constexpr int slice_channels() const {
    return round_up(ceil_div(v_dim, slices()), dequantizes() || features.output == rules::Element::kNvfp4 ? 16 : 8);
  }

  constexpr rules::Element staged_mask() const { return features.listed() ? rules::Element::kNone : features.mask; }

  constexpr int tile_tokens() const { return rows_are_heads ? 1 : tiling.rows(); }
  constexpr int tile_heads() const { return rows_are_heads ? tiling.rows() : 1; }

  // A thread's registers that hold scores and output, and how many may, beside all else that the main loop keeps.
  constexpr int accumulators() const { return tiling.blocks * (tiling.keys + slice_channels()) / 2; }
  constexpr int most_accumulators() const {
    const int eighths = features.patterned() || features.biased() ? 5 : 6;
    return min(65536 / (ctas_per_sm * tiling.threads()), 256) * eighths / 8;
  }

  constexpr int k_row_bytes() const { return quantized() ? dim : dim * rules::bytes_of(features.element); }

  // A quantised tile of V has a row for each channel.
  constexpr int v_rows() const { return quantized() ? round_up(slice_channels(), 32) : tiling.keys; }
  constexpr int v_row_bytes() const {
    return quantized() ? tiling.keys * rules::bytes_of(values) : slice_channels() * rules::bytes_of(features.element);
  }

  constexpr int shared_bytes() const {
    const int k_row = round_up(k_row_bytes(), kPanelBytes), v_tile = v_rows() * round_up(v_row_bytes(), kPanelBytes);
    const int mask = tiling.rows() * staged_mask_pitch(staged_mask(), tiling.keys);
    const int listed_keys =
        features.listed() ? round_up<int>(tiling.stages * tiling.keys * sizeof(int), kPanelBytes) : 0;
    return tiling.rows() * k_row + tiling.stages * (tiling.keys * k_row + v_tile) + mask + listed_keys + kWorkBytes;
  }

  FOVEAL_FIELDS(features, dim, v_dim, tiling, ctas_per_sm, rows_are_heads, aligned_inputs, aligned_output, codes,
                values, long_sums)
  bool operator==(const PortableVariant&) const = default;
};

// How a sequence's tokens are cut into tiles. No tile crosses the edge of a block of tokens that share a key list.
struct TokenTiles {
  int tile_tokens, block_tokens, block_tiles;

  static constexpr TokenTiles of(int tile_tokens, int block_tokens) {
    return {min(tile_tokens, block_tokens), block_tokens, ceil_div(block_tokens, tile_tokens)};
  }

  constexpr int count(int tokens) const {
    if (block_tiles == 1) return ceil_div(tokens, tile_tokens);
    return tokens / block_tokens * block_tiles + ceil_div(tokens % block_tokens, tile_tokens);
  }
  constexpr int first_token(int tile) const {
    return tile / block_tiles * block_tokens + tile % block_tiles * tile_tokens;
  }
  constexpr int size(int tile) const { return min(tile_tokens, block_tokens - tile % block_tiles * tile_tokens); }

  // Where tiles span a packed batch, a spare block after each sequence makes up for its ragged end.
  template <class Int>
  constexpr Int first_packed(Int offset, Int sequence) const {
    return (offset / block_tokens + sequence) * block_tiles;
  }
};

// The grid has one CTA for each tile of tokens of each column. A column is a slice of V, a tile of heads and a
// sequence, in that order from the fastest. Columns run in sections, and in a section the last tiles run first.
struct PortableGrid {
  int tiles, columns;
  int section_columns;
  int head_tiles;    // of each KV head
  bool spans_batch;  // tiles count along the packed tokens, so that a column holds every sequence
  int splits = 1;    // neighbouring CTAs that share a tile's key list

  constexpr int ctas() const { return tiles * columns * splits; }
};

struct PortableParams {
  rules::Problem problem;
  Range q_lens;
  PortableGrid grid;
  MaskSummary summary;
  Quantized quantized;
  TokenTiles token_tiles;  // constants of the variant, unless there is a key list
  Counters* counters;      // these two are for SplitKv
  char* partials;
};

}  // namespace foveal::cuda
