// The CPU backend's 8-bit caches, inputs, products and outputs.
#include "cpu_checks.h"
#include "rules/quantize.h"

namespace foveal::test {
namespace {

constexpr DType kCodes[] = {DType::kFloat8E4M3, DType::kInt8};
constexpr Precision kPrecisions[] = {Precision::kEightBit, Precision::kFp8};

double relative_error(const Tensor& actual, const Tensor& expected) {
  const Values a = values_of(actual), e = values_of(expected);
  double error = 0, size = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    error += (a[i] - e[i]) * (a[i] - e[i]);
    size += e[i] * e[i];
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

TEST(CpuEightBit, RandomCachesMatchTheReference) {
  for (unsigned seed = 3000; seed < 3120 && !HasFailure(); seed += FOVEAL_SEED_STEP) {
    SCOPED_TRACE(seed);
    expect_matches_reference(RandomCall(seed, kCodes[seed % 2]));
  }
}

// Such small calls scatter about the limits that long ones keep. A wrong key or scale costs far more.
TEST(CpuEightBit, ProductsCombineWithEveryFeature) {
  for (unsigned seed = 4000; seed < 4120 && !HasFailure(); seed += FOVEAL_SEED_STEP) {
    SCOPED_TRACE(seed);
    const auto draw = [&] {
      return RandomCall(seed, seed % 5 == 0 ? std::optional(kCodes[0]) : std::nullopt, kPrecisions[seed % 2]);
    };
    RandomCall call = draw();
    const Tensor expected = call.run(kReference).out;
    in_every_instruction_set([&] { EXPECT_LT(relative_error(call.run().out, expected), 0.1); });
    if (seed % 7 == 0) expect_same_bits_on_any_threads(draw());
  }
}

// The lower bound shows that the operands were rounded. Keys that a mask marks as padding hold NaN.
TEST(CpuEightBit, ProductsHaveTheErrorOfEightBits) {
  constexpr Int kKeys = 1100, kTokens = 1024, kZeroChannel = 7;
  Data data(5);
  const DType dtype = DType::kBFloat16;
  const Tensor offsets = data.normal(DType::kFloat32, {64});
  const Tensor k = filled(data.blank(dtype, {1, kKeys, 1, 64}), [&](const Index& i) {
    return i[1] < kTokens ? data.normal() + 8 * reference::load(offsets, i) : kNaN;
  });
  const Tensor v = filled(data.blank(dtype, {1, kKeys, 1, 64}), [&](const Index& i) {
    return i[1] >= kTokens ? kNaN : i[3] == kZeroChannel ? 0 : data.normal();
  });
  const Mask mask{.dense =
                      filled(data.blank(DType::kBool, {kKeys}), [](const Index& i) { return i[3] < kTokens ? 1 : 0; })};
  const Tensor q = data.normal(dtype, {1, 100, 2, 64});
  const auto run = [&](Precision precision, const Context& context = {}) {
    const Partial result{data.copy(q), data.blank(DType::kFloat32, {1, 2, 100})};
    attention({q, k, v, result.out, result.lse}, {.mask = mask, .quantization = {.precision = precision}}, context);
    return result;
  };

  const Partial expected = run(Precision::kNative, kReference);
  for (const Precision precision : kPrecisions) {
    in_every_instruction_set([&] {
      const Partial actual = run(precision);
      EXPECT_GT(relative_error(actual.out, expected.out), 0.03);
      EXPECT_LT(relative_error(actual.out, expected.out), precision == Precision::kFp8 ? 0.06 : 0.045);
      EXPECT_TRUE(near(values_of(actual.lse), values_of(expected.lse), 0.02));
      EXPECT_EQ(reference::load(actual.out, {0, 3, 1, kZeroChannel}), 0);
    });
  }
}

// Decode multiplies the codes exactly, and prefill rounds only the weights.
TEST(CpuEightBit, InputsBringTheirOwnScales) {
  for (const Int queries : {1, 70}) {
    Data data(6);
    Tensors tensors{.q = data.normal(DType::kFloat8E4M3, {2, queries, 4, 40}, true),
                    .k = data.normal(DType::kFloat8E4M3, {2, 300, 2, 40}),
                    .v = data.normal(DType::kFloat8E4M3, {2, 300, 2, 24})};
    const Options options{.quantization = {.qkv_scales = {.q = data.uniform({2, 4}, 2, 4),
                                                          .k = data.uniform({2, 2}, 0.1, 0.5),
                                                          .v = data.uniform({2}, 1, 9)}}};
    const Tensor expected = tensors.out = data.blank(DType::kFloat16, {2, queries, 4, 24});
    attention(tensors, options, kReference);
    in_every_instruction_set([&] {
      tensors.out = data.blank(DType::kFloat16, {2, queries, 4, 24});
      attention(tensors, options);
      EXPECT_LT(relative_error(tensors.out, expected), queries == 1 ? 1e-3 : 0.04);
    });
  }
}

// With one key, a row is that key's value.
TEST(CpuEightBit, EveryCodeIsReadExactly) {
  std::vector<std::uint8_t> bytes(256);
  std::iota(bytes.begin(), bytes.end(), 0);
  Data data(7);
  for (const DType codes : kCodes) {
    const KVCache cache{.k = filled(data.blank(codes, {1, 1, 1, 16}), [](const Index&) { return 1; }),
                        .v = contiguous(bytes.data(), codes, {1, 1, 1, 256}),
                        .lengths = data.indices({1}),
                        .k_scale = data.uniform({1}, 1, 1),
                        .v_scale = data.uniform({1}, 1, 1)};
    in_every_instruction_set([&] {
      const Tensor out = data.blank(DType::kFloat32, {1, 1, 1, 256});
      cached_attention({.q = data.normal(DType::kFloat32, {1, 1, 1, 16}), .out = out}, cache);
      expect_close(out, cache.v, 0);
    });
  }
}

// The floats are every bfloat16, which includes every tie between two codes, and their neighbours.
TEST(CpuEightBit, AnAppendStoresTheCodesOfTheRules) {
  constexpr Int kChannels = 3 * 128, kTokens = 512;
  std::vector<std::uint32_t> bits;
  for (std::uint32_t i = 0; i < 1 << 16; ++i) bits.insert(bits.end(), {(i << 16) - 1, i << 16, (i << 16) + 1});
  const Tensor floats = contiguous(bits.data(), DType::kFloat32, {1, kTokens, 1, kChannels});
  Data data(9);
  const Tensor q = data.normal(DType::kFloat32, {1, 1, 1, kChannels});
  for (const DType dtype : kCodes) {
    const auto element = dtype == DType::kInt8 ? rules::Element::kInt8 : rules::Element::kE4M3;
    std::vector<std::uint8_t> expected(bits.size());
    std::ranges::transform(bits, expected.begin(), [&](auto x) { return rules::to_code(element, rules::float_of(x)); });
    in_every_instruction_set([&] {
      std::vector<std::uint8_t> k(bits.size()), v(bits.size());
      const KVCache cache{.k = contiguous(k.data(), dtype, {1, kTokens, 1, kChannels}),
                          .v = contiguous(v.data(), dtype, {1, kTokens, 1, kChannels}),
                          .lengths = data.indices({0}),
                          .k_scale = data.uniform({1}, 1, 1),
                          .v_scale = data.uniform({1}, 1, 1)};
      cached_attention({.q = q, .k = floats, .v = floats, .out = data.copy(q)}, cache);
      EXPECT_TRUE(k == expected && v == expected);
    });
  }
}

// Here the LSE is one product. A scale that went into a bfloat16 query would round it again.
TEST(CpuEightBit, TheKeysScaleCostsNoAccuracy) {
  Data data(10);
  const Tensor q = data.normal(DType::kBFloat16, {1, 40, 1, 32});
  const KVCache cache{.k = data.normal(DType::kFloat8E4M3, {1, 1, 1, 32}),
                      .v = data.normal(DType::kFloat8E4M3, {1, 1, 1, 32}),
                      .lengths = data.indices({1}),
                      .k_scale = data.uniform({1}, 1.1, 1.9)};
  const auto lse_of = [&](const Context& context) {
    const Tensor lse = data.blank(DType::kFloat32, {1, 1, 40});
    cached_attention({.q = q, .out = data.copy(q), .lse = lse}, cache, {}, context);
    return lse;
  };
  in_every_instruction_set([&] { expect_close(lse_of({}), lse_of(kReference), tolerance(DType::kFloat32)); });
}

// One key again, so that no rounding of the softmax moves a code. The batch has prefill, decode and blank rows.
TEST(CpuEightBit, OutputsHaveTheReferencesBits) {
  constexpr Int kRows = 45, kChannels = 48;
  Data data(8);
  Tensors tensors{.q = data.normal(DType::kBFloat16, {3, kRows, 2, 16}),
                  .k = data.normal(DType::kBFloat16, {3, 1, 2, 16}),
                  .v = data.normal(DType::kBFloat16, {3, 1, 2, kChannels})};
  for (const DType dtype : {DType::kFloat8E4M3, DType::kFloat4E2M1x2}) {
    const auto run = [&](const Context& context) {
      const Int width = dtype == DType::kFloat8E4M3 ? kChannels : kChannels / 2, out_bytes = 3 * kRows * 2 * width;
      std::vector<std::uint8_t> bytes(out_bytes + 256 * 8, 0x55);
      tensors.out = contiguous(bytes.data(), dtype, {3, kRows, 2, width});
      Options options{
          .sequences = {.q_lengths = data.indices({kRows, 2, 40})},
          .quantization = {.out_scale = filled(data.blank(DType::kFloat32, {1}), [](const Index&) { return 320; })}};
      if (dtype == DType::kFloat4E2M1x2) {
        options.quantization.out_block_scales = contiguous(&bytes[out_bytes], DType::kFloat8E4M3, {256, 8});
        options.quantization.first_out_token = 9;
      }
      attention(tensors, options, context);
      return bytes;
    };
    const std::vector<std::uint8_t> expected = run(kReference);
    in_every_instruction_set([&] { EXPECT_TRUE(run({}) == expected); });
  }
}

}  // namespace
}  // namespace foveal::test
