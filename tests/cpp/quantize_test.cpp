// The conversions of src/rules against the reference's, and 8-bit results that can be worked out by hand.
#include "rules/quantize.h"

#include "support.h"

namespace foveal::test {
namespace {

using enum DType;
using rules::bits_of;
using rules::float_of;

std::vector<int> bytes_in(const Tensor& tensor) {
  const auto* first = static_cast<const u8*>(tensor.data);
  return {first, first + tensor.shape[0] * tensor.strides[0]};
}

// Every tie of these formats is a bfloat16, so those and their neighbours stand on both sides of every boundary.
template <class Visit>
void for_each_boundary(Visit visit) {
  for (u32 high = 0; high < 1 << 16; ++high) {
    for (const u32 step : {-1U, 0U, 1U}) visit(float_of((high << 16) + step));
  }
}

TEST(Conversions, KnownCodes) {
  static_assert(rules::to_e4m3(1) == 0x38 && rules::to_e4m3(-0.0F) == 0x80 && rules::to_e4m3(0x1p-9F) == 1);
  static_assert(rules::to_e4m3(17) == rules::to_e4m3(16) && rules::to_e4m3(19) == rules::to_e4m3(20));
  static_assert(rules::to_e4m3(0x1p-10F) == 0 && rules::to_e4m3(-kInfinity) == 0xfe && rules::from_e4m3(0x7e) == 448);
  static_assert(rules::to_int8(2.5F) == 2 && rules::to_int8(300) == 127 && rules::to_int8(-300) == 0x80);
  EXPECT_EQ(rules::to_e4m3(float(kNaN)), rules::kNanE4M3);
  EXPECT_EQ(rules::to_int8(float(kNaN)), 0);
  EXPECT_EQ(rules::larger_magnitude(1, -2), 2);
  EXPECT_TRUE(std::isnan(rules::larger_magnitude(kInfinity, float(kNaN))));
}

TEST(Conversions, EightBitsAgreeWithTheReference) {
  for (const auto& [element, dtype] : {std::pair{rules::Element::kE4M3, kFloat8E4M3}, {rules::Element::kInt8, kInt8}}) {
    u8 code = 0;
    const Tensor memory = contiguous(&code, dtype, {1});
    for_each_boundary([&, element = element](float x) {
      reference::store(memory, {}, x);
      ASSERT_EQ(rules::to_code(element, x), code) << x;
      ASSERT_TRUE(near({rules::from_code(element, code)}, {reference::load(memory, {})}, 0));
    });
  }
}

TEST(Conversions, FourBitsAgreeWithTheReferenceUnderEveryScale) {
  u8 pair = 0;
  const Tensor memory = contiguous(&pair, kFloat4E2M1x2, {1});
  for (u8 code = 1; code < rules::kNanE4M3; ++code) {
    const float scale = rules::from_e4m3(code);
    for (int quarters = 1; quarters < 32; ++quarters) {
      for (const u32 step : {-1U, 0U, 1U}) {
        const float x = float_of(bits_of(scale * float(quarters) / 4) + step);
        reference::store_pair(memory, {}, double(x) / scale, double(-x) / scale);
        ASSERT_EQ(rules::to_e2m1(x, scale) | rules::to_e2m1(-x, scale) << 4, pair) << x << " / " << scale;
      }
    }
  }
  EXPECT_EQ(rules::to_e2m1(-1e-9F, 0), 0);
  EXPECT_EQ(rules::to_e2m1(-1, float(kNaN)), 0);
}

TEST(Conversions, TheReciprocalIsCorrectlyRounded) {
  struct Math {
    static float fma(float a, float b, float c) { return std::fma(a, b, c); }
  };
  for (u32 bits = bits_of(1); bits <= bits_of(2); ++bits) {
    const float x = float_of(bits);
    if (rules::exact_reciprocal<Math>(x) != 1 / x) FAIL() << std::hexfloat << x;
  }
  for (const float x : {0x1p-120F, 0x1.3p-120F, 0x1.fffffep119F, 0x1p120F}) {
    EXPECT_EQ(rules::exact_reciprocal<Math>(x), 1 / x);
  }
}

TEST(Conversions, BlockScalesLieInTiles) {
  EXPECT_EQ(rules::nvfp4_scale_offset(1, 3, 6), 16 + 3);
  EXPECT_EQ(rules::nvfp4_scale_offset(32, 4, 6), 512 + 4);
  EXPECT_EQ(rules::nvfp4_scale_offset(128 + 127, 5, 6), 3 * 512 + 31 * 16 + 3 * 4 + 1);
}

class KnownCodes : public testing::TestWithParam<Backend>, public Arena {
 protected:
  static Context context() { return {.backend = GetParam()}; }

  Tensor pairs(Shape shape) {
    Tensor tensor = filled(kInt8, shape, -1);
    tensor.dtype = kFloat4E2M1x2;
    return tensor;
  }
  // With one key, the result is its value.
  Tensors passing(const Values& value, const Tensor& out) {
    return {filled(kFloat32, {1, out.shape[1], 1, 1}, 0), filled(kFloat32, {1, 1, 1, 1}, 0),
            listed(kFloat32, {1, 1, 1, std::ssize(value)}, value), out};
  }
};

TEST_P(KnownCodes, EachInputHasItsScales) {
  const Tensors t{filled(kFloat8E4M3, {2, 1, 2, 1}, 2), filled(kFloat8E4M3, {2, 1, 1, 1}, 4),
                  filled(kFloat8E4M3, {2, 1, 1, 1}, 2), filled(kFloat16, {2, 1, 2, 1}, kNaN),
                  filled(kFloat32, {2, 2, 1}, kNaN)};
  const QKV scales{.q = floats({1, 2}), .k = floats({0.125}), .v = listed(kFloat32, {2, 1}, {3, 5})};
  attention(t, {.quantization = {.qkv_scales = scales}}, context());
  EXPECT_TRUE(near(values_of(t.out), {6, 6, 10, 10}, 0));
  EXPECT_TRUE(near(values_of(t.lse), {1, 2, 1, 2}, 1e-2));
}

TEST_P(KnownCodes, NewTokensAreRoundedSaturatedAndReadAsStored) {
  for (const auto& [dtype, codes] : {std::pair{kInt8, Values{2, 19, 127, -128}}, {kFloat8E4M3, {2.5, 20, 448, -448}}}) {
    Tensors t = passing({1.25, 9.5, 1000, -1000}, filled(kFloat32, {1, 1, 1, 4}, kNaN));
    t.q = filled(kFloat32, {1, 1, 1, 1}, 1);
    t.k = filled(kFloat32, {1, 1, 1, 1}, 0.26);
    t.lse = filled(kFloat32, {1, 1, 1}, kNaN);
    const KVCache cache{.k = filled(dtype, {1, 1, 1, 1}, 0),
                        .v = filled(dtype, {1, 1, 1, 4}, 0),
                        .lengths = ints({0}),
                        .k_scale = floats({0.125}),
                        .v_scale = floats({0.5})};
    cached_attention(t, cache, {}, context());
    EXPECT_TRUE(near(values_of(cache.k), {2}, 0));
    EXPECT_TRUE(near(values_of(cache.v), codes, 0));
    EXPECT_TRUE(near(values_of(t.out), {codes[0] / 2, codes[1] / 2, codes[2] / 2, codes[3] / 2}, 1e-4));
    EXPECT_TRUE(near(values_of(t.lse), {0.25}, 1e-6));
  }
}

TEST_P(KnownCodes, ALatentCacheHasOneScale) {
  KVCache cache{.k = filled(kInt8, {1, 1, 1, 2}, 2), .lengths = ints({1}), .k_scale = floats({3})};
  cache.v = cache.k;
  cache.v.shape[3] = 1;
  const Tensors t{.q = filled(kFloat32, {1, 1, 1, 2}, 0), .out = filled(kFloat32, {1, 1, 1, 1}, kNaN)};
  cached_attention(t, cache, {}, context());
  EXPECT_TRUE(near(values_of(t.out), {6}, 1e-6));
}

TEST_P(KnownCodes, AnFp8OutputIsScaledAndSaturates) {
  const Tensors t = passing({0.53, -9.4, 300}, filled(kFloat8E4M3, {1, 2, 1, 3}, kNaN));
  attention(t, {.sequences = {.q_lengths = ints({1})}, .quantization = {.out_scale = floats({2})}}, context());
  EXPECT_TRUE(near(values_of(t.out), {1, -18, 448, 0, 0, 0}, 0));
}

TEST_P(KnownCodes, Nvfp4) {
  Values value{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -6, 0.2, 0.8, 2.4, 2.6, 4.9, 5.1};
  value.resize(32);
  const Tensors t = passing(value, pairs({1, 2, 1, 16}));
  const Tensor scales = filled(kFloat8E4M3, {256, 4}, kNaN);
  const Quantization quantization{.out_scale = floats({2}), .out_block_scales = scales, .first_out_token = 128 + 33};
  attention(t, {.sequences = {.q_lengths = ints({1})}, .quantization = quantization}, context());

  std::vector codes{0x10, 0x32, 0x54, 0x76, 0xf9, 0x20, 0x54, 0x76};
  codes.resize(32);
  EXPECT_EQ(bytes_in(t.out), codes);
  std::vector<int> tiles(1024, rules::kNanE4M3);
  const int first = 512 + 16 + 4;
  tiles[first] = rules::to_e4m3(2);
  tiles[first + 1] = tiles[first + 16] = tiles[first + 17] = 0;
  EXPECT_EQ(bytes_in(scales), tiles);
}

INSTANTIATE_TEST_SUITE_P(Host, KnownCodes, testing::Values(Backend::kReference, Backend::kCpu));

}  // namespace
}  // namespace foveal::test
