// What only the reference does: float64, and conversions of its own.
#include "support.h"

namespace foveal::test {
namespace {

using enum DType;

constexpr Context kReference{.backend = Backend::kReference};

double decode(DType dtype, std::uint16_t bits) { return reference::load(contiguous(&bits, dtype, {1}), {}); }

int encode(DType dtype, double value) {
  std::uint16_t bits = 0;
  reference::store(contiguous(&bits, dtype, {1}), {}, value);
  return bits;
}

TEST(Reference, DecodesLandmarks) {
  EXPECT_EQ(decode(kFloat16, 0x3C00), 1);
  EXPECT_EQ(decode(kFloat16, 0xFBFF), -65504);
  EXPECT_EQ(decode(kFloat16, 0x0001), 0x1p-24);
  EXPECT_EQ(decode(kFloat16, 0x7C00), kInf);
  EXPECT_TRUE(std::isnan(decode(kFloat16, 0x7C01)));
  EXPECT_EQ(decode(kBFloat16, 0xC049), -3.140625);
  EXPECT_EQ(decode(kBFloat16, 0x0001), 0x1p-133);
  EXPECT_EQ(decode(kBFloat16, 0xFF80), -kInf);
}

TEST(Reference, RoundsOnceToNearestEven) {
  for (const auto& [dtype, infinity] : {std::pair{kFloat16, 0x7C00}, std::pair{kBFloat16, 0x7F80}}) {
    for (int bits = 0; bits + 1 < infinity; ++bits) {
      const double value = decode(dtype, bits), tie = (value + decode(dtype, bits + 1)) / 2;
      ASSERT_EQ(encode(dtype, -value), bits | 0x8000);
      ASSERT_EQ(encode(dtype, std::nextafter(tie, 0)), bits);
      ASSERT_EQ(encode(dtype, tie), bits + bits % 2);
      ASSERT_EQ(encode(dtype, std::nextafter(tie, kInf)), bits + 1);
    }
    EXPECT_EQ(encode(dtype, 1e300), infinity);
    EXPECT_TRUE(std::isnan(decode(dtype, encode(dtype, kNaN))));
  }
  EXPECT_EQ(encode(kFloat16, 65519), 0x7BFF);
  EXPECT_EQ(encode(kFloat16, 65520), 0x7C00);
}

TEST(Reference, KeepsFloat64Precision) {
  Arena arena;
  const Tensors tensors{arena.filled(kFloat64, {1, 1, 1, 1}, 1), arena.listed(kFloat64, {1, 2, 1, 1}, {0, std::log(2)}),
                        arena.listed(kFloat64, {1, 2, 1, 1}, {0, 1}), arena.filled(kFloat64, {1, 1, 1, 1}, kNaN),
                        arena.filled(kFloat64, {1, 1, 1}, kNaN)};
  attention(tensors, {}, kReference);
  EXPECT_TRUE(near(values_of(tensors.out), {2.0 / 3}, 1e-15));
  EXPECT_TRUE(near(values_of(tensors.lse), {std::log(3)}, 1e-15));
}

TEST(Reference, AttendsToTheKeyAsTheCacheStoresIt) {
  Arena arena;
  constexpr double kCos = 1 + 0x1p-10;  // bfloat16 rounds it to 1
  const Tensor x = arena.listed(kBFloat16, {1, 1, 1, 2}, {1, 0});
  const KVCache cache{arena.filled(kBFloat16, {1, 1, 1, 2}, kNaN), arena.filled(kBFloat16, {1, 1, 1, 2}, kNaN),
                      arena.ints({0})};
  const Tensors tensors{x, x, x, arena.filled(kFloat64, {1, 1, 1, 2}, kNaN), arena.filled(kFloat64, {1, 1, 1}, kNaN)};
  const Options options{.rope = {.table = arena.listed(kFloat32, {1, 1, 2}, {kCos, 0})}, .score = {.scale = 1}};
  cached_attention(tensors, cache, options, kReference);
  EXPECT_EQ(values_of(tensors.lse), Values{kCos});
}

}  // namespace
}  // namespace foveal::test
