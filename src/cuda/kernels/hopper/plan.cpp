#include "cuda/kernels/hopper/plan.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <span>

#include "core/errors.h"
#include "cuda/alignment.h"
#include "cuda/kernels/block_list/plan.h"
#include "cuda/kernels/hopper/packed.h"
#include "cuda/kernels/prepare/plan.h"
#include "cuda/prefill_passes.h"

#include "rules/cache_format.h"

namespace foveal::cuda {
namespace {

// What ptx::wgmma_rs can produce.
constexpr std::array kValueWidths{16, 32, 40, 48, 64, 72, 80, 96, 112, 128, 160, 192, 224, 256};

// What a kernel needs registers for, beside the GEMMs and the softmax.
enum class Load { kPlain, kMask, kSlopes, kRules };

Load load_of(const HopperVariant& variant) {
  const rules::Features& f = variant.features;
  if (f.patterned() || f.symmetric || f.relative != rules::Element::kNone) return Load::kRules;
  if (f.alibi && !variant.backwards()) return Load::kSlopes;  // with a running row max
  return f.mask != rules::Element::kNone ? Load::kMask : Load::kPlain;
}

// A thread needs 3/4 keys + v_dim / 2 registers and about 30 more, and has 112, 160 or 232 of them with 4, 3 or 2
// warpgroups. More warpgroups hide more of the exponentials, which bound the small heads.
struct TileShape {
  Range v_dims;
  int warpgroups, keys, overlap;
  double rate;  // scores per unit of time on long inputs, relative to the others for its head sizes, on an H100
  Load load;    // the heaviest that its spare registers and shared memory allow
  bool softcap = false;  // the shape has that rate only with a softcap, whose tanh is more latency to hide
};

constexpr std::array kTileShapes{
    TileShape{.v_dims = {0, 41}, .warpgroups = 4, .keys = 80, .overlap = 6, .rate = 1.05, .load = Load::kPlain},
    TileShape{.v_dims = {0, 65}, .warpgroups = 3, .keys = 128, .overlap = 5, .rate = 1, .load = Load::kPlain},
    TileShape{.v_dims = {65, 73}, .warpgroups = 4, .keys = 64, .overlap = 6, .rate = 1.02, .load = Load::kPlain},
    TileShape{.v_dims = {0, 65}, .warpgroups = 4, .keys = 64, .overlap = 6, .rate = 1.02, .load = Load::kMask},
    TileShape{.v_dims = {0, 65}, .warpgroups = 3, .keys = 96, .overlap = 4, .rate = 0.92, .load = Load::kSlopes},
    TileShape{.v_dims = {73, 97}, .warpgroups = 3, .keys = 96, .overlap = 4, .rate = 1, .load = Load::kPlain},
    TileShape{.v_dims = {97, 129},
              .warpgroups = 3,
              .keys = 64,
              .overlap = 8,
              .rate = 0.92,
              .load = Load::kPlain,
              .softcap = true},
    TileShape{.v_dims = {0, 129}, .warpgroups = 2, .keys = 128, .overlap = 4, .rate = 0.86, .load = Load::kRules},
    TileShape{.v_dims = {65, 193}, .warpgroups = 2, .keys = 96, .overlap = 4, .rate = 0.83, .load = Load::kRules},
    TileShape{.v_dims = {193, 257}, .warpgroups = 2, .keys = 64, .overlap = 4, .rate = 0.75, .load = Load::kRules},
    TileShape{.v_dims = {0, 257}, .warpgroups = 2, .keys = 48, .overlap = 4, .rate = 0.6, .load = Load::kRules},
};

// In 8 bits a thread also keeps each tile's P V apart from O, so a launch takes at most 128 channels of V.
constexpr std::array kQuantizedValueWidths{32, 40, 64, 72, 88, 104, 128};
constexpr std::array kQuantizedListTileShapes{
    TileShape{
        .v_dims = {0, 129}, .warpgroups = 1, .keys = kQuantizedKeys, .overlap = 0, .rate = 1, .load = Load::kPlain},
    TileShape{
        .v_dims = {0, 129}, .warpgroups = 2, .keys = kQuantizedKeys, .overlap = 0, .rate = 1, .load = Load::kPlain},
};
constexpr std::array kQuantizedTileShapes{
    TileShape{
        .v_dims = {0, 129}, .warpgroups = 2, .keys = kQuantizedKeys, .overlap = 8, .rate = 1, .load = Load::kPlain},
    TileShape{
        .v_dims = {0, 129}, .warpgroups = 2, .keys = kQuantizedKeys, .overlap = 0, .rate = 0.8, .load = Load::kRules},
};

// With packed rows the host knows no lengths, so the first shape that suits is taken. A gathering warp looks up a key
// with each lane.
constexpr std::array kPackedTileShapes{
    TileShape{.v_dims = {0, 129}, .warpgroups = 1, .keys = 64, .overlap = 4, .rate = 1, .load = Load::kPlain},
    TileShape{.v_dims = {0, 65}, .warpgroups = 3, .keys = 128, .overlap = 5, .rate = 1, .load = Load::kPlain},
    TileShape{.v_dims = {97, 129},
              .warpgroups = 3,
              .keys = 64,
              .overlap = 8,
              .rate = 1,
              .load = Load::kPlain,
              .softcap = true},
    TileShape{.v_dims = {0, 129}, .warpgroups = 2, .keys = 128, .overlap = 4, .rate = 1, .load = Load::kRules},
    TileShape{.v_dims = {0, 193}, .warpgroups = 2, .keys = 96, .overlap = 4, .rate = 1, .load = Load::kRules},
    TileShape{.v_dims = {0, 257}, .warpgroups = 2, .keys = 64, .overlap = 4, .rate = 1, .load = Load::kRules},
    TileShape{.v_dims = {0, 257}, .warpgroups = 2, .keys = 48, .overlap = 4, .rate = 1, .load = Load::kRules},
};
constexpr std::array kWideTileShapes{
    TileShape{.v_dims = {0, 513}, .warpgroups = 3, .keys = 64, .overlap = 0, .rate = 1, .load = Load::kPlain},
    TileShape{.v_dims = {0, 513}, .warpgroups = 3, .keys = 32, .overlap = 0, .rate = 1, .load = Load::kPlain},
};
constexpr int kMostGatheredKeys = 96;

bool is_quantized(const rules::Problem& problem) { return problem.features.products != rules::Element::kNone; }
bool is_wide(const rules::Problem& problem) { return max(problem.dim, problem.v_dim) > kMostWarpgroupChannels; }

constexpr int kFewestBoxKeys = 8;  // one period of the swizzle

bool suits_tma(const rules::View& view, int channels, rules::Element element) {
  const auto in_range = [](i64 stride) { return stride >= 0 && stride < i64{1} << 40; };
  return has_aligned_rows(view, channels, element) && in_range(view.batch) && in_range(view.token) &&
         in_range(view.head);
}

// Whether a list's entries are whole TMA boxes, which the band cuts only at their end. What a mask hides may be NaN,
// unless it has been quantised, and that takes all keys of a call: too many for a cache.
bool lists_boxes(const rules::Problem& p) {
  constexpr int kFewestKeys = 16;
  const rules::Features& f = p.features;
  if (f.lists_slots() || f.left_bound || p.left_padding || is_wide(p)) return false;
  if (!is_quantized(p))
    return f.mask == rules::Element::kNone && (p.list.keys | (f.paged ? p.page_table.page_size : 0)) % kFewestKeys == 0;
  return !p.cache_lengths && p.v_dim <= kQuantizedValueWidths.back() && p.list.keys % kHalfKeys == 0 &&
         (p.list.rows % kQuantizedRows == 0 || p.list.rows >= p.max_q_len);
}

bool must_gather(const rules::Problem& p) {
  const rules::Features& f = p.features;
  if (is_quantized(p)) return f.listed() && !lists_boxes(p);
  return (f.listed() && !lists_boxes(p)) || f.stored != rules::Element::kNone ||
         (f.paged && p.page_table.page_size % kFewestBoxKeys != 0) || !suits_tma(p.k, p.dim, f.element) ||
         !suits_tma(p.v, p.v_dim, f.element) || !has_aligned_second_pool(p);
}

bool must_pack(const rules::Problem& p) { return must_gather(p) || is_wide(p) || p.features.listed(); }

// Planning on the device takes 3 to 4 microseconds, which a few waves of short work tiles cannot win back.
bool is_short(const rules::Problem& p) {
  constexpr int kMostKeys = 1024, kMostWorkTiles = 400;
  return p.max_kv_len <= kMostKeys && (most_tokens(p) / 128 + p.batch) * p.heads <= kMostWorkTiles;
}

bool packs(const rules::Problem& p) {
  return must_pack(p) || (p.features.ragged && !is_short(p) && !packing_unsupported(p, false));
}

std::span<const TileShape> tile_shapes(const rules::Problem& problem) {
  // A latent's codes hold a stage while they are upcast too, and the smaller tile leaves room for four stages.
  const bool has_codes = problem.features.latent && problem.features.stored != rules::Element::kNone;
  if (is_wide(problem)) return std::span(kWideTileShapes).subspan(has_codes);
  if (packs(problem))
    return is_quantized(problem) ? std::span<const TileShape>(kQuantizedListTileShapes) : kPackedTileShapes;
  return is_quantized(problem) ? std::span<const TileShape>(kQuantizedTileShapes) : kTileShapes;
}

int value_width(const rules::Problem& problem) {
  if (is_wide(problem)) return round_up(problem.v_dim, kMostWarpgroupChannels);
  if (!is_quantized(problem)) return *std::ranges::lower_bound(kValueWidths, problem.v_dim);
  return *std::ranges::lower_bound(kQuantizedValueWidths, min(problem.v_dim, kQuantizedValueWidths.back()));
}

constexpr int kKeysInFlight = 384;  // more stages than this needs gain nothing

bool fits(const HopperVariant& variant, const GpuInfo& gpu) {
  return variant.shared_bytes() <= gpu.shared_bytes_each(variant.ctas_per_sm());
}

// Spends shared memory where it gains the most first. The result may still not fit.
HopperVariant variant_for(const TileShape& shape, const rules::Problem& problem, const GpuInfo& gpu) {
  const bool gathers = must_gather(problem);
  HopperVariant variant{.features = problem.features,
                        .dim = round_up(problem.dim, is_quantized(problem) ? 32 : 16),
                        .v_dim = value_width(problem),
                        .warpgroups = shape.warpgroups,
                        .keys = shape.keys,
                        .q_slots = 1,
                        .stages = is_wide(problem) && !gathers ? 1 : 2,
                        .out_panels = 0,
                        .overlap = shape.overlap,
                        .long_sums = false,
                        .packed = packs(problem),
                        .gathers = gathers,
                        .key_mask = rules::Element::kNone};
  if (problem.features.listed()) std::swap(variant.key_mask, variant.features.mask);
  variant.long_sums = !variant.quantized() && most_visited_keys(problem) > variant.segment_tiles() * variant.keys;
  const auto raise = [&](int& count, int most) {
    const int least = count;
    for (count = max(most, least); count > least && !fits(variant, gpu);) --count;
  };
  if (variant.wide()) raise(variant.stages, variant.consumers_upcast() ? 4 : 2);
  raise(variant.q_slots, 2);
  raise(variant.stages, 3);
  if (problem.features.output == rules::Element::kNone && !variant.packed)
    raise(variant.out_panels, variant.v_panels());
  raise(variant.stages, kKeysInFlight / shape.keys);
  return variant;
}

// Visits each shape that suits the problem, whatever its lengths, with its variant.
template <class Visit>
void for_each_candidate(const rules::Problem& problem, const GpuInfo& gpu, Visit visit) {
  const int v_dim = value_width(problem);
  for (const TileShape& shape : tile_shapes(problem)) {
    if (!shape.v_dims.contains(v_dim) || (shape.softcap && !problem.features.softcap)) continue;
    const HopperVariant variant = variant_for(shape, problem, gpu);
    const bool suits = shape.load >= load_of(variant) && (!variant.gathers || variant.wide() ||
                                                          (shape.keys <= kMostGatheredKeys && shape.warpgroups == 2));
    const bool outgrows_lists = problem.features.listed() && !variant.wide() && shape.warpgroups > 2;
    const bool lacks_rows =
        shape.warpgroups == 1 && !(problem.features.listed() && rows_of_a_list(problem) <= kWarpgroupRows);
    if (!suits || outgrows_lists || lacks_rows || !fits(variant, gpu)) continue;
    visit(shape, variant);
    if (variant.packed) return;
  }
}

// Where keys may start inside a box, its size moves the tiles (see HopperVariant::key_tiles), and so the last bits.
int box_keys_of(const rules::Problem& problem, int tile_keys) {
  const rules::Features& f = problem.features;
  if (f.invariant && (f.left_bound || problem.left_padding)) return kFewestBoxKeys;
  if (is_quantized(problem) && f.listed()) return kHalfKeys;
  const int run = f.listed() ? std::gcd(problem.list.keys, tile_keys) : tile_keys;
  return f.paged ? std::gcd(problem.page_table.page_size, run) : run;
}

struct Extents {
  int pages, tokens, heads, channels;
};

TensorMaps maps_of(Gpu& gpu, const HopperVariant& variant, const rules::View& view, Extents extents, int box_rows) {
  constexpr u64 kOne = 1, kDigits = kOne << TensorMaps::kDigitBits;
  const std::array<u32, 4> box{kPanelChannels, u32(box_rows), 1, 1};
  const TensorMapLayout whole{
      .data = view.data,
      .sizes = {u64(extents.channels), u64(extents.tokens), u64(extents.heads), u64(extents.pages)},
      .strides = {u64(view.token), u64(view.head), u64(view.batch)},
      .box = box};
  const TensorMapLayout clipped{
      .data = view.data,
      .sizes = {u64(extents.channels), u64(box_rows), kDigits, kDigits},
      .strides = {u64(view.token), kOne << TensorMaps::kNearStrideBits, kOne << TensorMaps::kFarStrideBits},
      .box = box};
  return {gpu.encode(whole), variant.clips() ? gpu.encode(clipped) : TensorMap{}};
}

const int* word_of(Condition condition, const Runtime& runtime) {
  const rules::Indices& offsets = runtime.prepared.q_offsets;
  if (condition == Condition::kNone) return nullptr;
  if (condition == Condition::kHasQueries) return offsets.data + runtime.prepared.batch * offsets.stride;
  return condition == Condition::kByList ? &runtime.verdict->by_list : &runtime.verdict->by_map;
}

const char* arithmetic_of(const HopperVariant& variant) {
  if (variant.features.products == rules::Element::kInt8) return "INT8 QK, FP8 PV";
  if (variant.quantized()) return "FP8 QK, FP8 PV";
  return variant.fixed_max() ? "fixed row max" : "running row max";
}

constexpr double kMostDequantizedBytes = 512 << 20;

// Packed rows upcast a key once for each tile of rows that reads it, and a copy does so once, for one more launch.
bool rereads_keys(const rules::Problem& p) {
  constexpr int kFewestRows = 1024, kFewestQueryValues = 20'000 * 128;
  return !p.features.listed() && i64{p.max_q_len} * p.group >= kFewestRows &&
         most_tokens(p) * p.heads * p.dim >= kFewestQueryValues;
}

// Whether to copy the live keys to the workspace, so that TMA can read them.
//
// The prefill kernels round differently, so a batch-invariant call does this whatever it costs: otherwise the page size
// would pick the kernel. A quantised cache that packed rows cannot read, or would upcast many times, is dequantised if
// the copy is small enough. That size depends on the batch, so a batch-invariant call on such a cache always uses the
// portable kernel.
bool should_stage(const rules::Problem& problem, const Target& target) {
  const rules::Features& f = problem.features;
  const bool is_8_bit = f.stored != rules::Element::kNone;
  if (is_8_bit ? f.invariant || staged_cache_bytes(problem) > kMostDequantizedBytes : !f.invariant) return false;
  rules::Problem alone = problem;
  if (f.invariant) alone.batch = 1;
  const auto supported = [&](bool staging) {
    return !hopper_unsupported(after_passes(alone, target, staging), target);
  };
  return (!supported(false) || (is_8_bit && rereads_keys(problem))) && supported(true);
}

// No other kernel takes a key list in 8 bits.
rules::Problem with_list_products(const rules::Problem& problem, const Target& target) {
  if (problem.list_products == rules::Element::kNone || is_quantized(problem)) return problem;
  rules::Problem quantized = problem;
  quantized.features.products = problem.list_products;
  return hopper_unsupported(after_passes(quantized, target, false), target) ? problem : quantized;
}

Claim claim(const rules::Problem& problem, const Target& target) {
  const char* why = hopper_unsupported(after_passes(problem, target, should_stage(problem, target)), target);
  return why ? Claim::none(why) : Claim{};
}

// One launch balances a whole step. Decode stays faster while a sequence's rows fit one of its CTAs. It also reads
// 8-bit codes faster, which pays for its launch in a large batch.
bool takes_whole_call(const rules::Problem& problem, const Target& target) {
  if (problem.features.listed()) return false;  // decode takes all sequences or none
  const int rows_left_to_decode = is_wide(problem) ? 16 : 32;
  if (i64{problem.max_q_len} * problem.group <= rows_left_to_decode) return false;
  if (problem.features.stored != rules::Element::kNone && problem.batch >= 32) return false;
  if (!problem.features.ragged && !is_wide(problem)) return false;  // decode then takes all sequences or none
  const rules::Problem rest = after_passes(problem, target, should_stage(problem, target));
  return !rest.features.staged && !hopper_unsupported(rest, target) && packs(rest);
}

void add_steps(Plan& plan, const rules::Problem& problem, const Target& target, Range q_lens) {
  const rules::Problem rest =
      add_passes(plan, with_list_products(problem, target), target, q_lens, should_stage(problem, target));
  HopperStep step = plan_hopper(rest, target, q_lens);
  if (const auto listed = with_listed_blocks(rest, target.gpu);
      listed && lists_boxes(*listed) && !hopper_unsupported(*listed, target)) {
    HopperStep by_list = plan_hopper(*listed, target, q_lens);
    by_list.condition = Condition::kByList, step.condition = Condition::kByMap;
    plan.add(plan_block_list(rest, target.gpu));
    plan.add(by_list);
  }
  plan.add(step);
}

std::size_t bound(const rules::Problem& p, const Target& target) {
  constexpr int kMostRows = 4 * kWarpgroupRows;
  const rules::Features& f = p.features;
  if (!target.wgmma || f.element == rules::Element::kFloat32) return 0;
  const bool may_dequantize = f.stored != rules::Element::kNone && !f.invariant && !needs_staging(p);
  const auto copy = static_cast<std::size_t>(may_dequantize ? min(staged_cache_bytes(p), kMostDequantizedBytes) : 0);
  return passes_bound(p, target, f.invariant) + copy + block_list_bound(p) +
         split_kv_bytes(target.gpu.sms, kMostRows, is_wide(p) ? kValueWidths.back() : p.v_dim);
}

std::vector<KernelSource> candidates(const rules::Problem& problem, const Target& target) {
  std::vector<KernelSource> all;
  if (problem.features.invariant) return all;  // the tile shape then follows from the head size
  for_each_candidate(after_passes(with_list_products(problem, target), target, should_stage(problem, target)),
                     target.gpu,
                     [&](const TileShape&, const HopperVariant& variant) { all.push_back(source_of(variant)); });
  return all;
}

}  // namespace

const Family kHopperFamily{.name = "hopper",
                           .takes_all_or_none = true,
                           .claim = claim,
                           .add_steps = add_steps,
                           .workspace_bound = bound,
                           .candidates = candidates,
                           .takes_whole_call = takes_whole_call};

const char* hopper_unsupported(const rules::Problem& problem, const Target& target) {
  const rules::Element element = problem.features.element;
  if (!target.tma || !target.wgmma) return target.gpu.arch == 90 ? "cuda-portable is named" : "it needs sm_90";
  if (element == rules::Element::kFloat32) return "it takes float16 and bfloat16";
  if (problem.max_q_len == 0 || problem.max_kv_len == 0) return "there are no queries or no keys";
  const bool output_suits = problem.features.output == rules::Element::kNone
                                ? suits_tma(problem.out, problem.v_dim, element)
                                : has_aligned_output(problem);
  if (!output_suits || !(is_quantized(problem) || suits_tma(problem.q, problem.dim, element))) {
    return "rows must be contiguous and aligned to 16 bytes, and strides not negative";
  }
  if (must_pack(problem)) return packing_unsupported(problem, must_gather(problem));

  const double tiles =
      problem.q_offsets ? problem.batch + problem.q_rows / 128.0 : problem.batch * (problem.q_rows / 128.0 + 1);
  const double steps = tiles * problem.heads * (problem.features.ragged ? 1 : problem.max_kv_len / 48.0 + 2);
  return steps < 1 << 30 ? nullptr : "it counts its tiles in 32 bits";
}

HopperStep plan_hopper(const rules::Problem& problem, const Target& target, Range q_lens) {
  HopperStep plan;
  // Each half of L2 keeps its own copy of what the SMs beside it read.
  plan.cached_keys = static_cast<int>(target.gpu.l2_bytes / 2 / (i64{2} * (problem.dim + problem.v_dim)));

  double lowest_cost = std::numeric_limits<double>::infinity();
  for_each_candidate(problem, target.gpu, [&](const TileShape& shape, const HopperVariant& variant) {
    if (variant.packed) {
      plan.variant = variant;
      plan.packed = packed_rows_of(problem, variant, target.gpu);
      plan.ctas = packed_ctas(problem, variant, target.gpu);
      return;
    }
    const int most_ctas = min(target.gpu.sms, Counters::kArrivals / (4 * variant.warpgroups));
    const bool without_decode = q_lens.contains(0);
    const CostedSchedule costed =
        plan_schedule(variant, problem, most_ctas, variant.splits() && without_decode, plan.cached_keys);
    // A work tile's prologue and epilogue cost about as much as 128 more keys, and looking up a tile's pages as much
    // as 8.
    const double more_keys = 128.0 / costed.schedule.job_steps + (variant.boxed() ? 8 : 0);
    const double keys = static_cast<double>(costed.steps) * (variant.keys + more_keys);
    const double cost = (problem.features.invariant ? 1 : keys * variant.rows()) / shape.rate;
    if (cost < lowest_cost) {
      lowest_cost = cost;
      plan.variant = variant;
      plan.schedule = costed.schedule;
      plan.longest_first = costed.longest_first;
      plan.ctas =
          variant.dynamic() ? min(costed.schedule.items * costed.schedule.item_ctas, target.gpu.sms) : costed.ctas;
    }
  });

  const HopperVariant& variant = plan.variant;
  plan.q_lens = q_lens;
  plan.box_keys = box_keys_of(problem, variant.keys);
  plan.summary = plan_mask_summary(problem, variant.rows(), variant.keys);
  const std::size_t partial_bytes = std::size_t{16} * variant.partial_words() * variant.consumers();
  plan.workspace_bytes = plan.summary.workspace_bytes + (plan.schedule.splits() ? partial_bytes * 2 * plan.ctas : 0) +
                         std::size_t(plan.packed.partial_rows) * partial_row_bytes(variant.v_dim);
  return plan;
}

void HopperStep::run(Runtime& runtime) const {
  const rules::Problem& problem = runtime.prepared;
  const rules::Features& f = problem.features;
  const int pages = f.paged ? problem.page_table.pages : problem.batch;
  const int tokens = f.paged ? problem.page_table.page_size : f.staged ? kMaxTokens : problem.kv_rows;
  const auto maps = [&](bool wanted, const rules::View& view, Extents extents, int box_rows) {
    return wanted ? maps_of(runtime.gpu, variant, view, extents, box_rows) : TensorMaps{};
  };
  const bool maps_keys = !variant.quantized() && !variant.gathers;
  PersistentParams params{.q = maps(maps_keys && !variant.packed, problem.q,
                                    {problem.batch, problem.q_rows, problem.heads, problem.dim}, kWarpgroupRows),
                          .k = maps(maps_keys, problem.k, {pages, tokens, problem.kv_heads, problem.dim}, box_keys),
                          .v = maps(maps_keys && !variant.shares_tiles(), problem.v,
                                    {pages, tokens, problem.kv_heads, problem.v_dim}, box_keys),
                          .out = maps(variant.out_panels > 0, problem.out,
                                      {problem.batch, problem.q_rows, problem.heads, problem.v_dim}, kOutputBoxRows),
                          .problem = problem,
                          .q_lens = q_lens,
                          .box_keys = box_keys,
                          .schedule = schedule,
                          .cached_keys = cached_keys,
                          .summary = summary.run(runtime),
                          .quantized = runtime.quantized,
                          .first_channel = 0,
                          .partials = runtime.workspace + summary.workspace_bytes,
                          .counters = runtime.counters,
                          .beside_previous = beside_previous,
                          .runs_if = word_of(condition, runtime),
                          .packed = packed};
  if (maps_keys && f.list == rules::ListOf::kSol) {  // see PersistentParams::pooled
    params.q =
        maps(true, problem.sol.keys, {problem.batch, problem.list.width, problem.kv_heads, problem.dim}, box_keys);
    params.out =
        maps(true, problem.sol.values, {problem.batch, problem.list.width, problem.kv_heads, problem.v_dim}, box_keys);
  }
  const Launch launch{.grid = {static_cast<u32>(ctas), 1, 1},
                      .threads = variant.threads(),
                      .shared_bytes = variant.shared_bytes(),
                      .pdl = true};
  for (; params.first_channel < problem.v_dim; params.first_channel += variant.v_dim) {
    runtime.launch(variant, launch, &params);
  }
}

// CTAs of a dynamic schedule can start at any time. A mask's summary or 8-bit operands come from the launch before.
bool HopperStep::overlap_previous_step() {
  return beside_previous = variant.dynamic() && !variant.masked() && !variant.quantized();
}

std::string HopperStep::describe() const {
  if (variant.packed) {
    const char* source = variant.features.listed() ? " of a key list" : "";
    const char* loads = !variant.gathers                                   ? ""
                        : variant.features.stored == rules::Element::kNone ? ", gathered"
                                                                           : ", upcast in place";
    return core::join("hopper prefill: tiles of ", variant.rows(), " packed rows by ", variant.keys, " keys", source,
                      loads, ", planned on the device", packed.partial_rows > 0 ? " with split-KV" : "", ", on ", ctas,
                      " CTAs; ", arithmetic_of(variant));
  }
  const char* order = variant.dynamic() ? "dynamic schedule" : "static schedule";
  const char* parts = schedule.splits() ? " with split-KV" : longest_first ? ", longest first" : "";
  return core::join("hopper prefill: tiles of ", variant.rows(), " queries by ", variant.keys, " keys, ", order, parts,
                    ", on ", ctas, " CTAs; ", arithmetic_of(variant),
                    has_summary(variant.features) ? "; after a scan of the mask" : "");
}

}  // namespace foveal::cuda
