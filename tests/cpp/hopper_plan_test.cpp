// What the planner of Hopper prefill chooses. None of this needs a GPU.
#include <gtest/gtest.h>

#include "cuda/kernels/hopper/plan.h"
#include "gpus.h"

namespace foveal::cuda {
namespace {

using namespace rules;

struct Shape {
  int batch = 1, tokens = 4096, keys = tokens, heads = 16, dim = 128, v_dim = dim;
};

Problem problem_of(const Shape& s, rules::Features features = {}) {
  Problem p{};
  p.features = features;
  p.features.element = Element::kBFloat16;
  p.batch = s.batch, p.heads = p.kv_heads = s.heads, p.group = 1, p.dim = s.dim, p.v_dim = s.v_dim;
  p.q = p.k = p.v = p.out = {.data = nullptr, .batch = 1 << 30, .token = 1 << 14, .head = 512, .channel = 2};
  p.q_rows = p.max_q_len = s.tokens;
  p.kv_rows = p.max_kv_len = s.keys;
  return p;
}

HopperStep plan_of(const Problem& p) { return plan_hopper(p, kHopper, kEveryLength); }

TEST(HopperPlan, FitsEveryHeadSizeWithEveryKindOfRule) {
  const rules::Features kinds[] = {
      {},
      Features::of(MaskFeatures{.mask = Element::kBool}),
      Features::of(LengthFeatures{.tree = true}, MaskFeatures{.mask = Element::kFloat32},
                   ScoreFeatures{.logits = true}),
      Features::of(ScoreFeatures{.logits = true, .alibi = true}),
      Features::of(BandFeatures{.right_bound = true}, ScoreFeatures{.logits = true, .alibi = true}),
      Features::of(ArithmeticFeatures{.products = Element::kInt8}),
      Features::of(MaskFeatures{.mask = Element::kFloat32}, ScoreFeatures{.logits = true},
                   ArithmeticFeatures{.products = Element::kE4M3})};
  for (const rules::Features& features : kinds) {
    for (int dim = 8; dim <= 256; dim += 8) {
      for (int v_dim = 8; v_dim <= 256; v_dim += 8) {
        const Problem p = problem_of({.tokens = 300, .dim = dim, .v_dim = v_dim}, features);
        const HopperVariant variant = plan_of(p).variant;
        ASSERT_GE(variant.dim, dim);
        ASSERT_GE(variant.v_dim, variant.quantized() ? min(v_dim, 128) : v_dim);
        ASSERT_LE(variant.shared_bytes(), kH100.shared_bytes) << dim << " " << v_dim;
      }
    }
  }
}

TEST(HopperPlan, SplitsOnlyWhereWavesAreLeftEmpty) {
  EXPECT_EQ(plan_of(problem_of({.tokens = 128 * 33})).schedule.split_jobs, 0);  // four whole waves

  const HopperStep ragged_wave = plan_of(problem_of({.heads = 10}));  // 320 items
  EXPECT_EQ(ragged_wave.schedule.split_jobs, 320 - 132);
  EXPECT_EQ(ragged_wave.ctas, 132);

  const HopperStep few_items = plan_of(problem_of({.tokens = 128, .keys = 65536, .heads = 4}));
  EXPECT_EQ(few_items.ctas, 4 * 8);  // one warp merges at most 8 parts
}

Problem ragged(const Shape& shape) { return problem_of(shape, Features::of(LengthFeatures{.ragged = true})); }

TEST(HopperPlan, PacksRaggedRowsUnlessTheWorkIsShort) {
  EXPECT_TRUE(plan_of(ragged({.tokens = 30, .keys = 9000})).variant.packed);
  EXPECT_TRUE(plan_of(ragged({.batch = 200, .tokens = 30})).variant.packed);
  EXPECT_FALSE(plan_of(ragged({.batch = 2, .tokens = 300})).variant.packed);
  EXPECT_FALSE(plan_of(ragged({.batch = 1025, .tokens = 30})).variant.packed);
  EXPECT_FALSE(plan_of(problem_of({})).variant.packed);
}

TEST(HopperPlan, PackedRowsFitEveryHeadSizeAndLoader) {
  for (int dim = 16; dim <= 512; dim += 16) {
    for (const Element stored : {Element::kNone, Element::kE4M3}) {
      Problem p = ragged({.dim = dim});
      p.features.stored = stored;
      p.k.channel = p.v.channel = stored == Element::kNone ? 2 : 1;
      ASSERT_STREQ(hopper_unsupported(p, kHopper), nullptr) << dim;
      const HopperStep plan = plan_of(p);
      ASSERT_TRUE(plan.variant.packed && plan.variant.v_dim >= dim) << dim;
      ASSERT_LE(plan.variant.shared_bytes(), kH100.shared_bytes) << dim;
      ASSERT_LE(plan.workspace_bytes, kHopperFamily.workspace_bound(p, kHopper)) << dim;
    }
  }
}

TEST(HopperPlan, SharesTheFewItemsOfAQueue) {
  const auto cached = [](const Shape& shape) {  // 8-bit products keep the rows from being packed
    return problem_of(shape, Features::of(LengthFeatures{.ragged = true}, BandFeatures{.right_bound = true},
                                          ArithmeticFeatures{.products = Element::kInt8}));
  };
  const Problem chunk = cached({.tokens = 128, .keys = 32768, .heads = 32});
  EXPECT_EQ(plan_of(chunk).ctas, 32 * 4);
  EXPECT_GT(plan_of(chunk).workspace_bytes, 0);
  EXPECT_FALSE(plan_hopper(chunk, kHopper, {17, kMaxTokens}).schedule.splits());  // decode has the counters
  EXPECT_FALSE(plan_of(cached({.tokens = 128, .keys = 512, .heads = 32})).schedule.splits());
  EXPECT_FALSE(plan_of(cached({.tokens = 512, .keys = 32768, .heads = 32})).schedule.splits());
}

TEST(HopperPlan, PairsLongAndShortCausalItems) {
  const Schedule schedule = plan_of(problem_of({.batch = 4}, Features::of(BandFeatures{.right_bound = true}))).schedule;
  EXPECT_EQ(schedule.jobs, schedule.items / 2);
  EXPECT_EQ(schedule.job_steps, 1 + 32);
}

TEST(HopperPlan, DealsTheLongestFirstWhereAllKeysFitInL2) {
  const auto sorted = [](int batch, int heads, int kv_heads) {
    Problem p =
        problem_of({.batch = batch, .tokens = 1000, .heads = heads}, Features::of(BandFeatures{.right_bound = true}));
    p.kv_heads = kv_heads, p.group = heads / kv_heads;
    return plan_of(p).longest_first;
  };
  EXPECT_TRUE(sorted(3, 24, 4));
  EXPECT_FALSE(sorted(3, 24, 24));
}

TEST(HopperPlan, SortsAsManyWindowsAsFitInL2) {
  Problem p =
      problem_of({.batch = 3, .tokens = 8000}, Features::of(BandFeatures{.left_bound = true, .right_bound = true}));
  p.reach_left = 1500;
  EXPECT_TRUE(plan_of(p).longest_first);
  EXPECT_EQ(plan_of(p).schedule.section_heads, 24);  // of 48
}

TEST(HopperPlan, NeedsNoMoreWorkspaceForLongerInputs) {
  EXPECT_LE(plan_of(problem_of({.tokens = 1 << 17})).workspace_bytes,
            plan_of(problem_of({.heads = 10})).workspace_bytes);
}

TEST(HopperPlan, KeepsOneShapeAndNeverSplitsAnInvariantCall) {
  for (const int dim : {40, 64, 128, 256}) {
    const HopperVariant first =
        plan_of(problem_of({.dim = dim}, Features::of(ArithmeticFeatures{.invariant = true}))).variant;
    for (const Shape& shape : {Shape{.tokens = 65, .dim = dim}, Shape{.batch = 7, .tokens = 777, .dim = dim},
                               Shape{.tokens = 192, .keys = 50000, .heads = 1, .dim = dim}}) {
      const HopperStep plan = plan_of(problem_of(shape, Features::of(ArithmeticFeatures{.invariant = true})));
      EXPECT_EQ(plan.variant, first);
      EXPECT_FALSE(plan.schedule.splits());
    }
  }
}

TEST(HopperPlan, CopiesNoBoxAcrossAPage) {
  Problem p = problem_of({}, Features::of(LengthFeatures{.ragged = true}, CacheFeatures{.paged = true}));
  for (const int page_size : {8, 24, 64, 1024}) {
    p.page_table.page_size = page_size;
    const HopperStep plan = plan_of(p);
    EXPECT_EQ(page_size % plan.box_keys, 0);
    EXPECT_EQ(plan.variant.keys % plan.box_keys, 0);
  }
  p.page_table.page_size = 12;
  EXPECT_TRUE(plan_of(p).variant.gathers);
}

}  // namespace
}  // namespace foveal::cuda
