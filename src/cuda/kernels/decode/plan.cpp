// Plans decode from shapes alone, never from lengths. docs/reference/gpu.md has the measurements behind it.
#include "cuda/kernels/decode/plan.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "core/errors.h"
#include "cuda/alignment.h"
#include "cuda/kernels/prepare/plan.h"

#include "rules/key_list.h"

namespace foveal::cuda {
namespace {

constexpr int kMostHeads = 4096;  // keeps Divisor exact, and the row blocks within a grid
constexpr int kMostGridDepth = 65535;
constexpr int kMostTokens = 64, kMostRowTiles = 4;

// With features.invariant these two fix the order of every sum. CTAs are small, so that an SM overlaps the start and
// the end of one with the copies of others.
constexpr int kInvariantSplits = 8, kInvariantWarps = 4;

bool appends(const rules::Problem& p) { return p.new_k.data != nullptr; }

bool has_records(const rules::Problem& p) {
  return rules::CacheFormat::of(p.features).has_blocks() && p.features.stored != rules::Element::kNvfp4;
}

// A list names new keys by their slots, like any others. The prepare kernel appends those first, and records too.
bool appends_itself(const rules::Problem& p) { return appends(p) && !p.features.listed() && !has_records(p); }

const char* list_unsupported(const rules::Problem& p) {
  constexpr int kMostRowBlocks = 1 << 14;  // keeps Divisor exact
  const rules::Features& f = p.features;
  if (f.list == rules::ListOf::kSol || rules::has_terms(f) || f.shift || f.invariant)
    return "it takes a key list with no mask, pattern, bias, position shift or batch_invariant";
  if (p.list.heads < p.group || min(p.list.rows, p.max_q_len) > 1)
    return "it takes a key list for each token and KV head";
  const i64 row_blocks = i64{p.max_q_len} * p.kv_heads * ceil_div(p.group, kDecodeTileRows);
  if (row_blocks > kMostRowBlocks || i64{p.max_q_len} * p.group * p.group > 1 << 30)
    return "there are too many key lists";
  const bool is_uneven = p.q_offsets && 2 * i64{p.q_rows} < i64{p.batch} * p.max_q_len;
  return is_uneven && p.max_q_len > 1 ? "most of its CTAs would have no query" : nullptr;
}

const char* blocks_unsupported(const rules::Problem& p) {
  const rules::Features& f = p.features;
  if (has_records(p)) {
    const bool suits =
        f.element == rules::Element::kBFloat16 && p.v_dim > 256 && !f.shift && has_aligned_bytes(p.k, 16);
    return suits ? nullptr
                 : "it reads records only for bfloat16 queries, aligned to 16 bytes, and with no position shift";
  }
  if ((p.dim | p.v_dim) % kNvfp4UnitChannels != 0 || max(p.dim, p.v_dim) > 256 ||
      (f.shift && f.rope != rules::RopeStyle::kNone))
    return "it reads NVFP4 only at head sizes 64, 128, 192 and 256, and with no position shift";
  const bool aligned = has_aligned_bytes(p.k, 16) && has_aligned_bytes(p.v, 16) && has_aligned_bytes(p.k_blocks, 4) &&
                       has_aligned_bytes(p.v_blocks, 4);
  return aligned ? nullptr : "rows of NVFP4 must be aligned to 16 bytes, and their scales contiguous and aligned to 4";
}

bool is_scattered(const rules::Problem& p) {
  const rules::Features& f = p.features;
  const auto splits_tiles = [](int tokens) { return tokens % kDecodeTileKeys != 0; };
  if (f.sink_tokens || f.beams || f.listed() || has_records(p) || (f.paged && splits_tiles(p.page_table.page_size)))
    return true;
  return f.cyclic && (p.left_padding || splits_tiles(p.cache.ring_start | p.cache.ring_size));
}

// One warp could hold the accumulators of only 8 rows of a wide head.
int group_warps_of(const rules::Problem& p) {
  return p.v_dim > 256 && p.features.element != rules::Element::kFloat32 ? 4 : 1;
}

// A thread holds a quarter of its warp's channels for each row tile. Masks, biases, scattered keys, upcasting a
// wide head and the copies of a very wide V need registers too.
int most_row_tiles(const rules::Problem& p) {
  const rules::Features& f = p.features;
  if (f.element == rules::Element::kFloat32) return 1;  // without tensor cores, more rows share no work
  const bool upcasts_many = f.stored != rules::Element::kNone && max(p.dim, p.v_dim) > 128;
  const bool copies_many = p.v_dim > 256 && !f.latent;
  const int sums =
      f.mask != rules::Element::kNone || f.biased() || is_scattered(p) || upcasts_many || copies_many ? 96 : 128;

  return clamp(sums / (4 * ceil_div(p.v_dim, 16 * group_warps_of(p))), 1, kMostRowTiles);
}

// Gives a variant the best pipeline that fits. 8 warps of 2 stages beat 4 warps or 1 stage by 1-3%, and a deeper
// pipeline gains nothing once 150 KB are in flight. An 8-bit tile has half the bytes, so it takes more stages.
// NVFP4 is bound by the latency of its instructions, and 12 warps gain 12%.
std::optional<DecodeVariant> with_pipeline(DecodeVariant variant, int shared_bytes) {
  constexpr int kEnoughBytes = 150 * 1024;
  const bool invariant = variant.features.invariant;
  const int most_wide_stages = invariant || variant.group_warps > 1 ? 4 : variant.clustered ? 2 : 3;
  const int most_stages = variant.features.listed()     ? 4
                          : variant.cache().quantized() ? most_wide_stages + 2
                                                        : most_wide_stages;
  const bool is_small = variant.row_tiles * variant.v_dim <= 256 && variant.dim <= 256;  // in registers
  const int most_warps = variant.has_nvfp4() && is_small ? 12 : 8;
  for (int warps = invariant ? kInvariantWarps : most_warps;
       warps >= (invariant ? kInvariantWarps : variant.group_warps); warps = warps > 8 ? 8 : warps / 2) {
    for (int stages = most_stages; stages >= (warps >= 8 ? 2 : 1); --stages) {
      variant.warps = warps;
      variant.stages = stages;
      if (stages > 2 && variant.warp_groups() * stages * variant.tile_bytes() > kEnoughBytes) continue;
      if (variant.shared_bytes() <= shared_bytes) return variant;
    }
  }
  return std::nullopt;
}

bool has_cheap_addresses(rules::Problem p) {
  bool fit = true;
  for_each_stride(p, [&](i64 stride) { fit &= stride == static_cast<u32>(stride); });
  return fit && (!p.features.paged || p.page_table.page_shift >= 0);
}

// The variant that takes the most rows at once, if any fits.
std::optional<DecodeVariant> widest_variant(const rules::Problem& p, const Target& target, int tokens) {
  const bool reads_kv_lengths = !p.cache_lengths || p.features.own_new_len;
  DecodeVariant shape{.features = p.features,
                      .dim = p.dim,
                      .v_dim = p.v_dim,
                      .has_q_offsets = static_cast<bool>(p.q_offsets),
                      .has_q_lengths = static_cast<bool>(p.q_lengths),
                      .has_kv_offsets = reads_kv_lengths && p.kv_offsets,
                      .has_kv_lengths = reads_kv_lengths && p.kv_lengths,
                      .has_cache_lengths = static_cast<bool>(p.cache_lengths),
                      .has_left_padding = static_cast<bool>(p.left_padding),
                      .partial_rope = p.features.rope != rules::RopeStyle::kNone && p.rope_dim < p.dim,
                      .scattered = is_scattered(p),
                      .cheap_addresses = has_cheap_addresses(p),
                      .row_tiles = most_row_tiles(p),
                      .new_tiles = appends_itself(p) ? ceil_div(tokens, kDecodeTileKeys) : 0,
                      .warps = 0,
                      .group_warps = group_warps_of(p),
                      .stages = 0,
                      .splits = p.features.invariant ? kInvariantSplits : 1,
                      .clustered = p.features.invariant && target.largest_cluster >= kInvariantSplits,
                      .pdl = target.pdl,
                      .has_clusters = target.largest_cluster > 1,
                      .long_sums = false};
  shape.features.products = rules::Element::kNone;  // decode is bound by memory
  for (; shape.row_tiles > 0; --shape.row_tiles) {
    if (const auto variant = with_pipeline(shape, target.gpu.shared_bytes)) return variant;
  }
  return std::nullopt;
}

// How many tokens can be appended while other CTAs still read the cache.
int room_to_append(const rules::Problem& p) {
  return p.features.cyclic && appends(p) ? p.cache.ring_size - most_earlier_keys(p) : kMaxTokens;
}

int most_live_keys(const rules::Problem& p, int tokens) {
  if (p.features.listed()) return rules::most_places(p);
  const int reach = p.top_left && p.features.right_bound && !p.features.prefix ? p.reach_right : most_earlier_keys(p);
  const int stored = p.features.cyclic ? p.kv_rows : kMaxTokens;
  return min(p.max_kv_len, min(reach + p.pattern.sink_tokens, stored) + tokens);
}

// The sequences that stream-K divides together. Their steps must add up within an int.
int most_stream_k_sequences(const rules::Problem& p, const DecodeVariant& variant) {
  return min(variant.stream_k_sequences(), (1 << 30) / (most_live_keys(p, kMostTokens) / kDecodeTileKeys + 32));
}

// The most tokens that decode takes of a batch with longer sequences too: what two row tiles hold, since every sequence
// pays for the rows of the longest. A batch-invariant call has this limit in any batch, so it allows a short draft.
int tokens_in_a_mix(const rules::Problem& p) {
  if (p.features.invariant) return clamp(2 * kDecodeTileRows / p.group, 4, kDecodeTileKeys);
  return max(min(most_row_tiles(p), 2) * kDecodeTileRows / p.group, 1);
}

// Whether decode should take more than a tile of tokens. Prefill spends about as long on a query head as decode does on
// a row block, but leaves SMs idle in a small batch. Prefill is faster without a long history, and when most
// sequences may be single tokens, which a tree rules out.
bool takes_long_drafts(const rules::Problem& p, const Target& target) {
  constexpr int kShortHistory = 1024;
  const bool may_be_mixed = (p.q_offsets || p.q_lengths) && p.batch > 1 && !p.features.tree;
  if (!p.cache_lengths || may_be_mixed || p.max_q_len > kMostTokens) return false;
  const std::optional<DecodeVariant> widest = widest_variant(p, target, p.max_q_len);
  if (!widest || most_live_keys(p, p.max_q_len) <= kShortHistory) return false;
  const i64 all_row_blocks = i64{p.batch} * p.kv_heads * ceil_div(p.max_q_len * p.group, widest->rows());
  return all_row_blocks <= max<i64>(i64{p.batch} * p.heads, target.gpu.sms);
}

// A cluster for each sequence and row block needs no prefix sum and merges through shared memory, which saves 1.2 us.
// But clusters that fill more than half of the SMs do not all start at once, and long sequences need the other half.
// Clusters that reach the memory's rate suit any length, so a loose bound on the keys then costs nothing.
int cluster_size(const Target& target, i64 clusters, int steps, bool half_suffices) {
  constexpr int kSmallest = 4, kMostStepsPerCta = 16;
  const u32 room = min<i64>(target.gpu.sms / 2 / clusters, target.largest_cluster);
  const auto size = static_cast<int>(std::bit_floor(room));
  const bool reach_rate = half_suffices && size <= 8 && 100 * size * clusters >= 48 * target.gpu.sms;
  return size >= kSmallest && (reach_rate || steps <= size * kMostStepsPerCta) ? size : 1;
}

// Half of an H100's SMs read at 99% of its memory's rate, unless a tile needs more than the two products.
bool can_spare_sms(const DecodeVariant& v, int row_blocks) {
  const bool plain =
      !v.cache().quantized() && !v.shifts_keys() && !v.scattered && !v.features.logits && !v.features.patterned();
  return plain && v.group_warps == 1 && row_blocks * v.row_tiles <= 2;
}

// One CTA per SM, or up to 5% fewer if sequences of equal length are then never split: a split costs about 3 us.
int stream_k_ctas(int sms, int all_row_blocks, int sequences) {
  const int most = max(sms / all_row_blocks, 1);
  for (int ctas = most; 20 * ctas > 19 * most; --ctas) {
    if (sequences % ctas == 0) return ctas;
  }
  return most;
}

// Row blocks have the same steps only if each holds all the rows of its KV head.
bool pairs_heads(const DecodeVariant& variant, const rules::Problem& p, int row_blocks) {
  const bool adjacent = p.k.head == variant.cache().row_bytes(p.dim);
  return variant.may_pair_heads() && adjacent && row_blocks == 1 && p.kv_heads % 2 == 0;
}

// The depth of the pipeline changes no bit, so it follows the batch: deep while SMs have a CTA each, and else shallow
// enough for them to hold several.
DecodeVariant with_invariant_pipeline(const DecodeVariant& variant, const GpuInfo& gpu, i64 ctas, int keys) {
  constexpr int kShortKeys = 2048;
  for (int per_sm = ctas <= gpu.sms ? 1 : keys > kShortKeys ? 2 : 3; per_sm > 1; --per_sm) {
    if (const auto shallow = with_pipeline(variant, gpu.shared_bytes_each(per_sm))) return *shallow;
  }
  return with_pipeline(variant, gpu.shared_bytes).value();
}

DecodeVariant with_schedule(const DecodeVariant& variant, const Target& target, i64 all_row_blocks, bool half_suffices,
                            int keys) {
  if (variant.features.invariant)
    return with_invariant_pipeline(variant, target.gpu, all_row_blocks * variant.splits, keys);
  const DecodeVariant stream_k = with_pipeline(variant, target.gpu.shared_bytes).value();
  DecodeVariant fixed_splits = variant;
  const int steps = ceil_div(keys, 8 / variant.group_warps * kDecodeTileKeys);
  fixed_splits.splits = cluster_size(target, all_row_blocks, steps, half_suffices);
  fixed_splits.clustered = fixed_splits.splits > 1;
  return with_pipeline(fixed_splits, target.gpu.shared_bytes).value_or(stream_k);
}

// Splits that are no cluster merge in the workspace, where each needs a counter and room for its rows.
int sequences_per_launch(const DecodeVariant& variant, const GpuInfo& gpu, int all_row_blocks) {
  if (variant.clustered) return kMostGridDepth;
  return max(min(Counters::kArrivals, 16 * gpu.sms) / (variant.splits * all_row_blocks), 1);
}

// Each row block reads its list's keys again, while a tile of wgmma has 64 rows.
bool suits_lists(const rules::Problem& p, const Target& target) {
  return !target.wgmma || (group_warps_of(p) == 1 && p.group <= most_decode_rows(p));
}

// A cached batch of unequal lengths is divided between decode and prefill, since a server mixes prompts with single
// tokens. Any other batch gets one launch, unless batch invariance makes a sequence's kernel follow from its own
// length.
Claim claim(const rules::Problem& p, const Target& target) {
  if (const char* why = decode_unsupported(p, target)) return Claim::none(why);
  if (p.features.listed())
    return suits_lists(p, target) ? Claim{} : Claim::none("wgmma is faster on this list's heads");
  const int tokens = decode_tokens(p, target);
  if (p.max_q_len <= tokens) return {p.max_q_len + 1};
  const bool divides = (p.q_offsets || p.q_lengths) && (p.features.invariant || (p.cache_lengths && p.batch > 1));
  return divides ? Claim{tokens + 1} : Claim::none("the sequences have too many queries");
}

// Decode is bound by memory and prefill by the tensor cores, so they share the GPU well. Decode therefore launches
// just before the prefill kernel, after the prefill's passes.
void add_steps(Plan& plan, const rules::Problem& p, const Target& target, Range q_lens) {
  const bool alone = plan.steps.empty();
  plan.add(plan_decode(p, target, q_lens, !alone && plan.steps.back()->overlap_previous_step()));
  if (!alone) std::iter_swap(plan.steps.end() - 2, plan.steps.end() - 1);

  if (appends(p) && !appends_itself(p))
    plan.steps.insert(plan.steps.begin(), std::make_unique<PrepareStep>(plan_append(p, q_lens)));
  if (alone && (p.features.products != rules::Element::kNone || p.list_products != rules::Element::kNone)) {
    plan.omissions.push_back({"8-bit products", "with few queries 16-bit products are faster"});
  }
}

// Each chunk of sequences has at most a CTA for each SM, and each CTA that splits keys has a counter.
std::size_t bound(const rules::Problem& p, const Target& target) {
  constexpr int kSmallestChunk = 31;  // of most_stream_k_sequences
  const i64 chunks = p.features.invariant ? Counters::kArrivals : ceil_div(p.batch, kSmallestChunk);
  return split_kv_bytes(min<i64>(chunks * target.gpu.sms, Counters::kArrivals), kMostRowTiles * kDecodeTileRows,
                        p.v_dim);
}

}  // namespace

const Family kDecodeFamily{
    .name = "decode", .takes_all_or_none = false, .claim = claim, .add_steps = add_steps, .workspace_bound = bound};

const char* decode_unsupported(const rules::Problem& p, const Target& target) {
  const rules::Features& f = p.features;
  const auto aligned = [&](const rules::View& view, int channels) {
    return has_aligned_rows(view, channels, f.element);
  };
  if (const char* why = f.listed() ? list_unsupported(p) : nullptr) return why;
  if (f.cyclic && appends(p) && !appends_itself(p)) return "an append that comes first may overwrite keys of the ring";
  if (f.input != rules::Element::kNone) return "q, k and v are E4M3";
  if (const char* why = rules::CacheFormat::of(f).has_blocks() ? blocks_unsupported(p) : nullptr) return why;
  if (f.stored == rules::Element::kE5M2 && f.shift)
    return "it rotates codes before their scale, and E5M2's may overflow";
  if (f.stored != rules::Element::kNone && f.element == rules::Element::kFloat32)
    return "a quantised cache needs 16-bit queries";
  if (!has_wide_slices(p)) {
    return "head sizes and RoPE's must be multiples of 8, and tables, biases and norms aligned to 16 bytes";
  }
  if (!aligned(p.q, p.dim) || !aligned(p.new_k, p.dim) || !aligned(p.new_v, p.v_dim) || !has_aligned_output(p) ||
      !has_aligned_keys_and_values(p)) {
    return "rows must be contiguous and aligned to 16 bytes";
  }
  const bool rotates = f.rope != rules::RopeStyle::kNone;
  if (!p.cache_lengths &&
      (rotates || p.inputs.k_bias.data || p.inputs.v_bias.data || p.inputs.k_norm.data || p.v_norm.data)) {
    return "with no cache, every key must be transformed first";
  }
  if (f.own_new_len && appends(p)) return "the new keys are not the queries' own";
  if (room_to_append(p) < 1) return "the append may overwrite keys of the ring that the call sees";
  if (p.kv_rows == 0) return "there are no keys";
  if ((rotates && p.rope_positions == 0) || (f.logn && p.inputs.logn_positions == 0)) return "a table is empty";
  if (p.heads > kMostHeads) return "there are more than 4096 heads";

  const std::optional<DecodeVariant> widest = widest_variant(p, target, 1);
  if (!widest) return "a tile of these head sizes does not fit in shared memory";
  if (!f.invariant) {
    const i64 most_sequences = i64{kMostGridDepth} * most_stream_k_sequences(p, *widest);
    return p.batch <= most_sequences ? nullptr : "the batch is too large for one grid";
  }
  const int most_row_blocks = p.kv_heads * ceil_div(p.group * tokens_in_a_mix(p), kDecodeTileRows);
  return widest->clustered || most_row_blocks * widest->splits <= Counters::kArrivals ? nullptr
                                                                                      : "there are too many heads";
}

int most_decode_rows(const rules::Problem& p) { return most_row_tiles(p) * kDecodeTileRows; }

// A batch of short sequences with few keys is a prefill, which would leave most of decode's warps idle.
int decode_tokens(const rules::Problem& p, const Target& target) {
  constexpr int kFewKeys = 64;
  const auto wanted = [&] {
    if (p.features.invariant) return tokens_in_a_mix(p);
    if (p.max_q_len <= kDecodeTileKeys) return p.cache_lengths || p.max_kv_len > kFewKeys ? max(p.max_q_len, 1) : 1;
    return takes_long_drafts(p, target) ? p.max_q_len : tokens_in_a_mix(p);
  };
  return min(wanted(), room_to_append(p));
}

DecodeStep plan_decode(const rules::Problem& p, const Target& target, Range q_lens, bool beside_prefill) {
  const int tokens = max(min(q_lens.end - 1, p.max_q_len), 1);
  DecodeVariant variant = widest_variant(p, target, tokens).value();
  const int lists = p.features.listed() ? tokens : 1, row_tiles = ceil_div(tokens / lists * p.group, kDecodeTileRows);
  const int list_blocks = ceil_div(row_tiles, variant.row_tiles);
  const int row_blocks = lists * list_blocks, all_row_blocks = p.kv_heads * row_blocks;
  variant.row_tiles = ceil_div(row_tiles, list_blocks);
  // Sequences of unequal lengths would leave clusters idle, and with short rows an SM reads slower.
  const bool half_suffices = p.batch == 1 && p.dim + p.v_dim >= 256 && can_spare_sms(variant, row_blocks);
  variant = with_schedule(variant, target, i64{all_row_blocks} * p.batch, half_suffices, most_live_keys(p, tokens));
  // A split starts at the multiple of a tile below its first key.
  const int most_keys =
      p.features.listed()
          ? rules::most_places(p)
          : min(p.max_kv_len, p.features.left_bound ? most_live_keys(p, tokens) + kDecodeTileKeys : kMaxTokens);
  variant.long_sums = ceil_div(most_keys, variant.splits * variant.step_keys()) > variant.segment_steps();

  int width = variant.splits, depth = 0, chunk = 1;
  if (variant.splits > 1) {
    depth = min(p.batch, sequences_per_launch(variant, target.gpu, all_row_blocks));
  } else {
    depth = ceil_div(p.batch, most_stream_k_sequences(p, variant));
    if (lists > 1 && 2 * all_row_blocks > target.gpu.sms) depth = min(p.batch, kMostGridDepth);  // a CTA for each list
    chunk = ceil_div(p.batch, depth);
    const i64 counters = Counters::kArrivals / (i64{all_row_blocks} * depth);  // one for each CTA that may split keys
    const int all_sms = target.gpu.sms, about_half = min((all_sms + all_row_blocks) / 2, all_sms);
    const int sms = beside_prefill && can_spare_sms(variant, row_blocks) ? about_half : all_sms;
    width = static_cast<int>(clamp<i64>(counters, 1, stream_k_ctas(sms, all_row_blocks, chunk)));
  }
  const std::size_t partials = width > 1 && !variant.clustered ? std::size_t{2} * width * all_row_blocks * depth : 0;
  DecodeStep step;
  step.variant = variant;
  step.q_lens = q_lens;
  step.tokens = tokens;
  step.row_blocks = row_blocks;
  step.token_blocks = list_blocks;
  step.chunk = chunk;
  step.beside_prefill = beside_prefill;
  step.pairs_heads = pairs_heads(variant, p, row_blocks);
  step.launch = {.grid = {static_cast<u32>(width), static_cast<u32>(all_row_blocks), static_cast<u32>(depth)},
                 .threads = variant.threads(),
                 .shared_bytes = variant.shared_bytes(),
                 .cluster = step.pairs_heads ? 2 : variant.cluster(),
                 .cluster_axis = step.pairs_heads ? 1 : 0,
                 .pdl = variant.pdl};
  step.workspace_bytes = partials * variant.rows() * variant.partial_bytes();
  return step;
}

void DecodeStep::run(Runtime& runtime) const {
  const rules::Problem& problem = runtime.call;
  DecodeParams params{.q_lens = q_lens,
                      .tokens = tokens,
                      .row_blocks = row_blocks,
                      .token_blocks = token_blocks,
                      .by_group = Divisor::of(problem.group),
                      .by_row_blocks = Divisor::of(row_blocks),
                      .by_token_blocks = Divisor::of(token_blocks),
                      .chunk = chunk,
                      .first_sequence = 0,
                      .beside_prefill = beside_prefill,
                      .pairs_heads = pairs_heads,
                      .counters = runtime.counters,
                      .partials = runtime.workspace,
                      .problem = problem};
  const int sequences = static_cast<int>(launch.grid[2]) * chunk;  // all of them, unless features.invariant
  for (Launch part = launch; params.first_sequence < problem.batch; params.first_sequence += sequences) {
    part.grid[2] = min<u32>(part.grid[2], problem.batch - params.first_sequence);
    runtime.launch(variant, part, &params);
  }
}

std::string DecodeStep::describe() const {
  const DecodeVariant& v = variant;
  const std::string ctas = core::join(launch.grid[0], " CTAs");
  const std::string split = v.clustered          ? "keys split over clusters of " + ctas
                            : v.splits > 1       ? "each sequence split over " + ctas
                            : launch.grid[0] > 1 ? "stream-K over " + ctas
                                                 : "whole sequences";
  const std::string warp_groups =
      v.group_warps > 1 ? core::join(v.warp_groups(), " x ", v.group_warps) : core::join(v.warps);
  return core::join("decode: up to ", tokens, " tokens, ", row_blocks, " x ", v.rows(), " rows per KV head",
                    v.features.listed() ? " with a key list, " : ", ", split, ", ", warp_groups, " warps of ", v.stages,
                    " stages", pairs_heads ? ", heads in pairs" : "", beside_prefill ? ", beside the prefill" : "");
}

}  // namespace foveal::cuda
