// The rules with no kernel around them: against the reference, and on values that only a GPU would meet.
#include "planned.h"
#include "reference/sequence.h"
#include "rules/address.h"
#include "rules/bias.h"
#include "rules/pattern.h"

namespace foveal::test {
namespace {

using enum DType;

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

struct HostMath {
  static float log2(float x) { return std::log2(x); }
  static float load(rules::Element /*float32*/, const char* address) {
    return *reinterpret_cast<const float*>(address);
  }
};

// One sequence with a random choice of the masks and biases.
class DrawnScores : public Arena {
 public:
  static constexpr int kHeads = 2, kSlots = 96;

  explicit DrawnScores(int seed) : generator_(seed) {
    const int q_len = between(1, 40), kv_len = between(1, kSlots);
    const Tensor keys = planned({1, kv_len, 1, 8});
    tensors_ = {.q = planned({1, q_len, kHeads, 8}), .out = planned({1, q_len, kHeads, 8})};
    if (one_in(3)) {
      tensors_.k = tensors_.v = keys;
    } else {
      cache_ = {.k = keys, .v = keys, .lengths = ints({double(kv_len)}), .position_shift = one_in(3)};
      if (one_in(2)) cache_.left_padding = ints({double(between(0, kv_len))});
    }
    draw_band();
    draw_patterns(q_len, kv_len);
    draw_biases();
  }

  core::Call call() const { return {tensors_, cache_.k ? &cache_ : nullptr, options_}; }
  Range range_within(Range whole) {
    const int begin = between(whole.begin, whole.end - 1);
    return {begin, between(begin + 1, min(whole.end, begin + 12))};
  }

 private:
  int between(int least, int most) { return std::uniform_int_distribution(least, most)(generator_); }
  bool one_in(int count) { return between(1, count) == 1; }
  Tensor drawn(DType dtype, Shape shape, int least, int most) {
    return generated(dtype, shape, [&](const Index&) { return between(least, most); });
  }
  Tensor words(Shape shape) {
    return drawn(kInt32, shape, std::numeric_limits<int>::min(), std::numeric_limits<int>::max());
  }

  void draw_band() {
    Mask& mask = options_.mask;
    mask.causal = Causal(between(0, 2));
    if (one_in(2)) mask.window.left = between(0, 30);
    if (one_in(3)) mask.window.right = between(0, 9);
    if (one_in(3)) mask.chunk = between(1, 30);
    if (one_in(3)) mask.prefix_lengths = drawn(kInt32, {1}, 0, kSlots);
    if (one_in(2)) mask.sink_tokens = between(0, int(mask.window.left.value_or(9)));
  }

  void draw_patterns(int q_len, int kv_len) {
    Mask& mask = options_.mask;
    if (one_in(4)) mask.block_sparse = {between(1, 20), between(0, 3), between(1, 4), between(0, 5)};
    if (one_in(4)) {
      const int rows = between(1, 20), keys = between(1, 40);
      mask.block_map = {drawn(kBool, {kHeads, ceil_div(q_len, rows), ceil_div(kv_len, keys)}, 0, 1), rows, keys};
    }
    if (one_in(5)) mask.bit_mask = {words({kHeads, q_len, ceil_div(kv_len, 32)})};
    if (one_in(8)) mask.bit_mask = {words({256, 8}), BitMask::Layout::kTensorRtLlm, drawn(kInt32, {1}, 0, 200)};
    if (one_in(3) && mask.causal != Causal::kTopLeft) {
      mask.tree.words = words({1, q_len, ceil_div(q_len, 32)});
      if (!one_in(4)) mask.tree.depths = drawn(kInt32, {1, q_len}, 0, q_len - 1);
    }
  }

  void draw_biases() {
    Score& score = options_.score;
    if (one_in(2)) score.alibi = {random(kFloat32, {kHeads}), one_in(2), one_in(2)};
    if (one_in(3)) score.relative_bias = {random(kFloat32, {kHeads, between(4, 17)}), between(9, 40), one_in(2)};
    if (one_in(12)) score.relative_bias = {random(kFloat32, {kHeads, kSlots, kSlots})};
  }

  std::mt19937 generator_;
  Tensors tensors_;
  KVCache cache_;
  Options options_;
};

// What a kernel would add to each score of a row, by the token's index.
Values row_by_rules(const rules::Problem& p, const rules::Sequence& s, int head, int row) {
  const rules::Features f = p.features;
  const rules::Pattern pattern(f, p, s, head);
  const rules::RowBias<HostMath> bias(f, p, s, head, row);
  const Range band = rules::Band::of(p, s).seen_by(f, p, row);
  Values values(s.keys.end + s.skipped, -kInf);
  for (int key = band.begin; key < band.end; ++key) {
    const int bit = (key - band.begin) % 32;
    if ((pattern.shown_from(row, key - bit) >> bit & 1U) != 0) values[s.index_of(f, key)] = bias.at(key);
  }
  return values;
}

// Covers and lines let a kernel skip the work of single scores.
void expect_true_shortcuts(const rules::Problem& p, const rules::Sequence& s, int head, Range rows, Range keys) {
  const rules::Features f = p.features;
  const rules::Pattern pattern(f, p, s, head);
  const rules::Coverage coverage = pattern.coverage(rows, keys);
  for (int row = rows.begin; row < rows.end; ++row) {
    const rules::RowBias<HostMath> bias(f, p, s, head, row);
    const Range band = rules::Band::of(p, s).seen_by(f, p, row);
    for (int key = max(keys.begin, band.begin); key < min(keys.end, band.end); ++key) {
      const bool shown = (pattern.shown_from(row, key) & 1U) != 0;
      ASSERT_TRUE(shown ? coverage != rules::kEmpty : coverage != rules::kFull || f.bits != rules::BitLayout::kNone);
      if (!bias.is_linear(keys)) continue;
      ASSERT_NEAR(bias.linear_from(keys.begin).at(key - keys.begin), bias.at(key), 1e-4);
    }
  }
}

TEST(Rules, MasksAndBiasesAgreeWithTheReference) {
  for (int seed = 0; seed < 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    DrawnScores drawn(seed);
    const core::Call call = drawn.call();
    const rules::Problem p = lowered(call.tensors, call.options, call.cache);
    const rules::Sequence s = rules::sequence_of(p.features, p, 0);
    const reference::Sequence expected(call, 0);
    const int head = seed % DrawnScores::kHeads;
    for (int row = 0; row < s.q_len; ++row) {
      Values biases;
      for (int j = 0; j < expected.kv_len(); ++j) biases.push_back(expected.bias(head, row, j));
      ASSERT_TRUE(near(row_by_rules(p, s, head, row), biases, 1e-4)) << "in row " << row;
    }
    for (int tile = 0; tile < 20; ++tile) {
      expect_true_shortcuts(p, s, head, drawn.range_within({0, s.q_len}), drawn.range_within({0, s.keys.end}));
    }
  }
}

}  // namespace
}  // namespace foveal::test
