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
  // A linear cache of one-channel heads, whose keys are 0.
  KVCache cache_of(Shape sequences_and_slots, const Values& values, const Values& lengths) {
    const Shape shape{sequences_and_slots.begin()[0], sequences_and_slots.begin()[1], 1, 1};
    return {filled(kFloat32, shape, 0), listed(kFloat32, shape, values), ints(lengths)};
  }
  // The ramp's next tokens, for a cache that holds `first`.
  Tensors ramp_from(int first, int count) {
    Tensors tensors = ramp(count, count);
    tensors.v = generated(kFloat32, {1, count, 1, 1}, [=](const Index& index) { return double(first + index[1]); });
    return tensors;
  }
  // One pair, which position n turns by n quarters.
  Tensor quarter_turns() { return listed(kFloat32, {4, 1, 2}, {1, 0, 0, 1, -1, 0, 0, -1}); }
  // Every q and k is (1, 0).
  Tensors unit_pairs(int q_len, int kv_len) {
    const auto unit = [](const Index& index) { return double(index[3] == 0); };
    Tensors tensors = ramp(q_len, kv_len);
    tensors.q = generated(kFloat32, {1, q_len, 1, 2}, unit);
    tensors.k = generated(kFloat32, {1, kv_len, 1, 2}, unit);
    return tensors;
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
    EXPECT_TRUE(is(run(tensors, cache, {.rope = {table, style}, .score = {.scale = std::log(3) / 55}}), {0.75}));
    const Values keys = values_of(cache.k);
    EXPECT_EQ(Values(keys.begin() + 10, keys.end()), turned);
  }
}

TEST_P(KnownValues, KeysPastTheirLengthAreUnseen) {
  EXPECT_TRUE(is(run(ramp(2, 6), {.sequences = {.kv_lengths = ints({4})}, .mask = {Causal::kBottomRight}}), {1, 1.5}));
}

TEST_P(KnownValues, AChunkStartsAfresh) {
  EXPECT_TRUE(is(run(ramp(7, 7), {.mask = {.chunk = 3}}), {0, 0.5, 1, 3, 3.5, 4, 6}));
  EXPECT_TRUE(is(run(ramp(2, 7), {.mask = {.chunk = 3, .sink_tokens = 1}}), {3, 3}));
}

TEST_P(KnownValues, APrefixIsSeenFromBeforeIt) {
  EXPECT_TRUE(
      is(run(ramp(5, 5), {.mask = {.causal = Causal::kBottomRight, .prefix_lengths = ints({3})}}), {1, 1, 1, 1.5, 2}));
}

TEST_P(KnownValues, SinkTokensCountTowardTheWindow) {
  EXPECT_TRUE(is(run(ramp(2, 10), {.mask = {.window = {3, 0}, .sink_tokens = 2}}), {4, 4.5}));  // 0, 1, 8, 9 last
}

TEST_P(KnownValues, BlockSparseKeepsLocalAndStridedBlocks) {
  Tensors tensors = ramp(1, 9);
  tensors.q = filled(kFloat32, {1, 1, 2, 1}, 0);
  tensors.out = filled(kFloat32, {1, 1, 2, 1}, kNaN);
  tensors.lse = {};
  const BlockSparse sparse{.block_size = 2, .local_blocks = 1, .vertical_stride = 3, .head_step = 1};
  EXPECT_TRUE(is(run(tensors, {.mask = {.block_sparse = sparse}}), {(4 + 5 + 8) / 3.0, (2 + 3 + 8) / 3.0}));
}

TEST_P(KnownValues, ABlockMapSelectsTiles) {
  const BlockMap map{listed(kBool, {2, 3}, {1, 0, 0, 0, 1, 1}), /*rows=*/2, /*keys=*/3};
  EXPECT_TRUE(is(run(ramp(3, 7), {.mask = {.block_map = map}}), {1, 1, 4.5}));
}

TEST_P(KnownValues, BitsSelectKeysInEitherLayout) {
  constexpr double kBit31 = std::numeric_limits<int>::min();
  EXPECT_TRUE(
      is(run(ramp(2, 40), {.mask = {.bit_mask = {listed(kInt32, {2, 2}, {0b110, 0, kBit31, 0b10})}}}), {1.5, 32}));

  // Row 27 and key 85 are word 128 + 32 + 4 * 3 + 2, and bit 4 * 2 + 2 + 1.
  const Tensor words =
      generated(kInt32, {128, 8}, [](const Index& at) { return at[2] * 8 + at[3] == 174 ? 1 << 11 : 0; });
  EXPECT_TRUE(
      is(run(ramp(2, 99), {.mask = {.bit_mask = {words, BitMask::Layout::kTensorRtLlm, ints({26})}}}), {0, 85}));
}

// The root has two children, and the first of them has one.
TEST_P(KnownValues, ATreeShowsAncestorsAndPlacesByDepth) {
  const Tree tree{listed(kInt32, {1, 4, 1}, {0b1, 0b11, 0b101, 0b1011}), listed(kInt32, {1, 4}, {0, 1, 1, 2})};
  EXPECT_TRUE(is(run(ramp(4, 6), {.mask = {.tree = tree}}), {1, 1.5, 1.75, 2.2}));
  EXPECT_TRUE(is(run(ramp(4, 6), {.mask = {.window = {.left = 2}, .tree = tree}}), {1, 2, 7 / 3.0, 10 / 3.0}));

  const KVCache cache{filled(kFloat32, {1, 5, 1, 2}, 0), filled(kFloat32, {1, 5, 1, 1}, 0), ints({1})};
  const Tensor table = generated(kFloat32, {5, 1, 2}, [](const Index& at) { return double(at[3] == 0 ? at[1] : 0); });
  run(unit_pairs(4, 4), cache, {.rope = {table}, .mask = {.tree = tree}});
  EXPECT_EQ(values_of(cache.k), (Values{0, 0, 1, 0, 2, 0, 2, 0, 3, 0}));
}

TEST_P(KnownValues, AlibiHalvesTheWeightAtEachStep) {
  const Tensor ln2 = floats({std::numbers::ln2});
  const Tensors tensors = ramp(2, 3);
  EXPECT_TRUE(is(run(tensors, {.score = {.alibi = {ln2}}}), {10 / 7.0, 10 / 7.0}));
  EXPECT_TRUE(is(values_of(tensors.lse), {std::log(3.5), std::log(1.75)}));
  EXPECT_TRUE(is(run(tensors, {.score = {.alibi = {.slopes = ln2, .symmetric = true}}}), {1, 10 / 7.0}));
  EXPECT_TRUE(
      is(run(tensors, {.score = {.scale = 2, .alibi = {.slopes = ln2, .scaled = true}}}), {36 / 21.0, 36 / 21.0}));
}

// With one key, the LSE is the bias.
TEST_P(KnownValues, RelativeBiasIsATableOrBuckets) {
  const Tensor buckets = generated(kFloat32, {1, 32}, [](const Index& at) { return double(at[3]); });
  const auto bucket = [&](int ahead, bool bidirectional) {
    const Tensors tensors = ramp(201, 401);
    const Tensor key = generated(kBool, {401}, [=](const Index& at) { return at[3] == 200 + ahead; });
    run(tensors, {.mask = {.dense = key}, .score = {.relative_bias = {buckets, 128, bidirectional}}});
    return values_of(tensors.lse)[0];
  };
  EXPECT_TRUE(is({bucket(5, false), bucket(-15, false), bucket(-45, false), bucket(-46, false), bucket(-200, false)},
                 {0, 15, 23, 24, 31}));
  EXPECT_TRUE(is({bucket(-7, true), bucket(-63, true), bucket(-64, true), bucket(1, true), bucket(200, true)},
                 {7, 13, 14, 17, 31}));

  const Tensor table = listed(kFloat32, {1, 2, 2}, {kNaN, kNaN, 0, std::log(3)});
  EXPECT_TRUE(is(run(ramp(1, 2), {.score = {.relative_bias = {table}}}), {0.75}));
}

// q = (3, 4) / 5 * sqrt(2) * (1, 2) * 10 after its bias, and k = (0, 1) * sqrt(2) * 3.
TEST_P(KnownValues, BiasComesBeforeNormAndLognAfter) {
  const Tensors tensors = unit_pairs(1, 1);
  const Inputs inputs{.qkv_bias = {.q = listed(kFloat32, {1, 2}, {2, 4}),
                                   .k = listed(kFloat32, {1, 2}, {-1, 7}),
                                   .v = filled(kFloat32, {1, 1}, 9)},
                      .qk_norm = {.q = floats({1, 2}), .k = floats({3, 3}), .epsilon = 0},
                      .logn = floats({10})};
  EXPECT_TRUE(is(run(tensors, {.inputs = inputs, .score = {.scale = 0.01}}), {9}));
  EXPECT_TRUE(is(values_of(tensors.lse), {0.96}));
}

// The scores are the cosines of 2, 1 and 0 quarter turns.
TEST_P(KnownValues, RopeNeedsNoCache) {
  const Options options{.rope = {quarter_turns()}, .score = {.scale = std::numbers::ln2}};
  EXPECT_TRUE(is(run(unit_pairs(1, 3), options), {10 / 7.0}));
}

TEST_P(KnownValues, EachPairTakesThePositionOfItsAxis) {
  const Tensor x = listed(kFloat32, {1, 1, 1, 5}, {9, 1, 1, 0, 0});
  const KVCache cache{filled(kFloat32, {1, 1, 1, 5}, kNaN), filled(kFloat32, {1, 1, 1, 1}, kNaN), ints({0})};
  const Rope rope{.table = generated(kFloat32, {9, 2, 2}, [](const Index& at) { return double(at[3] * at[1]); }),
                  .first_channel = 1,
                  .axes = ints({2, 0}),
                  .positions = listed(kInt32, {3, 1, 1}, {4, 5, 6}),
                  .position_offsets = ints({2})};
  run({x, x, filled(kFloat32, {1, 1, 1, 1}, 0), filled(kFloat32, {1, 1, 1, 1}, kNaN)}, cache, {.rope = rope});
  EXPECT_EQ(values_of(cache.k), (Values{9, 0, 0, 8, 6}));
}

TEST_P(KnownValues, ARingEvictsNothingDuringACall) {
  KVCache cache = cache_of({1, 4}, Values(4, kNaN), {0});
  cache.ring = Ring{};
  const Options window{.mask = {.window = {.left = 3}}};
  EXPECT_TRUE(is(run(ramp_from(0, 6), cache, window), {0, 0.5, 1, 1.5, 2.5, 3.5}));
  cache.lengths = ints({6});
  EXPECT_TRUE(is(run(ramp_from(6, 6), cache, window), {4.5, 5.5, 6.5, 7.5, 8.5, 9.5}));
  EXPECT_EQ(values_of(cache.v), (Values{8, 9, 10, 11}));
}

TEST_P(KnownValues, ARingKeepsSinkTokensApart) {
  KVCache cache = cache_of({1, 5}, Values(5, kNaN), {0});
  cache.ring = {.size = 2, .start = 2};
  const Options options{.mask = {.window = {.left = 2}, .sink_tokens = 1}};
  EXPECT_TRUE(is(run(ramp_from(0, 5), cache, options), {0, 0.5, 1, 5 / 3.0, 7 / 3.0}));
  cache.lengths = ints({5});
  EXPECT_TRUE(is(run(ramp_from(5, 1), cache, options), {3}));
  EXPECT_TRUE(is(values_of(cache.v), {0, kNaN, 5, 4, kNaN}));
}

// The keys 0, 8 and 9 stand at 0, 1 and 2.
TEST_P(KnownValues, APositionShiftRotatesByRank) {
  const KVCache cache{
      .k = unit_pairs(0, 10).k, .v = indices({1, 10, 1, 1}), .lengths = ints({9}), .position_shift = true};
  Tensors tensors = unit_pairs(1, 1);
  tensors.v = filled(kFloat32, {1, 1, 1, 1}, 9);
  const Options options{.rope = {quarter_turns()},
                        .mask = {.window = {.left = 2}, .sink_tokens = 1},
                        .score = {.scale = std::numbers::ln2}};
  EXPECT_TRUE(is(run(tensors, cache, options), {(2 * 8 + 4 * 9) / 7.0}));
  EXPECT_EQ(values_of(cache.k), values_of(unit_pairs(0, 10).k));
}

TEST_P(KnownValues, BeamsReadThroughTheirIndirection) {
  KVCache cache = cache_of({2, 4}, {1, 2, 4, kNaN, kNaN, 8, 16, kNaN}, {3, 3});
  cache.beams = {listed(kInt32, {1, 2, 4}, {-1, 1, 0, -1, -1, 1, 1, -1}), ints({1, 1})};
  const Tensor zero = filled(kFloat32, {2, 1, 1, 1}, 0);
  const Tensors tensors{zero, zero, listed(kFloat32, {2, 1, 1, 1}, {32, 64}), filled(kFloat32, {2, 1, 1, 1}, kNaN)};
  EXPECT_TRUE(is(run(tensors, cache), {(1 + 8 + 4 + 32) / 4.0, (1 + 8 + 16 + 64) / 4.0}));
  EXPECT_TRUE(is(values_of(cache.v), {1, 2, 4, 32, kNaN, 8, 16, 64}));
}

TEST_P(KnownValues, CrossAttentionIsCachedOnce) {
  KVCache cache = cache_of({1, 6}, Values(6, kNaN), {0});
  const Tensors first = ramp(2, 6);
  EXPECT_TRUE(is(run(first, cache, {.sequences = {.kv_lengths = ints({5})}, .mask = {Causal::kNone}}), {2, 2}));
  EXPECT_TRUE(is(values_of(cache.v), {0, 1, 2, 3, 4, kNaN}));
  cache.lengths = ints({5});
  EXPECT_TRUE(is(run({.q = first.q, .out = first.out}, cache, {.mask = {Causal::kNone}}), {2, 2}));
}

TEST_P(KnownValues, KeysAndValuesMayShareTwoPools) {
  constexpr double kSecond = std::numeric_limits<int>::min();
  const Tensor pool = listed(kFloat32, {2, 1, 1, 1}, {0, 4}), second = filled(kFloat32, {2, 1, 1, 1}, kNaN);
  const KVCache cache{.k = pool,
                      .v = pool,
                      .lengths = ints({1}),
                      .page_table = listed(kInt32, {1, 2}, {0, kSecond + 1}),
                      .v_page_table = listed(kInt32, {1, 2}, {1, kSecond}),
                      .second_k = second,
                      .second_v = second};
  Tensors tensors = ramp_from(8, 1);
  tensors.k = filled(kFloat32, {1, 1, 1, 1}, 7);
  EXPECT_TRUE(is(run(tensors, cache), {6}));
  EXPECT_EQ(values_of(second), (Values{8, 7}));
}

TEST_P(KnownValues, ALatentCacheTakesValuesFromKeys) {
  KVCache cache{.k = listed(kFloat32, {1, 2, 1, 3}, {4, 8, 0, kNaN, kNaN, kNaN}), .lengths = ints({1})};
  cache.v = cache.k;
  cache.v.shape[3] = 2;
  const Tensors tensors{.q = listed(kFloat32, {1, 1, 1, 3}, {0, 0, 1}),
                        .k = listed(kFloat32, {1, 1, 1, 3}, {8, 0, 1}),
                        .out = filled(kFloat32, {1, 1, 1, 2}, kNaN)};
  EXPECT_TRUE(is(run(tensors, cache, {.score = {.scale = std::log(3)}}), {7, 2}));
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
