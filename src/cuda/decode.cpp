// Plans decode from shapes alone, never from lengths. docs/gpu.md has the measurements behind each choice.
#include "cuda/decode.h"

#include <array>
#include <bit>
#include <optional>

#include "cuda/prepare.h"

namespace foveal::cuda {
namespace {

constexpr int kMostHeads = 8192;  // keeps Divisor exact, and the columns within a grid
constexpr int kMostGridDepth = 65535;

bool is_scattered(const rules::Problem& p) { return p.features.paged && p.page_table.page_size % kDecodeTileKeys != 0; }

// A thread holds v_dim / 4 sums for each row tile. A dense mask and scattered keys need registers for their addresses.
int most_row_tiles(const rules::Problem& p) {
  if (p.features.element == rules::Element::kFloat32) return 1;  // without tensor cores, more rows share no work
  const int sums = p.features.mask != rules::Element::kNone || is_scattered(p) ? 96 : 128;
  return clamp(sums / (round_up(p.v_dim, 16) / 4), 1, 4);
}

// Gives a variant the best ring of tiles that fits. 8 warps of 2 stages beat 4 warps or 1 stage by 1-3%, and a deeper
// ring gains nothing once 128 KB are in flight.
std::optional<DecodeVariant> with_ring(DecodeVariant variant, const GpuInfo& gpu) {
  struct Ring {
    int warps, stages;
  };
  constexpr std::array<Ring, 6> kRings{{{8, 3}, {8, 2}, {4, 2}, {4, 1}, {2, 1}, {1, 1}}};
  for (const auto [warps, stages] : kRings) {
    if (stages > 2 && (variant.cluster > 1 || warps * stages * variant.tile_bytes() > 128 * 1024)) continue;
    variant.warps = warps;
    variant.stages = stages;
    if (variant.shared_bytes() <= gpu.shared_bytes) return variant;
  }
  return std::nullopt;
}

bool has_cheap_addresses(rules::Problem p) {
  bool fit = true;
  for_each_stride(p, [&](i64 stride) { fit &= stride == static_cast<u32>(stride); });
  return fit && (!p.features.paged || p.page_table.page_shift >= 0);
}

DecodeVariant variant_without_ring(const rules::Problem& p, int row_tiles) {
  return {.features = p.features,
          .dim = p.dim,
          .v_dim = p.v_dim,
          .appends = p.new_k.data != nullptr,
          .has_q_offsets = static_cast<bool>(p.q_offsets),
          .has_q_lengths = static_cast<bool>(p.q_lengths),
          .has_cache_lengths = static_cast<bool>(p.cache_lengths),
          .has_left_padding = static_cast<bool>(p.left_padding),
          .scattered = is_scattered(p),
          .cheap_addresses = has_cheap_addresses(p),
          .row_tiles = row_tiles,
          .warps = 0,
          .stages = 0,
          .cluster = 1};
}

int most_live_keys(const rules::Problem& p, int tokens) {
  if (!p.features.left_bound) return p.max_kv_len;
  if (p.top_left && !p.features.right_bound) return p.max_kv_len;
  return min(p.max_kv_len, p.reach_left + tokens + (p.top_left ? p.reach_right : 0));
}

// The steps of the sequences that are balanced together must add up within an int.
int sequences_per_sum(const rules::Problem& p) { return (1 << 30) / (p.max_kv_len / kDecodeTileKeys + 32); }

// A cluster for each sequence and column needs no prefix sum and merges through shared memory, which saves 1.2 us. But
// clusters that fill more than half of the SMs do not all start at once, and long sequences need the other half.
int cluster_size(const Target& target, i64 clusters, int keys) {
  constexpr int kSmallest = 4, kLargest = 16, kMostKeysPerCta = 2048;
  if (!target.hopper) return 1;
  const u32 room = min<i64>(target.gpu.sms / 2 / clusters, kLargest);
  const auto size = static_cast<int>(std::bit_floor(room));
  return size >= kSmallest && keys <= size * kMostKeysPerCta ? size : 1;
}

// One CTA per SM, or up to 5% fewer if sequences of equal length are then never cut: a cut costs about 3 us.
int balanced_shares(const GpuInfo& gpu, int columns, int sequences) {
  const int most = max(gpu.sms / columns, 1);
  for (int shares = most; 20 * shares > 19 * most; --shares) {
    if (sequences % shares == 0) return shares;
  }
  return most;
}

}  // namespace

const char* decode_obstacle(const rules::Problem& p, const Target& target) {
  const auto aligned = [&](const rules::View& view, int channels) {
    return has_aligned_rows(view, channels, p.features.element);
  };
  if (!has_wide_slices(p)) return "head sizes and RoPE's must be multiples of 8, and its table aligned to 16 bytes";
  if (!aligned(p.q, p.dim) || !aligned(p.k, p.dim) || !aligned(p.new_k, p.dim) || !aligned(p.v, p.v_dim) ||
      !aligned(p.new_v, p.v_dim) || !aligned(p.out, p.v_dim)) {
    return "rows must be contiguous and aligned to 16 bytes";
  }
  if (p.kv_rows == 0) return "there are no keys";
  if (p.features.rope != rules::RopeStyle::kNone && p.rope_positions == 0) return "the RoPE table is empty";
  if (p.heads > kMostHeads) return "there are more than 8192 heads";
  const std::optional<DecodeVariant> largest = with_ring(variant_without_ring(p, most_row_tiles(p)), target.gpu);
  if (!largest) return "a tile of these head sizes does not fit in shared memory";
  if (p.batch > i64{kMostGridDepth} * min(largest->most_balanced_sequences(), sequences_per_sum(p))) {
    return "the batch is too large for one grid";
  }
  return nullptr;
}

// Beside longer sequences it takes what two row tiles hold, since every sequence pays for the rows of the longest. A
// batch of short sequences with few keys is a prefill, which would leave most of decode's warps idle.
int decode_tokens(const rules::Problem& p, const Target& /*target*/) {
  constexpr int kFewKeys = 64;
  if (p.max_q_len <= kDecodeTileKeys && (p.cache_lengths || p.max_kv_len > kFewKeys)) return max(p.max_q_len, 1);
  if (p.max_q_len <= kDecodeTileKeys) return 1;
  return max(min(most_row_tiles(p), 2) * kDecodeTileRows / p.group, 1);
}

DecodePlan plan_decode(const rules::Problem& p, const Target& target, Range q_lens) {
  const int tokens = clamp(min(q_lens.end - 1, p.max_q_len), 1, kDecodeTileKeys);
  const int row_tiles = ceil_div(tokens * p.group, kDecodeTileRows);
  const int row_blocks = ceil_div(row_tiles, most_row_tiles(p)), columns = p.kv_heads * row_blocks;
  const int keys = most_live_keys(p, tokens);

  DecodeVariant shape = variant_without_ring(p, ceil_div(row_tiles, row_blocks));
  const DecodeVariant balanced = with_ring(shape, target.gpu).value();
  shape.cluster = cluster_size(target, i64{columns} * p.batch, keys);
  const DecodeVariant variant = with_ring(shape, target.gpu).value_or(balanced);

  int width = variant.cluster, depth = p.batch, chunk = 1;
  std::size_t workspace_bytes = 0;
  if (variant.cluster == 1) {
    depth = ceil_div(p.batch, min(variant.most_balanced_sequences(), sequences_per_sum(p)));
    chunk = ceil_div(p.batch, depth);
    const i64 counters = State::kCounters / (i64{columns} * depth);  // every CTA of a column that is cut needs one
    width = static_cast<int>(clamp<i64>(counters, 1, balanced_shares(target.gpu, columns, chunk)));
    if (width > 1)
      workspace_bytes = std::size_t{2} * width * columns * depth * variant.rows() * variant.partial_bytes();
  }
  return {.variant = variant,
          .launch = {.grid = {static_cast<u32>(width), static_cast<u32>(columns), static_cast<u32>(depth)},
                     .threads = variant.threads(),
                     .shared_bytes = variant.shared_bytes(),
                     .cluster = variant.cluster},
          .q_lens = q_lens,
          .tokens = tokens,
          .row_blocks = row_blocks,
          .chunk = chunk,
          .workspace_bytes = workspace_bytes};
}

void run(const DecodePlan& plan, const rules::Problem& problem, const Runtime& runtime) {
  const DecodeParams params{.q_lens = plan.q_lens,
                            .tokens = plan.tokens,
                            .row_blocks = plan.row_blocks,
                            .by_group = Divisor::of(problem.group),
                            .by_row_blocks = Divisor::of(plan.row_blocks),
                            .chunk = plan.chunk,
                            .state = runtime.state,
                            .partials = runtime.workspace,
                            .problem = problem};
  runtime.gpu.launch(kernel_of(runtime.gpu, plan.variant), plan.launch, &params, runtime.stream);
}

std::string describe(const DecodePlan& plan) {
  using std::to_string;
  const DecodeVariant& v = plan.variant;
  const std::string ctas = to_string(plan.launch.grid[0]) + " CTAs";
  const std::string split = v.cluster > 1             ? "keys split over clusters of " + ctas
                            : plan.launch.grid[0] > 1 ? "keys split evenly over " + ctas
                                                      : "whole sequences";
  return "decode: up to " + to_string(plan.tokens) + " tokens, " + to_string(plan.row_blocks) + " x " +
         to_string(v.rows()) + " rows per KV head, " + split + ", " + to_string(v.warps) + " warps of " +
         to_string(v.stages) + " stages";
}

KernelSource source_of(const DecodeVariant& v) {
  return variant_source("decode", "DecodeVariant",
                        {{"features", v.features},
                         {"dim", v.dim},
                         {"v_dim", v.v_dim},
                         {"appends", v.appends},
                         {"has_q_offsets", v.has_q_offsets},
                         {"has_q_lengths", v.has_q_lengths},
                         {"has_cache_lengths", v.has_cache_lengths},
                         {"has_left_padding", v.has_left_padding},
                         {"scattered", v.scattered},
                         {"cheap_addresses", v.cheap_addresses},
                         {"row_tiles", v.row_tiles},
                         {"warps", v.warps},
                         {"stages", v.stages},
                         {"cluster", v.cluster}});
}

}  // namespace foveal::cuda
