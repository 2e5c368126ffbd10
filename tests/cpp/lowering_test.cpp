// The Problem that kernels get, and explain.
#include "planned.h"

namespace foveal::test {
namespace {

using enum DType;

TEST(Lowering, StridesAreInBytesAndZeroOnAxesOfOne) {
  Tensors tensors = planned_call(3, 5);
  tensors.k.strides[2] = 12345;
  const rules::Problem p = lowered(tensors, {.mask = {.dense = planned({2, 1, 3, 5}, kFloat32)}});
  const auto strides = [](const rules::View& view) {
    return std::array{view.batch, view.token, view.head, view.channel};
  };
  EXPECT_EQ(strides(p.k), (std::array<i64, 4>{640, 128, 0, 2}));
  EXPECT_EQ(strides(p.mask), (std::array<i64, 4>{60, 20, 0, 4}));
}

TEST(Lowering, ALoneQueryNeedsNoCausalBound) {
  const Options causal{.mask = {.causal = Causal::kBottomRight}};
  EXPECT_FALSE(lowered(planned_call(1, 9), causal).features.right_bound);
  EXPECT_TRUE(lowered(planned_call(2, 9), causal).features.right_bound);
  EXPECT_TRUE(lowered(planned_call(1, 9), {.mask = {.causal = Causal::kTopLeft}}).features.right_bound);
}

TEST(Lowering, OutgrowingAWindowKeepsTheVariant) {
  const Options window{.mask = {.window = {127, 0}}};
  EXPECT_EQ(lowered(planned_call(8, 8), window).features, lowered(planned_call(900, 900), window).features);
  EXPECT_FALSE(lowered(planned_call(8, 8), {.mask = {.window = {.left = 1LL << 40}}}).features.left_bound);
}

TEST(Lowering, OnlySomeScoresBecomeLogits) {
  const Tensors tensors = planned_call(3, 5);
  EXPECT_FALSE(lowered(tensors, {.mask = {.dense = planned({5}, kBool)}}).features.logits);
  EXPECT_TRUE(lowered(tensors, {.mask = {.dense = planned({5}, kFloat16)}}).features.logits);
  EXPECT_TRUE(lowered(tensors, {.score = {.softcap = 30}}).features.logits);
  EXPECT_TRUE(lowered(tensors, {.score = {.scale = 1e-60}}).features.logits);  // 0 in float32
}

TEST(Lowering, ATensorWithNoMemoryIsStillGiven) {
  const KVCache cache = planned_cache();
  const rules::Problem p = lowered(planned_call(3, 3), {.sequences = {.max_kv_len = 100}}, &cache);
  EXPECT_TRUE(p.new_k.data != nullptr && p.cache_lengths && p.features.paged);
  EXPECT_TRUE(p.lse.data == nullptr && !p.left_padding && !p.lengths_include_new);
  EXPECT_EQ(p.kv_rows, 192);
  EXPECT_EQ(p.max_kv_len, 100);
}

TEST(Lowering, EightBitInputsWorkInTheDTypeOfTheOutput) {
  Tensors tensors = planned_call(3, 5);
  tensors.q.dtype = tensors.k.dtype = tensors.v.dtype = kFloat8E4M3;
  tensors.out.dtype = kFloat16;
  const rules::Problem p = lowered(tensors, {.quantization = {.qkv_scales = {.q = planned({2, 4}, kFloat32)}}});
  constexpr auto kE4M3 = rules::Element::kE4M3;
  EXPECT_EQ(p.features, rules::Features::of(rules::TypeFeatures{rules::Element::kFloat16, kE4M3},
                                            rules::ArithmeticFeatures{.products = kE4M3}));
  EXPECT_TRUE(p.scales.q.batch == 16 && p.scales.q.head == 4 && p.scales.k.data == nullptr && p.q.channel == 1);
  tensors.out.dtype = kFloat8E4M3;
  EXPECT_EQ(lowered(tensors).features.element, rules::Element::kBFloat16);
}

TEST(Lowering, ProductsCacheAndOutputAreIndependent) {
  Tensors tensors = planned_call(3, 3);
  tensors.out = planned({2, 3, 4, 32}, kFloat4E2M1x2);
  KVCache cache = planned_cache();
  cache.k.dtype = cache.v.dtype = kFloat8E4M3;
  cache.v_scale = planned({1}, kFloat32);
  const Quantization given{
      .precision = Precision::kEightBit, .out_block_scales = planned({128, 16}, kFloat8E4M3), .first_out_token = 7};
  const rules::Problem p = lowered(tensors, {.quantization = given}, &cache);
  EXPECT_EQ(p.features.products, rules::Element::kInt8);
  EXPECT_EQ(p.features.stored, rules::Element::kE4M3);
  EXPECT_EQ(p.features.output, rules::Element::kNvfp4);
  EXPECT_TRUE(p.scales.k.data == nullptr && p.scales.v.data != nullptr && p.scales.first_out_token == 7);
  EXPECT_TRUE(p.v_dim == 64 && p.out.head == 32 && p.new_k.channel == 2 && p.k.channel == 1);
}

TEST(Lowering, AnOptionWithNoEffectCostsNoVariant) {
  const Tensors tensors = planned_call(3, 3);
  const Tensor per_sequence = planned({2}, kInt32);
  EXPECT_EQ(lowered(tensors, {.mask = {.prefix_lengths = per_sequence, .sink_tokens = 4}}).features,
            lowered(tensors).features);
  const rules::Features causal = lowered(tensors, {.mask = {.causal = Causal::kBottomRight}}).features;
  EXPECT_EQ(lowered(tensors, {.mask = {.chunk = 1LL << 40}}).features, causal);
  EXPECT_EQ(lowered(tensors, {.mask = {.block_sparse = BlockSparse{.vertical_stride = 1}}}).features, causal);

  const KVCache plain = planned_cache();
  KVCache cache = plain;
  cache.position_shift = true;
  cache.beams.indirection = planned({2, 1, 192}, kInt32);
  cache.second_k = cache.second_v = planned({0, 48, 1, 64});
  const Tensors reading{.q = tensors.q, .out = tensors.out};
  const Options for_new_keys{
      .inputs = {.qkv_bias = {.k = planned({1, 64})}, .qk_norm = {.k = planned({64}, kFloat32)}}};
  EXPECT_EQ(lowered(reading, for_new_keys, &cache).features, lowered(reading, {}, &plain).features);
}

TEST(Lowering, InvariantFeaturesIgnoreTheBatchsBounds) {
  const KVCache cache = planned_cache();
  Options options{.mask = {.window = {.left = 7}, .prefix_lengths = planned({2}, kInt32)}, .batch_invariant = true};
  const rules::Features wide = lowered(planned_call(40, 40), options, &cache).features;
  options.sequences.max_kv_len = 4;
  EXPECT_EQ(lowered(planned_call(1, 1), options, &cache).features, wide);
}

TEST(Lowering, ARingLiftsTheBoundOfTheCapacity) {
  KVCache cache = planned_cache();
  cache.ring = Ring{};
  const rules::Problem p = lowered(planned_call(3, 3), {.mask = {.window = {.left = 99}, .sink_tokens = 4}}, &cache);
  EXPECT_EQ((std::array{p.cache.ring_start, p.cache.ring_size, p.reach_left}), (std::array{4, 188, 95}));
  EXPECT_EQ(p.max_kv_len, kMaxTokens - 1);
}

TEST(Lowering, OnlyAViewOfTheSamePagesIsLatent) {
  Arena arena;
  KVCache cache = planned_cache();
  cache.k = cache.v = arena.filled(kBFloat16, {2, 4, 1, 64}, 0);
  const Tensors reading{.q = planned({2, 1, 4, 64}), .out = planned({2, 1, 4, 64})};
  EXPECT_TRUE(lowered(reading, {}, &cache).features.latent);
  cache.v_page_table = cache.page_table;
  EXPECT_FALSE(lowered(planned_call(1, 1), {}, &cache).features.latent);

  cache = planned_cache();
  EXPECT_FALSE(lowered(reading, {}, &cache).features.latent);
  cache.v.shape[3] = 32;
  EXPECT_TRUE(lowered({.q = reading.q, .out = planned({2, 1, 4, 32})}, {}, &cache).features.latent);
}

TEST(Lowering, AFirstPoolOfOnePageTakesTheSecondsStrides) {
  KVCache cache = planned_cache();
  cache.second_k = cache.second_v = cache.k;
  cache.k.shape[0] = cache.v.shape[0] = 1;
  EXPECT_EQ(lowered(planned_call(1, 1), {}, &cache).k.batch, 48 * 64 * 2);
}

TEST(Explain, NamesTheChoiceAndWhatWasPassedOver) {
  const std::string text = explain(planned_call(3, 5));
  EXPECT_TRUE(text.starts_with("cpu")) << text;
  EXPECT_TRUE(text.ends_with("not cuda: the tensors are on cpu\nnot reference: it runs only when named")) << text;
  EXPECT_TRUE(explain(planned_call(3, 5), Options{}, {.backend = Backend::kReference}).starts_with("reference"));
  EXPECT_TRUE(explain(planned_call(0, 5)).starts_with("nothing to run"));
}

TEST(Explain, RefusesWhatTheCallWould) {
  Tensors tensors = planned_call(3, 5);
  EXPECT_EQ(workspace_bytes(tensors), 0U);
  for (Tensor* tensor : {&tensors.q, &tensors.k, &tensors.v, &tensors.out}) tensor->device = Device::cuda();
  EXPECT_THROW(explain(tensors, Options{}, {.backend = Backend::kCpu}), std::invalid_argument);
  tensors.v.dtype = kFloat16;
  EXPECT_THROW(workspace_bytes(tensors), TypeError);
}

}  // namespace
}  // namespace foveal::test
