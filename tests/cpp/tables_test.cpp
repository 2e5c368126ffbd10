// The tables of RoPE, ALiBi and logn, against values worked out by hand.
#include "foveal/tables.h"

#include <numbers>
#include <string>
#include <utility>

#include "support.h"

namespace foveal::test {
namespace {

using enum DType;

constexpr double kTurn = 2 * std::numbers::pi;

class Tables : public testing::Test, public Arena {
 protected:
  // The angles at position 1, of four pairs, and then their magnitude.
  Values spectrum(const RopeFrequencies& frequencies, int positions = 2) {
    const Tensor table = filled(kFloat32, {positions, 4, 2}, kNaN);
    fill_rope_table(table, frequencies);
    const Values turns = values_of(table);
    Values result;
    for (int pair = 4; pair < 8; ++pair) result.push_back(std::atan2(turns[2 * pair + 1], turns[2 * pair]));
    result.push_back(turns[0]);
    return result;
  }
  Values slopes(int heads, HeadShard shard = {}) {
    const Tensor tensor = filled(kFloat32, {heads}, kNaN);
    fill_alibi_slopes(tensor, shard);
    return values_of(tensor);
  }

  template <class Fill>
  static testing::AssertionResult refused(Fill fill, const std::string& words) {
    try {
      fill();
    } catch (const std::invalid_argument& error) {
      if (std::string(error.what()).find(words) != std::string::npos) return testing::AssertionSuccess();
      return testing::AssertionFailure() << "the message is: " << error.what();
    }
    return testing::AssertionFailure() << "it was accepted";
  }
};

testing::AssertionResult is(const Values& actual, const Values& expected) { return near(actual, expected, 1e-7); }

TEST_F(Tables, LinearScalingSlowsEveryPair) {
  EXPECT_TRUE(is(spectrum({}), {1, 0.1, 0.01, 0.001, 1}));
  EXPECT_TRUE(is(spectrum({.theta = 16, .scaling = LinearScaling{4}}), {0.25, 0.125, 0.0625, 0.03125, 1}));
}

TEST_F(Tables, DynamicNtkRaisesThetaBeyondTheTrainedLength) {
  const DynamicNtkScaling ntk{.factor = 2, .trained_length = 2};
  EXPECT_TRUE(is(spectrum({.scaling = ntk}), {1, 0.1, 0.01, 0.001, 1}));
  const Values stretched{1, 0.1 / 2, 0.01 / 4, 0.001 / 8, 1};  // 2 * 9 / 2 - 2 + 1 = 8, and 8^(4/3) = 2^4
  EXPECT_TRUE(is(spectrum({.scaling = ntk, .length = 9}), stretched));
  EXPECT_TRUE(is(spectrum({.scaling = ntk, .length = 9}, 9), stretched));
}

TEST_F(Tables, Llama3SlowsThePairsThatTurnTooLittle) {
  const double kept = (1000 * 0.01 / kTurn - 1) / 3;  // the pairs make 159, 15.9, 1.59 and 0.159 turns
  EXPECT_TRUE(is(spectrum({.scaling = Llama3Scaling{.trained_length = 1000}}),
                 {1, 0.1, 0.01 * (kept + (1 - kept) / 8), 0.001 / 8, 1}));
  EXPECT_TRUE(is(spectrum({.scaling = Llama3Scaling{.trained_length = 1000, .high_freq_factor = 1}}),
                 {1, 0.1, 0.01, 0.001 / 8, 1}));
}

// 32 turns in 4096 positions fall on pair 1.31, and one turn on pair 2.81.
TEST_F(Tables, YarnRampsBetweenItsBetas) {
  YarnScaling yarn{.factor = 4, .trained_length = 4096};
  EXPECT_TRUE(is(spectrum({.scaling = yarn}), {1, 0.1, 0.00625, 0.00025, 1 + 0.1 * std::log(4)}));
  yarn.truncate = false;
  yarn.mscale_all_dim = 1;
  const double share = (2 - std::log10(4096 / kTurn / 32)) / std::log10(32);
  EXPECT_TRUE(is(spectrum({.scaling = yarn}), {1, 0.1, 0.01 * (1 - 0.75 * share), 0.00025, 1}));
  yarn.magnitude = 1.5;
  EXPECT_EQ(spectrum({.scaling = yarn}).back(), 1.5);
}

TEST_F(Tables, LongRopeSwitchesByLength) {
  const LongRopeScaling scaling{.factor = 4,
                                .trained_length = 16,
                                .short_factors = {1, 1, 2, 2},
                                .long_factors = {2, 4, 5, 10},
                                .long_magnitude = 2};
  EXPECT_TRUE(is(spectrum({.scaling = scaling}, 16), {1, 0.1, 0.005, 0.0005, std::sqrt(1.5)}));
  EXPECT_TRUE(is(spectrum({.scaling = scaling, .length = 17}, 99), {0.5, 0.025, 0.002, 0.0001, 2}));
}

TEST_F(Tables, NoTableOutgrowsTheLengthsThatItsFrequenciesServe) {
  const LongRopeScaling longrope{2, 8, {1, 1, 1, 1}, {1, 2, 3, 4}};
  const DynamicNtkScaling ntk{2, 8};
  const std::pair<RopeFrequencies, int> cases[] = {{{.scaling = longrope}, 8},
                                                   {{.scaling = longrope, .length = 3}, 8},
                                                   {{.scaling = ntk}, 8},
                                                   {{.scaling = ntk, .length = 3}, 8},
                                                   {{.scaling = ntk, .length = 11}, 11}};
  for (const auto& each : cases) {
    EXPECT_EQ(max_rope_positions(each.first), each.second);
    EXPECT_NO_THROW(spectrum(each.first, each.second));
    EXPECT_TRUE(refused([&] { spectrum(each.first, each.second + 1); }, "pass the longer sequence's length"));
  }
  EXPECT_EQ(max_rope_positions({.scaling = longrope, .length = 9}), std::nullopt);
  EXPECT_EQ(max_rope_positions({.length = 9}), std::nullopt);
}

TEST_F(Tables, AnglesStayAccurateAtAMillion) {
  std::vector<float> table(4'000'004);
  fill_rope_table(contiguous(table.data(), kFloat32, {1'000'001, 2, 2}));
  // The cosines and sines of 10^6 and of 10^4.
  EXPECT_TRUE(
      is(Values(table.end() - 4, table.end()), {0.936752127533, -0.349993502171, -0.952155368259, -0.305614388888}));
}

TEST_F(Tables, AlibiSlopesInterleaveBeyondAPowerOfTwo) {
  EXPECT_EQ(slopes(4), (Values{0x1p-2, 0x1p-4, 0x1p-6, 0x1p-8}));
  EXPECT_EQ(slopes(6), (Values{0x1p-2, 0x1p-4, 0x1p-6, 0x1p-8, 0x1p-1, 0x1p-3}));
  EXPECT_EQ(slopes(3, {.rank = 1, .ranks = 2}), (Values{0x1p-8, 0x1p-1, 0x1p-3}));
}

TEST_F(Tables, LognGrowsBeyondTheTrainedLength) {
  const Tensor table = filled(kFloat32, {4}, kNaN);
  fill_logn_table(table, 2);
  EXPECT_TRUE(is(values_of(table), {1, 1, std::log2(3), 2}));
}

TEST_F(Tables, RefuseWhatHasNoTable) {
  const auto rope = [&](const RopeFrequencies& frequencies) { return [=, this] { spectrum(frequencies); }; };
  EXPECT_TRUE(refused(rope({.theta = kNaN}), "theta is nan; it must be finite and above 0"));
  EXPECT_TRUE(refused(rope({.scaling = LinearScaling{0}}), "factor is 0"));
  EXPECT_TRUE(refused(rope({.scaling = YarnScaling{.factor = 2}}), "trained_length is 0"));
  EXPECT_TRUE(refused(rope({.scaling = Llama3Scaling{.high_freq_factor = 0.5}}), "high_freq_factor is 0.5"));
  EXPECT_TRUE(refused(rope({.scaling = LongRopeScaling{2, 8, {1, 1}}}), "short_factors has 2 entries; it must have 4"));
  EXPECT_TRUE(refused(rope({.scaling = LongRopeScaling{2, 8, {1, 1, 1, 1}, {1, 0, 1, 1}}}), "long_factors[1] is 0"));
  EXPECT_TRUE(refused(rope({.scaling = LinearScaling{1e-320}}), "they must give finite angles"));
  EXPECT_TRUE(refused(rope({.scaling = YarnScaling{.trained_length = 8, .magnitude = 1e39}}), "magnitude is 1e+39"));
  EXPECT_TRUE(refused([] { fill_rope_table(contiguous(nullptr, kFloat32, {0, 1LL << 40, 2})); }, "from 0 to 288"));
  EXPECT_TRUE(refused([] { fill_rope_table(contiguous(nullptr, kFloat32, {1LL << 60, 0, 2})); }, "positions; it must"));
  EXPECT_TRUE(refused([&] { slopes(2, {.rank = 2, .ranks = 2}); }, "rank is 2; it must be from 0 to 1"));
  EXPECT_TRUE(refused([&] { fill_logn_table(filled(kFloat32, {4}, 0), 1); }, "trained_length is 1"));
  EXPECT_TRUE(refused([&] { fill_rope_table(filled(kFloat16, {4, 2, 2}, 0)); }, "it must be float32"));
  EXPECT_TRUE(refused([] { fill_alibi_slopes(contiguous(nullptr, kFloat32, {4}, Device::cuda())); }, "must be on cpu"));
}

}  // namespace
}  // namespace foveal::test
