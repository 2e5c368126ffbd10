// What the planners of prepare, portable prefill, the mask summary and the whole call choose. None of this needs a GPU.
#include <gtest/gtest.h>

#include "cuda/kernels/decode/plan.h"
#include "cuda/kernels/hopper/plan.h"
#include "cuda/kernels/portable/plan.h"
#include "cuda/kernels/prepare/plan.h"
#include "cuda/kernels/quantize/plan.h"
#include "gpus.h"
#include "problem_parts.h"

namespace foveal::cuda {
namespace {

using rules::Element;
using rules::Problem;

struct Shape {
  int batch = 3, tokens = 100, keys = 4096, kv_heads = 8, group = 4, dim = 128, v_dim = dim, page_size = 16;
  Element element = Element::kBFloat16;
};
constexpr std::size_t kQueryBytes = std::size_t{32} * 128 * 2, kKeyBytes = std::size_t{8} * 128 * 2;  // of a token

// A call's steps, by kind.
struct Steps {
  std::optional<PrepareStep> prepare;
  std::optional<DecodeStep> decode;
  std::optional<QuantizeStep> quantize;
  std::optional<HopperStep> hopper;
  std::optional<PortableStep> portable;
  std::size_t workspace_bytes = 0;
};

Steps steps_of(const Problem& p, const Target& target) {
  const Plan plan = plan_call(p, target);
  Steps steps;
  steps.workspace_bytes = plan.workspace_bytes();
  const auto find = [&]<class Kind>(std::optional<Kind>& found) {
    for (const auto& step : plan.steps) {
      if (const auto* match = dynamic_cast<const Kind*>(step.get())) found = *match;
    }
  };
  find(steps.prepare), find(steps.decode), find(steps.quantize), find(steps.hopper), find(steps.portable);
  return steps;
}

Problem uncached(const Shape& s = {}) {
  Problem p{};
  p.features.element = s.element, p.features.right_bound = true;
  p.batch = s.batch, p.heads = s.kv_heads * s.group, p.kv_heads = s.kv_heads, p.group = s.group;
  p.dim = s.dim, p.v_dim = s.v_dim;
  p.q = view(s.tokens, p.heads, s.dim, s.element), p.out = view(s.tokens, p.heads, s.v_dim, s.element);
  p.k = view(s.keys, s.kv_heads, s.dim, s.element), p.v = view(s.keys, s.kv_heads, s.v_dim, s.element);
  p.q_rows = p.max_q_len = s.tokens;
  p.kv_rows = p.max_kv_len = s.keys;
  p.reach_left = kMaxTokens;
  return p;
}

// Paged, with an append.
Problem cached(const Shape& s = {}) {
  Problem p = uncached(s);
  p.features.ragged = p.features.paged = true;
  p.new_k = view(s.tokens, s.kv_heads, s.dim, s.element), p.new_v = view(s.tokens, s.kv_heads, s.v_dim, s.element);
  p.cache_lengths = kIndices;
  p.page_table = pages_of(s.page_size);
  return p;
}

Problem packed(Problem p) {
  p.features.ragged = true;
  p.q_offsets = p.kv_offsets = kIndices;
  p.q_rows *= p.batch;
  if (!p.cache_lengths) p.kv_rows *= p.batch;
  return p;
}

Problem with_rope(Problem p) {
  p.features.rope = rules::RopeStyle::kGptj;
  p.rope_dim = p.dim, p.rope_positions = p.max_kv_len;
  return p;
}

Problem with_window(Problem p, int left, int sink_tokens = 0) {
  p.features.left_bound = true, p.features.sink_tokens = sink_tokens > 0;
  p.reach_left = left, p.pattern.sink_tokens = sink_tokens;
  return p;
}

Problem with_ring(Problem p) {
  p.features.cyclic = true;
  p.cache.ring_size = p.kv_rows, p.max_kv_len = kMaxTokens - 1;
  return p;
}

Problem with_bits(Problem p) {
  p.features.bits = rules::BitLayout::kRows;
  p.pattern.bit_words = ceil_div(p.max_kv_len, 32);
  p.pattern.bits = {.data = memory, .batch = 0, .token = i64{4} * p.pattern.bit_words, .head = 0, .channel = 4};
  return p;
}

Problem with(Problem p, bool rules::Features::*feature) {
  p.features.*feature = true;
  return p;
}

Problem invariant(const Problem& p) { return with(p, &rules::Features::invariant); }

PrepareStep prepare_for(const Problem& p) { return plan_prepare(p, kHopper, kEveryLength, needs_staging(p)); }

TEST(PreparePlan, HandsOnAContiguousQ) {
  Problem p = with_rope(cached());
  p.q.token *= 3;
  const PrepareStep plan = prepare_for(p);
  EXPECT_EQ(plan.workspace_bytes, 300 * kQueryBytes);
  const rules::View q = plan.result(p, memory + 16).q;
  EXPECT_EQ(q.data, memory + 16);
  EXPECT_EQ(q.token, kQueryBytes);
  EXPECT_EQ(q.batch, 100 * q.token);
}

TEST(PreparePlan, CopiesOnlyWhatChanges) {
  Problem read_only = cached(), value_bias = with(uncached(), &rules::Features::input_bias);
  read_only.new_k = read_only.new_v = {};
  value_bias.inputs.v_bias = view(0, 8, 128, Element::kBFloat16);
  EXPECT_TRUE(prepare_for(uncached()).empty());
  EXPECT_TRUE(prepare_for(read_only).empty());
  EXPECT_EQ(prepare_for(cached()).workspace_bytes, 0U);
  EXPECT_EQ(prepare_for(value_bias).workspace_bytes, kKeyBytes * 3 * 4096);
  EXPECT_EQ(prepare_for(with_rope(uncached())).workspace_bytes, 300 * kQueryBytes + kKeyBytes * 3 * 4096);
}

TEST(PreparePlan, LeavesThePlainVariantToADensePrefill) {
  const Problem p = with_rope(with(uncached(), &rules::Features::logn));
  EXPECT_EQ(prepare_for(p).result(p, nullptr).features, uncached().features);
}

TEST(PreparePlan, UsesVectorsOnlyWhereTheyAreAligned) {
  const auto pairs = [](const Problem& p) { return prepare_for(p).given.value().variant.pairs; };
  const Problem aligned = with_rope(cached());
  Problem partial = aligned, start = aligned, table = aligned, cache = aligned, pool = aligned, norm = aligned;
  partial.rope_dim = 20;
  start.rope_dim = 64, start.rope.first_channel = 3;
  table.rope_table = reinterpret_cast<const float*>(memory + 4);
  cache.v.head += 2;
  pool.features.two_pools = true, pool.cache.second_v = memory + 2;
  norm.inputs.k_norm = {.data = memory, .batch = 0, .token = 0, .head = 0, .channel = 8};
  EXPECT_EQ(pairs(aligned), kWidePairs);
  for (const Problem& p : {partial, start, table, cache, pool, norm}) EXPECT_EQ(pairs(p), 1);
}

TEST(PreparePlan, StagesOnlyKeysThatThePrefillCannotRead) {
  using rules::Features;
  for (const Problem& p : {with_rope(with_window(cached(), 255)), with(cached(), &Features::two_tables),
                           with(cached(), &Features::two_pools), with(cached(), &Features::shift),
                           with_window(uncached({.tokens = 4096}), 255, 4), with_window(packed(uncached()), 255, 4)}) {
    EXPECT_FALSE(needs_staging(p));
  }
  for (const Problem& p : {with_ring(cached()), with(cached(), &Features::beams), with_window(cached(), 255, 4),
                           with_rope(with(cached(), &Features::shift)), with_window(uncached(), 255, 4)}) {
    EXPECT_TRUE(needs_staging(p));
    const Features rest = prepare_for(p).result(p, nullptr).features;
    EXPECT_TRUE(rest.staged && !rest.paged && !rest.beams);
  }
}

TEST(PreparePlan, StagesNoMoreThanAWindowOrARingHolds) {
  const auto keys = [](const Problem& p) { return prepare_for(p).workspace_bytes / (2 * kKeyBytes); };
  EXPECT_EQ(keys(with_window(cached(), 255, 4)), 3U * (4 + 255 + 100));
  EXPECT_EQ(keys(with_window(packed(cached()), 255, 4)), 3U * (4 + 255 + 100));
  EXPECT_EQ(keys(with_ring(cached({.keys = 512}))), 3U * (512 + 100));
  EXPECT_EQ(keys(with(cached(), &rules::Features::beams)), 3U * 4096);
}

TEST(PreparePlan, StagesALatentCacheOnce) {
  Problem p = with_ring(with(cached({.kv_heads = 1, .dim = 576, .v_dim = 512}), &rules::Features::latent));
  p.new_v = {};
  const PrepareStep plan = prepare_for(p);
  EXPECT_EQ(plan.workspace_bytes, 3U * (4096 + 100) * 576 * 2);
  EXPECT_EQ(plan.result(p, memory).v.data, plan.result(p, memory).k.data);
}

void expect_a_fitting_tiling(const Problem& p, const Target& target) {
  const PortableVariant variant = plan_portable(p, target, kEveryLength).variant;
  ASSERT_GT(variant.ctas_per_sm, 0);
  EXPECT_LE(variant.shared_bytes(), target.gpu.shared_bytes);
  EXPECT_LE(variant.accumulators(), variant.most_accumulators());
  EXPECT_GE(variant.slices() * variant.slice_channels(), p.v_dim);
}

TEST(PortablePlan, HasATilingForEveryHeadSizeAndMask) {
  for (const Target& target : {kPortable, kConsumer}) {
    for (const Element element : {Element::kFloat16, Element::kFloat32}) {
      for (int dim = 1; dim <= kMaxHeadSize; dim += 5) {
        SCOPED_TRACE(dim);
        Problem p = uncached({.dim = dim, .element = element});
        expect_a_fitting_tiling(p, target);
        p.features.mask = Element::kFloat32, p.features.alibi = true;
        expect_a_fitting_tiling(with_bits(p), target);
      }
    }
  }
}

TEST(PortablePlan, StacksHeadsOnlyIfTheyShareTheirMasks) {
  const auto stacks = [](const Problem& p) { return plan_portable(p, kPortable, kEveryLength).variant.rows_are_heads; };
  const Problem few = with_bits(uncached({.tokens = 2}));
  Problem dense = few, bits = few, map = few, sparse = few;
  dense.mask.head = bits.pattern.bits.head = map.pattern.block_map.head = 64;
  sparse.pattern.head_step = 1;
  EXPECT_TRUE(stacks(few));
  for (const Problem& p : {dense, bits, map, sparse, uncached()}) EXPECT_FALSE(stacks(p));
}

TEST(PortablePlan, InvariantTilesFollowFromNoLength) {
  const auto variant = [](const Shape& s) {
    return plan_portable(invariant(cached(s)), kPortable, kEveryLength).variant;
  };
  EXPECT_EQ(variant({.batch = 1, .tokens = 1, .keys = 16}), variant({.batch = 500, .tokens = 4096}));
  EXPECT_EQ(variant({.tokens = 40, .page_size = 1}), variant({.tokens = 65, .page_size = 256}));
}

TEST(MaskSummaryPlan, HasAByteForEachTileThatEitherMaskTellsApart) {
  const auto tiles = [](const Problem& p) { return plan_mask_summary(p, 64, 128).grid.tiles; };
  Problem p = with_bits(uncached());
  EXPECT_EQ(tiles(uncached()), 0);
  EXPECT_EQ(tiles(p), 2 * 32);
  p.features.mask = Element::kBool;
  p.mask = {.data = memory, .batch = 4096, .token = 0, .head = 0, .channel = 1};
  EXPECT_EQ(tiles(p), 3 * 2 * 32);
  p.features.bits = rules::BitLayout::kNone, p.pattern.bits = {};
  EXPECT_EQ(tiles(p), 3 * 32);
  p.features.bits = rules::BitLayout::kFragments;
  EXPECT_EQ(tiles(p), 3 * 2 * 32);
  EXPECT_EQ(tiles(with_ring(p)), 0);
}

// A step that is too short for packed rows.
Problem short_step() { return packed(cached({.tokens = 100, .keys = 512})); }

TEST(CallPlan, PackedRowsTakeAWholeStep) {
  const Steps plan = steps_of(packed(cached()), kHopper);
  EXPECT_FALSE(plan.decode);
  EXPECT_TRUE(plan.hopper.value().variant.packed && plan.hopper->q_lens.contains(0));
}

TEST(CallPlan, SharesOnlyAMixedCachedBatchWithDecode) {
  const Steps mixed = steps_of(short_step(), kHopper);
  EXPECT_EQ(mixed.decode.value().q_lens.begin, 0);
  EXPECT_EQ(mixed.decode.value().q_lens.end, mixed.hopper.value().q_lens.begin);
  EXPECT_EQ(mixed.decode.value().q_lens.end, mixed.prepare.value().q_lens.begin);
  EXPECT_FALSE(steps_of(cached(), kHopper).decode);
  EXPECT_FALSE(steps_of(packed(uncached()), kHopper).decode);
  EXPECT_FALSE(steps_of(cached({.tokens = 1}), kHopper).prepare);
}

TEST(CallPlan, HopperRunsBesideDecodeIfNoLaunchLiesBetween) {
  Problem p = with_rope(short_step());
  const Steps plan = steps_of(p, kHopper);
  EXPECT_TRUE(plan.decode.value().beside_prefill && plan.hopper.value().beside_previous);
  EXPECT_GE(plan.workspace_bytes, plan.decode.value().workspace_bytes + plan.prepare.value().workspace_bytes);
  EXPECT_FALSE(steps_of(cached(), kHopper).hopper.value().beside_previous);

  p.features.products = rules::Element::kInt8;
  EXPECT_FALSE(steps_of(p, kHopper).hopper.value().beside_previous);
  p.features.products = rules::Element::kNone;
  p.features.mask = rules::Element::kBool;
  EXPECT_FALSE(steps_of(p, kHopper).hopper.value().beside_previous);
}

TEST(CallPlan, LaunchesDecodeBetweenThePassesAndThePrefill) {
  std::string names;
  for (const KernelSource& source : plan_call(with_rope(short_step()), kHopper).kernels()) names += source.name + " ";
  EXPECT_EQ(names, "foveal_prepare foveal_decode foveal_hopper ");
}

TEST(CallPlan, PassesShareAVariantAmongScoresAndMasks) {
  Problem plain = with_rope(cached());
  plain.features.products = Element::kInt8;
  Problem scored = with_bits(plain);
  scored.features.logits = scored.features.alibi = scored.features.symmetric = scored.features.softcap = true;
  EXPECT_EQ(prepare_for(scored).given.value().variant, prepare_for(plain).given.value().variant);
  EXPECT_EQ(steps_of(scored, kHopper).quantize.value().variant, steps_of(plain, kHopper).quantize.value().variant);
}

TEST(CallPlan, PrefillTakesWhatDecodeRefuses) {
  const Steps plan = steps_of(with_ring(with_rope(cached({.tokens = 1, .dim = 38}))), kHopper);
  EXPECT_FALSE(plan.decode);
  EXPECT_TRUE(plan.prepare.value().staging);
  EXPECT_TRUE(plan.portable.value().q_lens.contains(0));
}

TEST(CallPlan, AnInvariantFamilyFollowsFromASequencesOwnLength) {
  const auto decodes = [](const Problem& p, int q_len) {
    const Steps plan = steps_of(invariant(p), kHopper);
    return plan.decode && plan.decode->q_lens.contains(q_len);
  };
  for (const auto make : {uncached, cached}) {
    for (int q_len = 1; q_len <= 20; ++q_len) {
      const bool alone = decodes(make({.batch = 1, .tokens = q_len, .keys = 32}), q_len);
      EXPECT_EQ(decodes(packed(make({.batch = 1, .tokens = 500})), q_len), alone) << q_len;
      EXPECT_EQ(decodes(packed(make({.batch = 64, .tokens = 20, .page_size = 3})), q_len), alone) << q_len;
    }
  }
}

TEST(CallPlan, AnInvariantCallStagesPagesThatHopperCannotRead) {
  const Problem odd_pages = cached({.page_size = 3});
  EXPECT_TRUE(steps_of(odd_pages, kHopper).hopper.value().variant.gathers);
  EXPECT_FALSE(steps_of(invariant(odd_pages), kHopper).hopper.value().variant.gathers);
  EXPECT_FALSE(steps_of(invariant(odd_pages), kPortable).prepare.value().staging);
  EXPECT_FALSE(steps_of(invariant(cached()), kHopper).prepare.value().staging);
  const Problem too_large_to_stage = packed(cached({.batch = 8192, .keys = 1 << 17}));
  EXPECT_FALSE(steps_of(invariant(too_large_to_stage), kConsumer).prepare.value().staging);
}

Problem with_codes(Problem p) {
  p.features.stored = Element::kE4M3;
  p.k = p.v = view(p.page_table.page_size, p.kv_heads, p.dim, Element::kE4M3);
  return p;
}

TEST(CallPlan, DequantisesACacheForManyRowsIfTheCopyIsSmall) {
  const Problem p = with_codes(cached({.tokens = 1024}));
  const Steps plan = steps_of(p, kHopper);
  EXPECT_TRUE(plan.hopper);
  EXPECT_EQ(plan.prepare.value().workspace_bytes, 2 * kKeyBytes * 3 * 4096);
  EXPECT_EQ(staged_cache_bytes(p), 2.0 * kKeyBytes * 3 * 4096);
  EXPECT_TRUE(steps_of(with_window(with_codes(packed(cached({.batch = 256, .keys = 32768}))), 255), kHopper).hopper);
}

TEST(CallPlan, ReadsAnEightBitCacheInPlaceOtherwise) {
  const Problem server = with_codes(packed(cached({.batch = 256, .keys = 32768})));
  for (const Steps& plan : {steps_of(server, kHopper), steps_of(with_codes(cached()), kHopper)}) {
    EXPECT_EQ(plan.prepare.value().workspace_bytes, 0U);
    EXPECT_TRUE(plan.hopper.value().variant.gathers);
  }
  EXPECT_TRUE(steps_of(server, kHopper).decode);
  for (const Steps& plan :
       {steps_of(with_codes(cached()), kConsumer), steps_of(invariant(with_codes(cached())), kHopper)}) {
    EXPECT_EQ(plan.prepare.value().workspace_bytes, 0U);
    EXPECT_TRUE(plan.portable.value().variant.dequantizes() && plan.portable->variant.aligned_inputs);
  }
}

TEST(CallPlan, OnlyTheSummaryGrowsFasterThanTheLengths) {
  const auto bytes = [](int length, const Target& target) {
    Problem p = with_bits(with_rope(with(cached({.tokens = length, .keys = length}), &rules::Features::beams)));
    p.features.alibi = p.features.block_map = p.features.tree = true;
    const Steps plan = steps_of(p, target);
    const MaskSummaryPlan summary = plan.hopper ? plan.hopper->summary : plan.portable.value().summary;
    EXPECT_LE(summary.workspace_bytes, std::size_t{1} * length * length / 2048);
    return plan.workspace_bytes - summary.workspace_bytes;
  };
  for (const Target& target : {kHopper, kConsumer}) EXPECT_LE(bytes(1 << 17, target), 16 * bytes(1 << 13, target));
}

Problem in_8_bits(Problem p, Element products = Element::kInt8) {
  p.features.products = products;
  return p;
}

QuantizeStep quantize_for(const Problem& p, const Target& target = kHopper) {
  return steps_of(in_8_bits(p), target).quantize.value();
}

TEST(QuantizePlan, SaysWhichArithmeticAGpuGets) {
  const GpuInfo ampere{.name = "RTX 3060", .arch = 86, .sms = 28, .shared_bytes = 99 * 1024, .l2_bytes = 3 << 20};
  const auto says = [](const Problem& p, const Target& target, const char* words) {
    return plan_call(p, target).describe().find(words) != std::string::npos;
  };
  const Problem int8 = in_8_bits(uncached()), fp8 = in_8_bits(uncached(), Element::kE4M3);
  for (const Target& target : {kHopper, kPortable, kConsumer}) {
    EXPECT_TRUE(says(int8, target, "INT8 QK, FP8 PV"));
    EXPECT_TRUE(says(fp8, target, "FP8 QK, FP8 PV"));
  }
  EXPECT_TRUE(says(int8, {ampere, false}, "INT8 QK, float16 PV"));
  EXPECT_TRUE(says(fp8, {ampere, false}, "INT8 QK, float16 PV"));
  EXPECT_TRUE(says(in_8_bits(cached({.tokens = 1})), kHopper, "not 8-bit products: with few queries"));
}

bool pays(Problem p, const Target& target = kHopper) {
  p.products_must_pay = true;
  return steps_of(in_8_bits(p), target).quantize.has_value();
}

Problem unmasked(const Shape& shape) {
  Problem p = uncached(shape);
  p.features.right_bound = false, p.reach_right = kMaxTokens;
  return p;
}

// The rows of docs/eight-bit.md.
TEST(QuantizePlan, KeepsSixteenBitsWhereTheyWereMeasuredToBeFaster) {
  for (const int tokens : {1024, 2048, 4096, 8192, 16384, 32760}) {
    EXPECT_EQ(pays(unmasked({.batch = 1, .tokens = tokens, .keys = tokens, .kv_heads = 10, .group = 1})),
              tokens > 4096);
  }
  EXPECT_FALSE(pays(uncached({.batch = 1, .tokens = 2048, .keys = 2048})));
  EXPECT_TRUE(pays(uncached({.batch = 1, .tokens = 8192, .keys = 8192})));
  EXPECT_FALSE(pays(unmasked({.batch = 1, .tokens = 32760, .keys = 512, .kv_heads = 12, .group = 1})));
  for (const int dim : {40, 64, 256}) EXPECT_FALSE(pays(unmasked({.tokens = 4096, .dim = dim})));
}

TEST(QuantizePlan, CountsOnlyOnKeysThatTheQueriesAreSureToSee) {
  const Shape prompt{.batch = 1, .tokens = 16384, .keys = 1 << 17};
  EXPECT_TRUE(pays(cached(prompt)));
  EXPECT_FALSE(pays(cached({.tokens = 1024, .keys = 1 << 17})));
  EXPECT_FALSE(pays(with_window(uncached(prompt), 1024)));
  EXPECT_FALSE(pays(invariant(uncached(prompt))));

  Problem loose = packed(uncached({.batch = 64, .tokens = 512, .keys = 512}));
  loose.max_q_len = loose.max_kv_len = loose.q_rows;
  EXPECT_FALSE(pays(loose));
  EXPECT_TRUE(pays(packed(uncached({.tokens = 16384, .keys = 16384}))));

  Problem masked = unmasked(prompt);
  masked.features.mask = Element::kBool;
  EXPECT_FALSE(pays(masked));
  EXPECT_TRUE(pays(masked, kConsumer));
}

TEST(QuantizePlan, E4M3InputsNeedNoStatisticsAndAvoidDecode) {
  Problem p = in_8_bits(uncached({.tokens = 1}), Element::kE4M3);
  p.features.input = Element::kE4M3;
  const Steps plan = steps_of(p, kHopper);
  EXPECT_FALSE(plan.decode);
  EXPECT_EQ(plan.quantize.value().statistics_ctas, 0U);
}

TEST(QuantizePlan, TakesAboutAByteForEachLiveElement) {
  const auto expect_about = [](const Problem& p, double queries, double keys) {
    const double bytes = queries * kQueryBytes / 2 + keys * kKeyBytes;
    EXPECT_NEAR(static_cast<double>(quantize_for(p).workspace_bytes), 1.1 * bytes, 0.1 * bytes);
  };
  expect_about(uncached({.tokens = 4096}), 3 * 4096, 3 * 4096);

  Problem loose = packed(uncached({.batch = 50, .tokens = 4096}));
  loose.max_q_len = loose.max_kv_len = loose.q_rows;
  expect_about(loose, 50 * 4096, 50 * 4096);

  const Problem windowed = with_window(cached({.tokens = 2048, .keys = 1 << 17}), 4096);
  expect_about(windowed, 3 * 2048, 3 * (2048 + 4096));
  expect_about(packed(with_ring(windowed)), 3 * 2048, 3 * (2048 + 4096));
}

TEST(QuantizePlan, GivesWayWhereALooseBoundWouldOutgrowTheCache) {
  Problem p = in_8_bits(cached({.batch = 256, .keys = 1 << 17}));
  p.page_table.pages = 1 << 15;
  EXPECT_FALSE(steps_of(p, kHopper).quantize);
  EXPECT_EQ(steps_of(p, kHopper).hopper.value().variant.features.products, Element::kNone);
  EXPECT_TRUE(steps_of(invariant(p), kHopper).quantize);
  p.max_kv_len = 2048;
  EXPECT_TRUE(steps_of(p, kHopper).quantize);
}

TEST(QuantizePlan, StatisticsFillTheGpuUnlessTheirOrderIsFixed) {
  const Problem few = uncached({.batch = 1, .keys = 1 << 14, .kv_heads = 3}), many = uncached({.batch = 64});
  EXPECT_GE(quantize_for(few).statistics_ctas, 132U);
  EXPECT_EQ(quantize_for(many).statistics.most_parts, 1);
  EXPECT_EQ(quantize_for(invariant(few)).statistics.most_parts, quantize_for(invariant(many)).statistics.most_parts);
}

TEST(QuantizePlan, EveryHeadSizeFitsTheSmallestGpu) {
  for (const int arch : {86, 89}) {
    GpuInfo gpu = kSmall;
    gpu.arch = arch;
    for (int i = 0; i < 72 * 72; ++i) {
      Problem p = in_8_bits(uncached({.dim = 8 + i / 72 * 8, .v_dim = 8 + i % 72 * 8}));
      p.features.mask = Element::kFloat32;
      const Steps plan = steps_of(p, Target::portable(gpu));
      ASSERT_GT(plan.portable.value().variant.ctas_per_sm, 0) << p.dim << ", " << p.v_dim;
      ASSERT_LE(plan.quantize.value().variant.shared_bytes(), gpu.shared_bytes);
    }
  }
}

}  // namespace
}  // namespace foveal::cuda
