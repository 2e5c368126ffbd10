// What the planners of decode and merge choose. None of this needs a GPU.
#include <gtest/gtest.h>

#include <tuple>

#include "cuda/kernels/decode/plan.h"
#include "cuda/kernels/merge/plan.h"
#include "gpus.h"
#include "problem_parts.h"

namespace foveal::cuda {
namespace {

using namespace rules;

struct Shape {
  int batch = 1, tokens = 1, keys = 4096, kv_heads = 8, group = 4, dim = 128, page_size = 16;
  Element element = Element::kBFloat16, stored = Element::kNone;
};

// A paged cache, with RoPE and an append.
Problem problem_of(const Shape& s) {
  Problem p{};
  p.features = Features::of(TypeFeatures{.element = s.element}, LengthFeatures{.ragged = true},
                            InputFeatures{.rope = rules::RopeStyle::kNeox}, CacheFeatures{.paged = true});
  p.batch = s.batch, p.heads = s.kv_heads * s.group, p.kv_heads = s.kv_heads, p.group = s.group;
  p.dim = p.v_dim = p.rope_dim = s.dim;
  p.q = p.out = view(s.tokens, p.heads, s.dim, s.element);
  p.new_k = p.new_v = view(s.tokens, s.kv_heads, s.dim, s.element);
  p.features.stored = s.stored;
  p.k = p.v = view(s.page_size, s.kv_heads, s.dim, s.stored == Element::kNone ? s.element : s.stored);
  p.q_rows = p.max_q_len = s.tokens;
  p.kv_rows = p.max_kv_len = p.rope_positions = s.keys;
  p.cache_lengths = kIndices;
  p.page_table = pages_of(s.page_size);
  return p;
}

DecodeStep plan_for(const Problem& p, const Target& target = kHopper) {
  return plan_decode(p, target, {0, decode_tokens(p, target) + 1});
}
DecodeStep plan_of(const Shape& s, const Target& target = kHopper) { return plan_for(problem_of(s), target); }

TEST(DecodePlan, ShortSmallBatchesUseClustersOnHalfOfTheSms) {
  EXPECT_EQ(plan_of({.keys = 1024}).launch.cluster, 8);
  EXPECT_EQ(plan_of({.keys = 16384}).launch.cluster, 8);
  EXPECT_EQ(plan_of({.kv_heads = 2}).launch.cluster, 16);
  EXPECT_EQ(plan_of({.batch = 2}).launch.cluster, 4);
  EXPECT_EQ(plan_of({.keys = 1024}).workspace_bytes, 0U);
  EXPECT_EQ(plan_of({.keys = 1 << 20}).launch.cluster, 8);  // which reach the memory's rate

  EXPECT_EQ(plan_of({.keys = 32768, .stored = Element::kE4M3}).launch.cluster, 1);
  EXPECT_EQ(plan_of({.keys = 65536, .kv_heads = 2}).launch.cluster, 1);
  EXPECT_EQ(plan_of({.batch = 2, .keys = 32768}).launch.cluster, 1);
  EXPECT_EQ(plan_of({.batch = 16}).launch.cluster, 1);
  EXPECT_EQ(plan_of({.keys = 1024}, kPortable).launch.cluster, 1);
}

TEST(DecodePlan, PairsOnlyHeadsThatShareCacheLinesAndHaveTheSameSteps) {
  const DecodeStep paired = plan_of({.batch = 16, .dim = 80});
  EXPECT_EQ(paired.launch.cluster_along(0), 1U);
  EXPECT_EQ(paired.launch.cluster_along(1), 2U);
  EXPECT_TRUE(plan_of({.batch = 16, .dim = 64, .stored = Element::kE4M3}).pairs_heads);

  EXPECT_FALSE(plan_of({.batch = 16, .dim = 64}).pairs_heads);
  EXPECT_FALSE(plan_of({.batch = 16, .kv_heads = 7, .dim = 80}).pairs_heads);
  EXPECT_FALSE(plan_of({.batch = 16, .group = 40, .dim = 80}).pairs_heads);  // two blocks of rows
  EXPECT_FALSE(plan_of({.batch = 16, .dim = 80}, kPortable).pairs_heads);

  Problem heads_first = problem_of({.batch = 16, .dim = 80});
  heads_first.k.head *= 16;
  EXPECT_FALSE(plan_for(heads_first).pairs_heads);
}

TEST(DecodePlan, AWindowMakesALongSequenceShort) {
  Problem p = problem_of({.keys = 131072});
  p.features.left_bound = true;
  p.reach_left = 4095;
  EXPECT_EQ(plan_for(p).launch.cluster, 8);
}

TEST(DecodePlan, GivesUpAFewSmsToLeaveEqualSequencesWhole) {
  EXPECT_EQ(plan_of({.batch = 32, .kv_heads = 4}).launch.grid[0], 32U);
  EXPECT_EQ(plan_of({.batch = 32, .kv_heads = 1}).launch.grid[0], 132U);
  EXPECT_EQ(plan_of({.batch = 30, .kv_heads = 4}).launch.grid[0], 33U);
}

TEST(DecodePlan, LeavesHalfOfTheSmsToAPrefillIfMemoryBoundsIt) {
  const auto ctas = [](const Shape& s) {
    const auto [width, columns, depth] = plan_decode(problem_of(s), kHopper, {0, 2}, true).launch.grid;
    return width * columns * depth;
  };
  EXPECT_EQ(ctas({.batch = 64}), 64U);
  EXPECT_EQ(ctas({.batch = 64, .kv_heads = 40, .group = 1}), 80U);
  EXPECT_EQ(ctas({.batch = 64, .stored = Element::kE4M3}), 128U);
  EXPECT_EQ(ctas({.batch = 64, .group = 32}), 128U);
}

TEST(DecodePlan, LengthsBatchAndGroupShareAVariant) {
  const DecodeVariant variant = plan_of({.batch = 16}).variant;
  EXPECT_EQ(plan_of({.batch = 3000, .keys = 100}).variant, variant);
  EXPECT_EQ(plan_of({.keys = 1 << 20, .kv_heads = 1, .group = 7, .page_size = 256}).variant, variant);
  EXPECT_EQ(plan_of({.batch = 16, .tokens = 2}).variant, variant);
}

TEST(DecodePlan, WideStridesAndOddPagesKeepFullAddresses) {
  EXPECT_TRUE(plan_of(Shape{}).variant.cheap_addresses);
  EXPECT_FALSE(plan_of({.page_size = 48}).variant.cheap_addresses);
  EXPECT_FALSE(plan_of({.page_size = 48}).variant.scattered);
  EXPECT_TRUE(plan_of({.page_size = 8}).variant.scattered);
  for (const i64 stride : {i64{1} << 32, i64{-16}}) {
    Problem p = problem_of({});
    p.v.batch = stride;
    EXPECT_FALSE(plan_for(p).variant.cheap_addresses) << stride;
  }
}

void expect_a_sound_plan(const Shape& s, const Target& target) {
  const DecodeStep plan = plan_of(s, target);
  const auto [width, columns, depth] = plan.launch.grid;
  EXPECT_LE(plan.launch.shared_bytes, target.gpu.shared_bytes);
  EXPECT_GE(plan.row_blocks * plan.variant.rows(), s.tokens * s.group);
  EXPECT_LT((plan.row_blocks - 1) * plan.variant.rows(), s.tokens * s.group);
  EXPECT_GE(i64{plan.chunk} * depth, s.batch);
  EXPECT_LT(i64{plan.chunk} * (depth - 1), s.batch);
  EXPECT_LE(plan.chunk, plan.variant.stream_k_sequences());
  EXPECT_LE(max(columns, depth), 65535U);
  if (width > 1 && plan.launch.cluster == 1) {
    EXPECT_LE(i64{width} * columns * depth, Counters::kArrivals);
  }
}

TEST(DecodePlan, EveryPlanFitsTheDeviceAndCoversTheCall) {
  for (const Target& target : {kHopper, kConsumer}) {
    for (const int dim : {8, 72, 128, 256, 512}) {
      for (const int batch : {1, 5, 513, 66000}) {
        for (const int group : {1, 7, 71}) {
          for (const int tokens : {1, 3, 16}) {
            const Shape s{.batch = batch, .tokens = tokens, .kv_heads = 2, .group = group, .dim = dim};
            SCOPED_TRACE(testing::Message() << dim << ' ' << batch << ' ' << group << ' ' << tokens);
            ASSERT_EQ(decode_unsupported(problem_of(s), target), nullptr);
            expect_a_sound_plan(s, target);
          }
        }
      }
    }
  }
}

TEST(DecodePlan, AnEightBitCacheKeepsAsManyBytesInFlight) {
  const auto in_flight = [](const Shape& s, const Target& target) {
    expect_a_sound_plan(s, target);
    const DecodeVariant v = plan_of(s, target).variant;
    return v.warp_groups() * v.stages * v.tile_bytes();
  };
  for (const Target& target : {kHopper, kConsumer}) {
    for (const int batch : {1, 64}) {
      EXPECT_EQ(in_flight({.batch = batch, .stored = Element::kE4M3}, target), in_flight({.batch = batch}, target));
    }
  }
}

TEST(DecodePlan, ShiftedCodesHaveRoomToBeWidened) {
  for (const int dim : {16, 128, 208, 512}) {
    Problem p = problem_of({.dim = dim, .stored = Element::kInt8});
    p.features.shift = true;
    ASSERT_EQ(decode_unsupported(p, kConsumer), nullptr);
    const DecodeVariant v = plan_for(p, kConsumer).variant;
    EXPECT_GE(v.spare_tiles() * v.tile_bytes(), kDecodeTileKeys * dim * 2);
    EXPECT_LE(v.shared_bytes(), kSmall.shared_bytes);
  }
}

TEST(DecodePlan, NamesWhatItCannotTake) {
  const auto obstacle = [](const Problem& p) -> std::string {
    const char* text = decode_unsupported(p, kConsumer);
    return text ? text : "";
  };
  const auto mentions = [&](const Problem& p, const char* words) {
    return obstacle(p).find(words) != std::string::npos;
  };
  EXPECT_EQ(obstacle(problem_of({.element = Element::kFloat32})), "");
  EXPECT_TRUE(mentions(problem_of({.dim = 36}), "multiples of 8"));
  EXPECT_TRUE(mentions(problem_of({.dim = 576, .element = Element::kFloat32}), "shared memory"));
  EXPECT_TRUE(mentions(problem_of({.keys = 0}), "no keys"));
  EXPECT_TRUE(mentions(problem_of({.dim = 72, .stored = Element::kInt8}), "aligned"));
  EXPECT_TRUE(mentions(problem_of({.element = Element::kFloat32, .stored = Element::kE4M3}), "16-bit queries"));
  Problem shifted = problem_of({});
  shifted.new_v.data += 2;
  EXPECT_TRUE(mentions(shifted, "aligned"));
}

TEST(DecodePlan, TakesFewTokensFromAMixedBatch) {
  EXPECT_EQ(decode_tokens(problem_of({.tokens = 16}), kHopper), 16);
  EXPECT_EQ(decode_tokens(problem_of({.tokens = 512}), kHopper), 4);
  EXPECT_EQ(decode_tokens(problem_of({.tokens = 512, .group = 64}), kHopper), 1);
}

TEST(DecodePlan, TakesLongDraftsWhereItBeatsPrefill) {
  const auto tokens = [](const Shape& s) { return decode_tokens(problem_of(s), kHopper); };
  EXPECT_EQ(tokens({.batch = 2, .tokens = 64}), 64);
  EXPECT_EQ(plan_of({.tokens = 64}).variant.new_tiles, 4);
  EXPECT_EQ(tokens({.batch = 16, .tokens = 32}), 32);
  EXPECT_EQ(tokens({.batch = 4, .tokens = 64}), 4);
  EXPECT_EQ(tokens({.tokens = 65}), 4);
  EXPECT_EQ(tokens({.tokens = 32, .keys = 1024}), 4);

  Problem unequal = problem_of({.batch = 16, .tokens = 32});
  unequal.q_lengths = unequal.cache_lengths;
  EXPECT_EQ(decode_tokens(unequal, kHopper), 4);
  unequal.features.tree = true;
  EXPECT_EQ(decode_tokens(unequal, kHopper), 32);
}

TEST(DecodePlan, AppendsToARingOnlyWhatOverwritesNoKeyInSight) {
  Problem p = problem_of({.tokens = 8, .keys = 1024});
  p.features.cyclic = p.features.left_bound = true;
  p.cache.ring_size = 1024;
  p.max_kv_len = kMaxTokens - 1;
  p.reach_left = 1020;
  EXPECT_EQ(decode_tokens(p, kHopper), 4);
  p.reach_left = 1023;
  EXPECT_EQ(decode_tokens(p, kHopper), 1);
  EXPECT_EQ(plan_for(p).launch.cluster, 8);
  EXPECT_FALSE(plan_for(p).variant.scattered);
  p.reach_left = 1024;
  EXPECT_NE(decode_unsupported(p, kHopper), nullptr);
  p.new_k = p.new_v = {};
  EXPECT_EQ(decode_unsupported(p, kHopper), nullptr);
}

TEST(DecodePlan, ReadsALatentRowOnceForUpTo32Heads) {
  for (const int heads : {16, 32}) {
    Problem p = problem_of({.batch = 64, .kv_heads = 1, .group = heads, .dim = 576, .page_size = 64});
    p.v_dim = 512;
    p.features.latent = true;
    const DecodeStep plan = plan_for(p);
    EXPECT_EQ(plan.row_blocks, 1);
    EXPECT_EQ(plan.variant.tile_bytes(), kDecodeTileKeys * 576 * 2);
    EXPECT_GE(plan.variant.warp_groups() * plan.variant.stages, 6);
    EXPECT_EQ(decode_unsupported(p, kConsumer), nullptr);
  }
}

TEST(DecodePlan, InvariantSumsKeepTheirOrderInAnyBatch) {
  for (const Target& target : {kHopper, kConsumer}) {
    const auto order = [&](const Shape& s) {
      Problem p = problem_of(s);
      p.features.invariant = true;
      const DecodeStep plan = plan_for(p, target);
      EXPECT_LE(plan.launch.shared_bytes, target.gpu.shared_bytes);
      const auto [width, columns, depth] = plan.launch.grid;
      EXPECT_LE(depth, plan.variant.clustered ? 65535 : Counters::kArrivals / (width * columns));
      return std::tuple(decode_tokens(p, target), plan.variant.warp_groups(), plan.variant.splits,
                        plan.variant.clustered);
    };
    for (const Shape& s : {Shape{.batch = 70000}, {.tokens = 500}, {.keys = 1 << 20}, {.batch = 9, .page_size = 3}}) {
      EXPECT_EQ(order(s), order({}));
    }
  }
}

TEST(DecodePlan, DividesEveryRowExactly) {
  for (const int divisor : {1, 2, 3, 7, 71, 2049, 4095, 4096}) {
    for (int row = 0; row < 66 * divisor + 1024; ++row) {
      ASSERT_EQ(Divisor::of(divisor).divide(row), row / divisor) << row << " / " << divisor;
    }
  }
}

TEST(MergePlan, UsesVectorsOnlyIfEveryPartIsAligned) {
  rules::MergeProblem p{};
  p.count = 2, p.v_dim = 64;
  p.parts[0] = p.parts[1] = p.result = {view(5, 2, 64, Element::kFloat16), {}, Element::kFloat16};
  EXPECT_EQ(merge_variant(p).width, 8);
  p.parts[1].out.data += 2;
  EXPECT_EQ(merge_variant(p).width, 1);
}

}  // namespace
}  // namespace foveal::cuda
