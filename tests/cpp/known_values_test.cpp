// Results that can be worked out by hand, from the reference and from the CPU kernels.
#include <numbers>

#include "support.h"

namespace foveal::test {
namespace {

using enum DType;

class KnownValues : public testing::TestWithParam<Backend>, public Arena {
 protected:
  static Context context() { return {.backend = GetParam()}; }

  // With q = 0 and v[j] = j, a row's output is the mean index of the keys that it sees.
  Tensor indices(Shape shape) {
    return generated(kFloat32, shape, [](const Index& index) { return double(index[1]); });
  }
  Tensors ramp(int q_len, int kv_len) {
    return {filled(kFloat32, {1, q_len, 1, 1}, 0), random(kFloat32, {1, kv_len, 1, 1}), indices({1, kv_len, 1, 1}),
            filled(kFloat32, {1, q_len, 1, 1}, kNaN), filled(kFloat32, {1, 1, q_len}, kNaN)};
  }
  static Values run(const Tensors& tensors, const Options& options = {}) {
    attention(tensors, options, context());
    return values_of(tensors.out);
  }
  static Values run(const Tensors& tensors, const KVCache& cache, const Options& options = {}) {
    cached_attention(tensors, cache, options, context());
    return values_of(tensors.out);
  }
};

testing::AssertionResult is(const Values& actual, const Values& expected) { return near(actual, expected, 1e-5); }

TEST_P(KnownValues, ScoresAreScaledByTheRootOfTheHeadSize) {
  const double ln3 = std::log(3);
  const Tensors tensors{filled(kFloat32, {1, 1, 1, 4}, 1), listed(kFloat32, {1, 2, 1, 4}, {0, 0, 0, 0, ln3, ln3, 0, 0}),
                        indices({1, 2, 1, 1}), filled(kFloat32, {1, 1, 1, 1}, kNaN), filled(kFloat32, {1, 1, 1}, kNaN)};
  EXPECT_TRUE(is(run(tensors), {0.75}));
  EXPECT_TRUE(is(values_of(tensors.lse), {std::log(4)}));
  EXPECT_TRUE(is(run(tensors, {.score = {.scale = 1}}), {0.9}));
  EXPECT_TRUE(is(run(tensors, {.score = {.scale = 0}}), {0.5}));
  EXPECT_TRUE(is(run(tensors, {.score = {.scale = -0.5}}), {0.25}));
  EXPECT_TRUE(is(run(tensors, {.score = {.scale = 100, .softcap = ln3}}), {0.75}));
}

TEST_P(KnownValues, CausalHasTwoAlignments) {
  EXPECT_TRUE(is(run(ramp(2, 5)), {2, 2}));
  EXPECT_TRUE(is(run(ramp(2, 5), {.mask = {.causal = Causal::kBottomRight}}), {1.5, 2}));
  EXPECT_TRUE(is(run(ramp(2, 5), {.mask = {.causal = Causal::kTopLeft}}), {0, 0.5}));
  EXPECT_TRUE(is(run(ramp(1, 5), {.mask = {.causal = Causal::kBottomRight}}), {2}));
  EXPECT_TRUE(is(run(ramp(1, 5), {.mask = {.causal = Causal::kTopLeft}}), {0}));
}

TEST_P(KnownValues, WindowsAreInclusive) {
  EXPECT_TRUE(is(run(ramp(6, 6), {.mask = {.window = {3, 0}}}), {0, 0.5, 1, 1.5, 2.5, 3.5}));
  EXPECT_TRUE(is(run(ramp(6, 6), {.mask = {.window = {2, 2}}}), {1, 1.5, 2, 3, 3.5, 4}));
  EXPECT_TRUE(is(run(ramp(3, 3), {.mask = {.causal = Causal::kBottomRight, .window = {1, 2}}}), {0, 0.5, 1.5}));
  constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();
  EXPECT_TRUE(is(run(ramp(3, 3), {.mask = {.window = {kHuge, kHuge}}}), {1, 1, 1}));
}

TEST_P(KnownValues, ARowWithNoKeyIsZero) {
  const Tensors early = ramp(4, 2), keyless = ramp(2, 0);
  EXPECT_TRUE(is(run(early, {.mask = {.causal = Causal::kBottomRight}}), {0, 0, 0, 0.5}));
  EXPECT_TRUE(is(values_of(early.lse), {-kInf, -kInf, 0, std::numbers::ln2}));
  EXPECT_TRUE(is(run(keyless), {0, 0}));
  EXPECT_TRUE(is(values_of(keyless.lse), {-kInf, -kInf}));
}

TEST_P(KnownValues, MasksSelectAndAdd) {
  constexpr double kLowest = std::numeric_limits<float>::lowest();
  EXPECT_TRUE(is(run(ramp(2, 6), {.mask = {.dense = listed(kBool, {6}, {1, 0, 0, 1, 1, 1})}}), {3, 3}));
  EXPECT_TRUE(is(run(ramp(2, 6), {.mask = {.dense = listed(kBool, {2, 1}, {0, 1})}}), {0, 2.5}));
  const Tensor bias = listed(kFloat32, {3, 2}, {0, std::log(3), -kInf, -kInf, kLowest, kLowest});
  EXPECT_TRUE(is(run(ramp(3, 2), {.mask = {.dense = bias}}), {0.75, 0, 0.5}));
}

TEST_P(KnownValues, SoftcapDoesNotUncoverHiddenKeys) {
  EXPECT_TRUE(is(run(ramp(3, 3), {.mask = {.causal = Causal::kTopLeft}, .score = {.softcap = 1}}), {0, 0.5, 1}));
}

TEST_P(KnownValues, ASinkTakesWeightAndHasNoValue) {
  const Tensors tensors = ramp(1, 5), keyless = ramp(1, 0);
  const Options options{.score = {.sinks = filled(kFloat32, {1}, std::log(5))}};
  EXPECT_TRUE(is(run(tensors, options), {1}));
  EXPECT_TRUE(is(values_of(tensors.lse), {std::log(10)}));
  EXPECT_TRUE(is(run(keyless, options), {0}));
  EXPECT_TRUE(is(values_of(keyless.lse), {std::log(5)}));
}

TEST_P(KnownValues, NeighbouringHeadsShareAKvHead) {
  const Tensors tensors{random(kFloat32, {1, 1, 6, 2}), random(kFloat32, {1, 1, 2, 2}),
                        listed(kFloat32, {1, 1, 2, 1}, {7, 9}), filled(kFloat32, {1, 1, 6, 1}, kNaN)};
  EXPECT_TRUE(is(run(tensors), {7, 7, 7, 9, 9, 9}));
}

TEST_P(KnownValues, PackedRowsOutsideEverySequenceAreZero) {
  const Tensors tensors{filled(kFloat32, {6, 1, 1}, 0), random(kFloat32, {8, 1, 1}), indices({8, 1, 1}),
                        filled(kFloat32, {6, 1, 1}, kNaN), filled(kFloat32, {1, 6}, kNaN)};
  EXPECT_TRUE(is(run(tensors, {.sequences = {.q_offsets = ints({1, 3, 3, 5})}}), {0, 1.5, 1.5, 3.5, 3.5, 0}));
  EXPECT_TRUE(is(run(tensors, {.sequences = {ints({0, 1, 3}), ints({2, 5, 8})}}), {3, 6, 6, 0, 0, 0}));
  EXPECT_TRUE(is(run(tensors, {.sequences = {.q_offsets = ints({2})}}), Values(6, 0)));
  EXPECT_TRUE(is(values_of(tensors.lse), Values(6, -kInf)));
}

TEST_P(KnownValues, RowsPastAQueryLengthAreZero) {
  const Options options{.sequences = {.q_lengths = ints({2})}, .mask = {.causal = Causal::kBottomRight}};
  EXPECT_TRUE(is(run(ramp(3, 5), options), {1.5, 2, 0}));
}

TEST_P(KnownValues, AnEmptyCallSucceeds) {
  for (const Index shape : {Index{0, 3, 2, 4}, Index{2, 0, 2, 4}, Index{2, 3, 0, 4}}) {
    const Tensor empty = contiguous(nullptr, kFloat32, {shape[0], shape[1], shape[2], shape[3]});
    EXPECT_NO_THROW(run({empty, empty, empty, empty}));
  }
}

TEST_P(KnownValues, NewTokensFollowThePageTable) {
  const KVCache cache{.k = listed(kFloat32, {3, 2, 1, 1}, {0, kNaN, kNaN, kNaN, 0, 0}),
                      .v = listed(kFloat32, {3, 2, 1, 1}, {2, kNaN, kNaN, kNaN, 0, 1}),
                      .lengths = ints({3}),
                      .page_table = listed(kInt32, {1, 4}, {2, 0, 1, -1})};
  Tensors tensors = ramp(2, 2);
  tensors.v = listed(kFloat32, {1, 2, 1, 1}, {3, 4});
  EXPECT_TRUE(is(run(tensors, cache), {1.5, 2}));
  EXPECT_TRUE(is(values_of(cache.v), {2, 3, 4, kNaN, 0, 1}));
  EXPECT_EQ(values_of(cache.lengths), Values{3});

  KVCache advanced = cache;
  advanced.lengths = ints({5});
  EXPECT_TRUE(is(run({.q = tensors.q, .out = tensors.out}, advanced), {1.5, 2}));
  advanced.lengths_include_new = true;
  EXPECT_TRUE(is(run(tensors, advanced, {.mask = {.causal = Causal::kNone}}), {2, 2}));
}

TEST_P(KnownValues, PagesBehindAWindowOrUnderPaddingMayBeGone) {
  KVCache cache{filled(kFloat32, {1, 2, 1, 1}, 0), listed(kFloat32, {1, 2, 1, 1}, {2, 3}), ints({4}),
                listed(kInt32, {1, 2}, {-1, 0})};
  const Tensors tensors{.q = filled(kFloat32, {1, 1, 1, 1}, 0), .out = filled(kFloat32, {1, 1, 1, 1}, kNaN)};
  EXPECT_TRUE(is(run(tensors, cache, {.mask = {.window = {.left = 1}}}), {2.5}));
  cache.left_padding = ints({3});
  EXPECT_TRUE(is(run(tensors, cache), {3}));
}

// Position 1 is a quarter turn of every pair: (a, b) becomes (-b, a). Slot 2 has it, since slot 0 is padding.
TEST_P(KnownValues, RopePairsChannelsByStyle) {
  const Tensor table = listed(kFloat32, {2, 2, 2}, {1, 0, 1, 0, 0, 1, 0, 1});
  const Tensor x = listed(kFloat32, {1, 1, 1, 5}, {1, 2, 3, 4, 5});
  for (const auto& [style, turned] : {std::pair{Rope::Style::kNeox, Values{-3, -4, 1, 2, 5}},
                                      std::pair{Rope::Style::kGptj, Values{-2, 1, -4, 3, 5}}}) {
    const KVCache cache{.k = filled(kFloat32, {1, 3, 1, 5}, 0),
                        .v = filled(kFloat32, {1, 3, 1, 1}, 0),
                        .lengths = ints({2}),
                        .left_padding = ints({1})};
    const Tensors tensors{x, x, filled(kFloat32, {1, 1, 1, 1}, 1), filled(kFloat32, {1, 1, 1, 1}, kNaN)};
    // q turns with k, so their product stays |x|^2 = 55.
    EXPECT_TRUE(is(run(tensors, cache, {.score = {.scale = std::log(3) / 55}, .rope = {table, style}}), {0.75}));
    const Values keys = values_of(cache.k);
    EXPECT_EQ(Values(keys.begin() + 10, keys.end()), turned);
  }
}

TEST_P(KnownValues, MergeWeighsByLseAndSkipsEmptyParts) {
  const std::array parts{
      Partial{listed(kBFloat16, {3, 1, 1}, {0, 0, 0}), listed(kFloat32, {1, 3}, {std::log(2), -kInf, -kInf})},
      Partial{listed(kFloat32, {3, 1, 1}, {1, 0, 2}), listed(kFloat32, {1, 3}, {std::log(6), -kInf, 0.5})}};
  const Partial result{filled(kFloat16, {3, 1, 1}, kNaN), filled(kFloat32, {1, 3}, kNaN)};
  merge(parts, result, context());
  EXPECT_TRUE(is(values_of(result.out), {0.75, 0, 2}));
  EXPECT_TRUE(is(values_of(result.lse), {std::log(8), -kInf, 0.5}));
}

INSTANTIATE_TEST_SUITE_P(Host, KnownValues, testing::Values(Backend::kReference, Backend::kCpu),
                         [](const auto& test) { return test.param == Backend::kCpu ? "Cpu" : "Reference"; });

}  // namespace
}  // namespace foveal::test
