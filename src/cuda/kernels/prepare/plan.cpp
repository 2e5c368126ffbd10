#include "cuda/kernels/prepare/plan.h"

#include <cstdint>

#include "cuda/alignment.h"
#include "cuda/limits.h"
#include "rules/cache_format.h"

namespace foveal::cuda {
namespace {

using rules::Problem;
using rules::RopeStyle;

bool rotates(const Problem& p) { return p.features.rope != RopeStyle::kNone; }

// Whether the first query is sure to stand at or before the first key, so that no token is ever skipped.
bool starts_at_first_key(const Problem& p) {
  if (p.top_left) return true;
  if (p.cache_lengths || p.q_lengths) return false;
  if (p.q_offsets) return p.kv_offsets.data == p.q_offsets.data && p.kv_offsets.stride == p.q_offsets.stride;
  return p.kv_rows <= p.q_rows;
}

// A tree's depths are checked on the way.
bool transforms_queries(const Problem& p) {
  return rotates(p) || p.inputs.q_bias.data || p.inputs.q_norm.data || p.features.logn || p.pattern.depths.data;
}

// Those of the call's own tensors that must be moved.
Range given_operands(const Problem& p, bool staging) {
  const bool cached = bool(p.cache_lengths);
  const bool queries = transforms_queries(p);
  const bool keys =
      cached ? p.new_k.data != nullptr : staging || rotates(p) || p.inputs.k_bias.data || p.inputs.k_norm.data;
  const bool values = cached ? p.new_v.data != nullptr : staging || p.inputs.v_bias.data || p.v_norm.data;
  return {queries ? kQ : keys ? kK : kV, values ? kV + 1 : keys ? kK + 1 : queries ? kQ + 1 : 0};
}

Range stored_operands(const Problem& p) { return {kK, (p.features.latent ? kK : kV) + 1}; }

// The most live keys that a cached sequence has beyond one for each of its queries.
int most_history(const Problem& p) {
  const rules::Features& f = p.features;
  const int sinks = f.sink_tokens ? p.pattern.sink_tokens : 0;
  int history = min(p.max_kv_len, sinks + most_earlier_keys(p));
  if (f.cyclic) history = min(history, sinks + p.cache.ring_size + (f.own_new_len ? p.cache.new_rows : 0));
  return history;
}

// See rules::first_staged_token.
TokenRows staged_rows(const Problem& p, int history) {
  if (!p.q_offsets) return {{}, min(history + p.max_q_len, p.max_kv_len)};
  const i64 rows = p.q_rows + i64{p.batch} * history;
  if (rows >= kMaxTokens) {
    core::refuse("this call copies up to ", history, " cached keys for each of ", p.batch,
                 " sequences, and a GPU takes fewer than 2^29 in all. Pass a tighter max_kv_len, or split the batch.");
  }
  return {p.q_offsets, static_cast<int>(rows)};
}

// Rows start at multiples of 16 bytes.
CopyLayout add_copy(PrepareStep& plan, const Problem& p, TokenRows tokens, int heads, int channels) {
  const i64 bytes = rules::bytes_of(p.features.element), head = round_up<i64>(channels * bytes, 16);
  check_workspace(double(tokens.in_batch(p.batch)) * heads * double(head));
  const i64 token = heads * head, batch = tokens.offsets ? 0 : tokens.rows * token;
  const CopyLayout layout{plan.workspace_bytes, {nullptr, batch, token, head, bytes}};
  plan.workspace_bytes += static_cast<std::size_t>(tokens.in_batch(p.batch) * token);
  return layout;
}

void lay_out_copies(PrepareStep& plan, const Problem& p, Range given) {
  const bool cached = bool(p.cache_lengths);
  const auto copies = [&](Operand operand) { return cached ? plan.staging : given.contains(operand); };
  const TokenRows keys = cached ? staged_rows(p, plan.staged_history) : TokenRows::of(p.features, p, kK);
  if (given.contains(kQ)) plan.q = add_copy(plan, p, TokenRows::of(p.features, p, kQ), p.heads, p.dim);
  if (copies(kK)) plan.k = add_copy(plan, p, keys, p.kv_heads, p.dim);
  if (copies(kV)) plan.v = p.features.latent ? *plan.k : add_copy(plan, p, keys, p.kv_heads, p.v_dim);
}

rules::View view_in(char* workspace, const std::optional<CopyLayout>& copy, rules::View otherwise = {}) {
  if (!copy) return otherwise;
  rules::View view = copy->strides;
  view.data = workspace ? workspace + copy->offset : nullptr;
  return view;
}

bool has_aligned_operands(const Problem& p, Range operands) {
  const auto aligned = [&](const rules::View& view) { return has_aligned_rows(view, 0, p.features.element); };
  const auto aligned_pools = [&](const rules::View& view) {
    if (p.features.stored == rules::Element::kNone) return aligned(view) && has_aligned_second_pool(p);
    return has_aligned_bytes(view, kWidePairs) && has_aligned_second_pool(p, kWidePairs);
  };
  return (!operands.contains(kQ) || aligned(p.q)) &&
         (!operands.contains(kK) || (aligned(p.new_k) && aligned_pools(p.k))) &&
         (!operands.contains(kV) || (aligned(p.new_v) && aligned_pools(p.v)));
}

// Only a staged copy depends on the band.
rules::Features features_of_pass(const rules::Features& f, bool staging) {
  using namespace rules;
  return Features::of<TypeFeatures, LengthFeatures, InputFeatures, CacheFeatures>(
      f, f, f, f, staging ? BandFeatures(f) : BandFeatures{});
}

PrepareLaunch launch_of(const Problem& p, bool staging, Range operands, i64 ctas) {
  return {.variant = {.features = features_of_pass(p.features, staging),
                      .pairs = has_wide_slices(p) && has_aligned_operands(p, operands) ? kWidePairs : 1,
                      .staging = staging,
                      .gathers = false},
          .launch = {.grid = {static_cast<u32>(ctas), static_cast<u32>(operands.size()), 1},
                     .threads = 32 * kPrepareWarps,
                     .shared_bytes = rules::CacheFormat::of(p.features).has_blocks() ? int{sizeof(BlockBuffers)} : 0},
          .operands = operands};
}

PrepareLaunch plan_given(const Problem& p, bool staging, Range operands) {
  i64 rows = 1;
  for (int operand = operands.begin; operand < operands.end; ++operand) {
    rows = max(rows, TokenRows::of(p.features, p, static_cast<Operand>(operand)).in_batch(p.batch));
  }
  return launch_of(p, staging, operands,
                   checked_count(double(ceil_div<i64>(rows, kPrepareWarps)), "groups of tokens to prepare"));
}

// One sequence of a large batch may be all that has work, so each gets enough CTAs to keep every SM busy.
PrepareLaunch plan_gather(const Problem& p, const GpuInfo& gpu, int history) {
  constexpr int kCtasPerSm = 4;
  const int useful = ceil_div(history + (p.new_k.data && !p.features.own_new_len ? 0 : p.max_q_len), kPrepareWarps);
  const int most = min(max(gpu.sms, kCtasPerSm * gpu.sms / p.batch), kMaxTokens / p.batch);
  PrepareLaunch gather = launch_of(p, true, stored_operands(p), i64{p.batch} * clamp(useful, 1, most));
  gather.variant.gathers = true;
  return gather;
}

}  // namespace

bool needs_staging(const Problem& p) {
  const rules::Features& f = p.features;
  return f.cyclic || f.beams || (f.shift && rotates(p)) || (f.sink_tokens && !starts_at_first_key(p));
}

double staged_cache_bytes(const Problem& p) {
  const double history = most_history(p);
  const double keys =
      p.q_offsets ? p.q_rows + p.batch * history : p.batch * min<double>(history + p.max_q_len, p.max_kv_len);
  return keys * p.kv_heads * (p.dim + (p.features.latent ? 0 : p.v_dim)) * rules::bytes_of(p.features.element);
}

bool has_wide_slices(const Problem& p) {
  constexpr int kChannels = 2 * kWidePairs;
  const rules::InputRules& inputs = p.inputs;
  const auto bias_fits = [&](const rules::View& bias) { return has_aligned_rows(bias, 0, p.features.element); };
  const auto norm_fits = [](const rules::View& norm) { return has_aligned_rows(norm, 0, rules::Element::kFloat32); };
  const auto entries_fit = [&](const rules::View& view) {
    const i64 bytes = rules::bytes_of(p.features.cos_and_sin),
              address = i64(reinterpret_cast<std::uintptr_t>(view.data));
    return !view.data || (view.channel == bytes && (address | view.batch | view.token) % (kWidePairs * bytes) == 0);
  };
  return entries_fit(p.rope_cos) && entries_fit(p.rope_sin) &&
         (p.dim | p.v_dim | p.rope_dim | p.rope.first_channel) % kChannels == 0 &&
         (reinterpret_cast<std::uintptr_t>(p.rope_table) | p.rope.table_stride * sizeof(float)) % 16 == 0 &&
         bias_fits(inputs.q_bias) && bias_fits(inputs.k_bias) && bias_fits(inputs.v_bias) && norm_fits(inputs.q_norm) &&
         norm_fits(inputs.k_norm) && norm_fits(p.v_norm);
}

PrepareStep plan_prepare(const Problem& p, const Target& target, Range q_lens, bool staging) {
  PrepareStep plan;
  if (p.features.input != rules::Element::kNone)
    return plan;  // the quantize pass skips tokens and checks depths itself
  plan.q_lens = q_lens;
  plan.appends = p.new_k.data != nullptr;
  plan.staging = staging;
  if (staging && p.cache_lengths) {
    plan.staged_history = most_history(p);
    plan.stored = plan_gather(p, target.gpu, plan.staged_history);
  }
  const Range operands = given_operands(p, staging);
  lay_out_copies(plan, p, operands);

  if (!operands.empty()) plan.given = plan_given(p, staging, operands);
  return plan;
}

PrepareStep plan_append(const Problem& p, Range q_lens) {
  PrepareStep plan;
  plan.q_lens = q_lens;
  plan.appends = true;
  plan.given = plan_given(p, false, stored_operands(p));
  return plan;
}

void PrepareStep::run(Runtime& runtime) const {
  const rules::Problem& problem = runtime.call;
  char* workspace = runtime.workspace;
  PrepareParams params{.problem = problem,
                       .q_lens = q_lens,
                       .copies = {view_in(workspace, q), view_in(workspace, k), view_in(workspace, v)},
                       .first_operand = 0};
  params.problem.cache.staged_history = staged_history;
  for (const std::optional<PrepareLaunch>& step : {stored, given}) {
    if (!step) continue;
    params.first_operand = step->operands.begin;
    runtime.launch(step->variant, step->launch, &params);
  }
  runtime.prepared = result(problem, workspace);
}

std::vector<KernelSource> PrepareStep::kernels() const {
  std::vector<KernelSource> all;
  for (const std::optional<PrepareLaunch>& step : {stored, given}) {
    if (step) all.push_back(source_of(step->variant));
  }
  return all;
}

// The new tokens and the LengthFeatures stay, since they decide which sequences have a fault.
Problem PrepareStep::result(const Problem& problem, char* workspace) const {
  Problem rest = problem;
  rest.q = view_in(workspace, q, problem.q);
  rest.k = view_in(workspace, k, problem.k);
  rest.v = view_in(workspace, v, problem.v);

  rules::Features& f = rest.features;
  static_cast<rules::InputFeatures&>(f) = {};
  if (!f.ragged) f.checked_tables = 0;  // the host has checked them
  if (staging) {
    f.staged = true;
    f.stored = rules::Element::kNone;
    f.paged = f.two_tables = f.two_pools = f.beams = false;
    rest.cache.staged_history = staged_history;
  }
  return rest;
}

std::string PrepareStep::describe() const {
  std::string steps;
  const auto add = [&](bool does, const char* step) {
    if (does) steps += core::join(steps.empty() ? "" : ", ", step);
  };
  const rules::Features f = given ? given->variant.features : rules::Features{};
  add(f.input_bias, "bias");
  add(f.norm, "norm");
  add(f.rope != RopeStyle::kNone, "RoPE");
  add(f.logn, "logn");
  add(appends, f.stored == rules::Element::kNone ? "append" : "quantising append");
  const bool widens = stored && stored->variant.features.stored != rules::Element::kNone;
  add(staging, widens ? "a dequantised copy of the live keys" : "a copy of the live keys");
  add(steps.empty(), "a check of the tree's depths");
  const auto is_wide = [](const std::optional<PrepareLaunch>& step) { return !step || step->variant.pairs > 1; };
  return core::join("prepare: ", steps,
                    is_wide(stored) && is_wide(given) ? "; with vector accesses" : "; an element at a time");
}

}  // namespace foveal::cuda
