#include "cuda/kernels/quantize/plan.h"

#include <cstdint>

#include "cuda/alignment.h"
#include "cuda/kernels/quantize/payoff.h"
#include "cuda/limits.h"

namespace foveal::cuda {
namespace {

using rules::Element;
using rules::Problem;

constexpr std::size_t kLineBytes = 128;  // of L2

// A sequence's tiles start at multiples of 128 keys, so one more may be needed where its live keys start elsewhere.
int most_key_tiles(const Problem& p) {
  const rules::Features& f = p.features;
  int history = p.max_kv_len;
  if (f.staged && p.cache_lengths) {
    history = p.cache.staged_history;
  } else if (!f.sink_tokens) {
    history = min(history, most_earlier_keys(p));
  }
  return max(min(ceil_div(p.max_kv_len, kQuantizedKeys), ceil_div(history + p.max_q_len, kQuantizedKeys) + 1), 1);
}

int pooled_tiles(const Problem& p) {
  return p.features.list == rules::ListOf::kSol ? ceil_div(p.list.width, kQuantizedKeys) : 0;
}

int checked_tiles(i64 count) { return checked_count(double(count), "tiles in 8 bits"); }

// As many slots for each sequence as the longest needs, unless packed ones are fewer.
TileSlots fewest_slots(const Problem& p, int most_tiles, TileSlots packed) {
  const i64 even = i64{p.batch} * most_tiles;
  const i64 by_offsets = (packed.rows + i64{p.batch} * packed.history) / kQuantizedKeys + i64{p.batch} * packed.each;
  if (!packed.offsets || even <= by_offsets) return {.each = most_tiles, .count = checked_tiles(even)};
  packed.count = checked_tiles(by_offsets);
  return packed;
}

TileSlots packed_key_slots(const Problem& p) {
  if (!p.cache_lengths) return {.offsets = p.kv_offsets, .rows = p.kv_rows, .each = 1};
  if (!p.features.staged) return {};
  return {.offsets = p.q_offsets, .rows = p.q_rows, .history = p.cache.staged_history, .each = 2};
}

// Enough to keep every SM reading, and no more, since each CTA of the second pass adds them all up.
int most_parts(const Problem& p, const QuantizeVariant& variant, const GpuInfo& gpu) {
  constexpr int kForAnyLengths = 12, kMost = 48;
  if (p.features.invariant || (p.features.ragged && p.batch > 1)) return kForAnyLengths;
  const i64 ctas_per_part = i64{2} * p.batch * p.kv_heads * variant.slices();
  return static_cast<int>(min<i64>(ceil_div<i64>(3 * gpu.sms / 2, ctas_per_part), kMost));
}

// Rows of 8 bits are read 8 bytes at a time.
bool has_aligned_inputs(const Problem& p) {
  const auto is_code = [](Element element) { return rules::bytes_of(element) == 1; };
  const auto aligned = [&](const rules::View& view, Element element) {
    return is_code(element) ? has_aligned_bytes(view, 8) : has_aligned_rows(view, 0, element);
  };
  const Element stored = p.features.stored_element();
  return (p.dim | p.v_dim) % 8 == 0 && aligned(p.q, p.features.given_element()) && aligned(p.k, stored) &&
         aligned(p.v, stored) && has_aligned_second_pool(p, is_code(stored) ? 8 : 16);
}

// Only a mask that is broadcast over the queries counts as key padding, and keeps keys out of the scales.
rules::Features features_of_pass(const Problem& p) {
  using namespace rules;
  const MaskFeatures padding{.mask = p.mask.token == 0 ? p.features.mask : Element::kNone,
                             .list = pooled_tiles(p) > 0 ? ListOf::kSol : ListOf::kNone};
  const Features& f = p.features;
  return Features::of<TypeFeatures, LengthFeatures, BandFeatures, CacheFeatures>(f, f, f, f, padding);
}

QuantizeVariant first_pass(QuantizeVariant variant) {
  variant.takes_statistics = true;
  return variant;
}

const char* name_of(Element element) {
  return element == Element::kInt8 ? "INT8" : element == Element::kE4M3 ? "E4M3" : "float16";
}

}  // namespace

Arithmetic Arithmetic::of(const rules::Features& features, const Target& target) {
  if (features.products == Element::kNone) return {Element::kNone, Element::kNone};
  return target.fp8 ? Arithmetic{features.products, Element::kE4M3} : Arithmetic{Element::kInt8, Element::kFloat16};
}

const char* quantize_unsupported(const Problem& p, const Target& target) {
  if (const char* why = p.products_must_pay ? why_8_bits_cost(p, target) : nullptr) return why;
  // The workspace has room for max_kv_len keys in every sequence, which in a server's batch can be far more than exist.
  constexpr double kModestBytes = 1 << 30;
  if (!p.features.paged || p.features.cyclic || p.features.invariant) return nullptr;
  const double keys = double{kQuantizedKeys} * most_key_tiles(p) * p.batch;
  const double pages = static_cast<double>(p.page_table.pages) + p.cache.second_pages;
  const bool excessive =
      keys > 2 * pages * p.page_table.page_size && keys * p.kv_heads * (p.dim + p.v_dim) > kModestBytes;
  return excessive ? "max_kv_len is so loose that the workspace would outgrow the cache" : nullptr;
}

QuantizeStep plan_quantize(const Problem& p, const Target& target, Range q_lens) {
  const Arithmetic arithmetic = Arithmetic::of(p.features, target);
  QuantizeStep plan{};
  plan.variant = {.features = features_of_pass(p),
                  .dim = p.dim,
                  .v_dim = p.v_dim,
                  .codes = arithmetic.codes,
                  .values = arithmetic.values,
                  .aligned = has_aligned_inputs(p),
                  .takes_statistics = false};
  const QuantizeVariant& variant = plan.variant;
  const int key_tiles = most_key_tiles(p), parts = most_parts(p, variant, target.gpu);
  plan.q_lens = q_lens;
  plan.query_slots =
      fewest_slots(p, ceil_div(p.max_q_len, kQuantizedKeys), {.offsets = p.q_offsets, .rows = p.q_rows, .each = 1});
  TileSlots packed_keys = packed_key_slots(p);
  packed_keys.each += pooled_tiles(p);
  plan.key_slots = fewest_slots(p, key_tiles + pooled_tiles(p), packed_keys);
  if (!variant.copies())
    plan.statistics = {nullptr, fewest_slots(p, min(parts, key_tiles), packed_key_slots(p)), parts};

  const i64 query_tiles = i64{plan.query_slots.count} * p.heads, tiles = i64{plan.key_slots.count} * p.kv_heads;
  const i64 all_parts = i64{2} * plan.statistics.slots.count * p.kv_heads;
  plan.statistics_ctas = checked_tiles(all_parts * variant.slices());
  plan.quantize_ctas = checked_tiles(query_tiles + 2 * tiles);

  const QuantizedSizes sizes = variant.sizes();
  const i64 scales = i64{p.batch} * p.kv_heads * sizes.value_scale_pitch();
  plan.keys_at = query_tiles * Quantized::kBlocksPerSlot * sizes.query_bytes();
  plan.values_at = plan.keys_at + tiles * sizes.key_pitch();
  plan.value_scales_at = plan.values_at + tiles * sizes.value_bytes();
  plan.statistics_at = plan.value_scales_at + scales * sizeof(float);
  plan.workspace_bytes = plan.statistics_at + all_parts * variant.part_pitch() * sizeof(float) + kLineBytes;
  return plan;
}

// A small batch splits its statistics into more parts, until there are a few for each SM.
std::size_t quantize_bound(const Problem& largest, const Target& target) {
  constexpr int kMostPartsPerSm = 4;
  if (largest.features.products == Element::kNone) return 0;
  const QuantizeStep step = plan_quantize(largest, target, kEveryLength);
  return step.workspace_bytes + sizeof(float) * step.variant.part_pitch() * kMostPartsPerSm * target.gpu.sms;
}

void QuantizeStep::run(Runtime& runtime) const {
  const rules::Problem& problem = runtime.prepared;
  char* start = runtime.workspace + -reinterpret_cast<std::uintptr_t>(runtime.workspace) % kLineBytes;
  QuantizeParams params{.problem = problem,
                        .q_lens = q_lens,
                        .quantized = {.sizes = variant.sizes(),
                                      .q = start,
                                      .k = start + keys_at,
                                      .v = start + values_at,
                                      .v_scales = reinterpret_cast<float*>(start + value_scales_at),
                                      .query_slots = query_slots,
                                      .key_slots = key_slots},
                        .statistics = statistics};
  params.statistics.data = reinterpret_cast<float*>(start + statistics_at);
  const auto launch = [&](const QuantizeVariant& pass, u32 ctas) {
    if (ctas == 0) return;
    runtime.launch(pass,
                   {.grid = {ctas, 1, 1}, .threads = QuantizeVariant::kThreads, .shared_bytes = pass.shared_bytes()},
                   &params);
  };
  launch(first_pass(variant), statistics_ctas);
  launch(variant, quantize_ctas);
  runtime.quantized = params.quantized;
}

std::vector<KernelSource> QuantizeStep::kernels() const {
  if (variant.copies()) return {source_of(variant)};
  return {source_of(first_pass(variant)), source_of(variant)};
}

std::string QuantizeStep::describe() const {
  const std::string steps = variant.copies()
                                ? "rearranges the codes of q, k and v"
                                : core::join("K's means and V's ranges, then q and k to ", name_of(variant.codes),
                                             " and v to ", name_of(variant.values));
  return core::join("quantize: ", steps, variant.aligned ? "; with vector accesses" : "; an element at a time");
}

}  // namespace foveal::cuda
