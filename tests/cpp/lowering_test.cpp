// The Problem that kernels get, the rules on values that only a GPU would meet, and explain.
#include "core/lower.h"
#include "rules/address.h"
#include "rules/visibility.h"
#include "support.h"

namespace foveal::test {
namespace {

using enum DType;

Tensor planned(Shape shape, DType dtype = kBFloat16) { return contiguous(nullptr, dtype, shape); }

Tensors planned_call(int q_len, int kv_len) {
  return {planned({2, q_len, 4, 64}), planned({2, kv_len, 1, 64}), planned({2, kv_len, 1, 64}),
          planned({2, q_len, 4, 64})};
}

rules::Problem lowered(const Tensors& tensors, const Options& options = {}, const KVCache* cache = nullptr) {
  const core::Call call{tensors, cache, options};
  return core::lower(call, core::validate(call, Backend::kAuto, core::Purpose::kPlan));
}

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
  const KVCache cache{planned({9, 48, 1, 64}), planned({9, 48, 1, 64}), planned({2}, kInt32), planned({2, 4}, kInt32)};
  const rules::Problem p = lowered(planned_call(3, 3), {.sequences = {.max_kv_len = 100}}, &cache);
  EXPECT_TRUE(p.new_k.data != nullptr && p.cache_lengths && p.features.paged);
  EXPECT_TRUE(p.lse.data == nullptr && !p.left_padding && !p.lengths_include_new);
  EXPECT_EQ(p.kv_rows, 192);
  EXPECT_EQ(p.max_kv_len, 100);
}

TEST(Rules, TheBandAgreesWithItsDefinition) {
  for (const Causal causal : {Causal::kNone, Causal::kBottomRight, Causal::kTopLeft}) {
    for (const auto& [q_len, kv_len] : {std::pair{5, 9}, std::pair{9, 5}, std::pair{1, 7}}) {
      const rules::Problem p = lowered(planned_call(q_len, kv_len), {.mask = {.causal = causal, .window = {2, 1}}});
      const auto band = rules::Band::of(p, rules::sequence_of(p.features, p, 0));
      for (int key = 0; key < kv_len; ++key) {
        int viewers = 0;
        for (int row = 0; row < q_len; ++row) {
          const int ahead = key - (causal == Causal::kTopLeft ? row : kv_len - q_len + row);
          const bool sees = -2 <= ahead && ahead <= (causal == Causal::kNone ? 1 : 0);
          EXPECT_EQ(band.seen_by(p.features, p, row).contains(key), sees);
          viewers += sees ? 1 : 0;
        }
        EXPECT_EQ(band.seen_by_any(p.features, p, {0, q_len}).contains(key), viewers > 0);
        EXPECT_EQ(band.seen_by_all(p.features, p, {0, q_len}).contains(key), viewers == q_len);
      }
    }
  }
}

TEST(Rules, ASequenceWithAFaultHasNoTokensButKeepsItsRows) {
  Arena arena;
  for (const auto& [length, fault] : {std::pair{-1, kBadLength}, std::pair{14, kBadLength},
                                      std::pair{0x7FFFFFFF, kBadLength}, std::pair{8, kBadPosition}}) {
    const KVCache cache{planned({2, 16, 1, 64}), planned({2, 16, 1, 64}), arena.ints({7, double(length)})};
    const rules::Problem p = lowered(planned_call(3, 3), {.rope = {planned({10, 32, 2}, kFloat32)}}, &cache);
    const rules::Sequence good = rules::sequence_of(p.features, p, 0), bad = rules::sequence_of(p.features, p, 1);
    EXPECT_TRUE(good.fault == 0 && good.q_len == 3 && good.keys.size() == 10);
    EXPECT_EQ(bad.fault, fault);
    EXPECT_TRUE(bad.q_len == 0 && bad.keys.empty() && bad.rows == 3);
  }
}

TEST(Rules, PageOffsetsDoNotWrapAt32Bits) {
  Arena arena;
  const KVCache cache{planned({131080, 16, 8, 128}), planned({131080, 16, 8, 128}), arena.ints({20}),
                      arena.listed(kInt32, {1, 2}, {131080, 131079})};
  const rules::Problem p = lowered({.q = planned({1, 1, 8, 128}), .out = planned({1, 1, 8, 128})}, {}, &cache);
  const rules::Sequence s = rules::sequence_of(p.features, p, 0);
  const rules::Slot slot = rules::slot_of(p.features, p, s, 19);
  EXPECT_EQ(slot.page * p.k.batch + slot.token * p.k.token, 131079LL * 32768 + 3 * 2048);
  EXPECT_TRUE(rules::exists(p.features, p, slot));
  EXPECT_FALSE(rules::exists(p.features, p, rules::slot_of(p.features, p, s, 15)));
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
