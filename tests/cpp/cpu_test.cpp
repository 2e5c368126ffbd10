// The CPU backend against the reference, in every instruction set that this machine has.
#include "cpu_checks.h"

namespace foveal::test {
namespace {

#ifdef __aarch64__
TEST(Cpu, ArmHasNeon) { EXPECT_STREQ(cpu::instruction_set().name, "NEON"); }
#endif

TEST(Cpu, RandomCallsMatchTheReference) {
  for (unsigned seed = 0; seed < 450 && !HasFailure(); seed += FOVEAL_SEED_STEP) {
    SCOPED_TRACE(seed);
    expect_matches_reference(RandomCall(seed));
  }
}

TEST(Cpu, BitsDoNotDependOnTheNumberOfThreads) {
  for (unsigned seed = 1000; seed < 1060 && !HasFailure(); seed += FOVEAL_SEED_STEP) {
    SCOPED_TRACE(seed);
    expect_same_bits_on_any_threads(RandomCall(seed));
  }
}

// The mates are long enough to change how a call without the option splits its keys.
TEST(Cpu, InvariantBitsDependOnNeitherBatchMatesNorPages) {
  constexpr Int kStored = 1500, kMates = 60000, kPage = 4, kPages = kStored / kPage, kDim = 16;
  for (const Int queries : {1, 3, 20, 150}) {
    Data data(queries);
    const DType dtype = kDTypes[queries % 3];
    const KVCache linear{.k = data.normal(dtype, {1, kStored, 2, kDim}),
                         .v = data.normal(dtype, {1, kStored, 2, kDim}),
                         .lengths = data.indices({kStored})};
    const auto reversed_pages = [&](const Tensor& from) {
      return filled(data.blank(dtype, {kPages, kPage, 2, kDim}, true), [&](const Index& i) {
        return reference::load(from, {0, (kPages - 1 - i[0]) * kPage + i[1], i[2], i[3]});
      });
    };
    const KVCache paged{.k = reversed_pages(linear.k),
                        .v = reversed_pages(linear.v),
                        .lengths = data.indices({kStored, kMates}),
                        .page_table = filled(data.blank(DType::kInt32, {2, kMates / kPage}),
                                             [](const Index& i) { return double(kPages - 1 - i[3] % kPages); })};

    const Tensor q = data.normal(dtype, {2, queries, 4, kDim});
    const auto first_sequence = [](Tensor tensor) { return tensor.shape[0] = 1, tensor; };
    const Options alone{.score = {.alibi = {.slopes = data.uniform({4}, 0, 0.01)}}, .batch_invariant = true};
    Options together = alone;
    together.sequences.q_lengths = data.indices({int(queries), 1});
    in_every_instruction_set([&] {
      const Tensor expected = data.copy(first_sequence(q)), actual = data.copy(q);
      const Tensor expected_lse = data.blank(DType::kFloat32, {1, 4, queries});
      const Tensor actual_lse = data.blank(DType::kFloat32, {2, 4, queries});
      cached_attention({.q = first_sequence(q), .out = expected, .lse = expected_lse}, linear, alone);
      cached_attention({.q = q, .out = actual, .lse = actual_lse}, paged, together);
      expect_close(first_sequence(actual), expected, 0);
      expect_close(first_sequence(actual_lse), expected_lse, 0);
    });
  }
}

// A tile that is computed spreads its NaN, even with weights of 0.
TEST(Cpu, TilesThatAPatternHidesAreNotComputed) {
  constexpr Int kBlock = 128, kKeys = 4 * kBlock;
  for (const Int queries : {1, 100}) {
    Data data(4);
    const Tensor kv = filled(data.blank(DType::kFloat32, {1, kKeys, 1, 16}),
                             [&](const Index& i) { return i[1] / kBlock % 2 == 0 ? kNaN : data.normal(); });
    const Tensor odd_blocks = filled(data.blank(DType::kBool, {4}), [](const Index& i) { return double(i[3] % 2); });
    const Mask by_rule{.block_sparse = BlockSparse{.block_size = kBlock, .vertical_stride = 2}};
    for (const Mask& mask : {by_rule, Mask{.block_map = {.keep = odd_blocks, .keys = kBlock}}}) {
      Tensors tensors{.q = data.normal(DType::kFloat32, {1, queries, 1, 16}), .k = kv, .v = kv};
      const Tensor expected = tensors.out = data.copy(tensors.q);
      attention(tensors, {.mask = mask}, kReference);
      ASSERT_TRUE(std::isfinite(values_of(expected).back()));
      in_every_instruction_set([&] {
        tensors.out = data.copy(tensors.q);
        attention(tensors, {.mask = mask});
        expect_close(tensors.out, expected, tolerance(DType::kFloat32));
      });
    }
  }
}

// Such a bias swallows the scores, but it is finite: a row of it is an even average, and not a row with no keys.
TEST(Cpu, TheLowestFloatInAMaskIsAnOrdinaryBias) {
  for (const Int queries : {3, 70}) {
    Data data(1);
    constexpr Int kKeys = 600;
    const Tensor mask = filled(data.blank(DType::kFloat32, {queries, kKeys}), [](const Index& i) {
      return i[2] == 2 || i[3] < 300 ? std::numeric_limits<float>::lowest() : 0;
    });
    Tensors tensors{.q = data.normal(DType::kFloat32, {1, queries, 1, 16}),
                    .k = data.normal(DType::kFloat32, {1, kKeys, 1, 16}),
                    .v = data.normal(DType::kFloat32, {1, kKeys, 1, 16})};
    const Tensor expected = tensors.out = data.copy(tensors.q);
    attention(tensors, {.mask = {.dense = mask}}, kReference);
    in_every_instruction_set([&] {
      tensors.out = data.copy(tensors.q);
      attention(tensors, {.mask = {.dense = mask}});
      expect_close(tensors.out, expected, tolerance(DType::kFloat32));
    });
  }
}

// A thread's buffers outlive a call.
TEST(Cpu, NanInOneCallDoesNotReachTheNext) {
  for (unsigned seed = 2000; seed < 2030 && !HasFailure(); seed += FOVEAL_SEED_STEP) {
    SCOPED_TRACE(seed);
    RandomCall call(seed);
    Data data(seed);
    const Tensor nans = data.blank(kDTypes[seed % 3], {1, 140, 1, 160}), out = data.copy(nans);
    in_every_instruction_set([&] {
      const RandomCall::Result before = call.run();
      attention({.q = nans, .k = nans, .v = nans, .out = out});
      expect_close(out, nans, 0);
      expect_close(call.run().out, before.out, 0);
    });
  }
}

TEST(Cpu, MergeMatchesTheReference) {
  Data data(2);
  for (const Int channels : {1, 21, 64}) {
    std::vector<Partial> parts;
    for (const DType dtype : kDTypes) {
      const Tensor lse = filled(data.blank(DType::kFloat32, {2, 3, 9}, true),
                                [&](const Index&) { return data.one_in(2) ? -kInf : 5 * data.normal(); });
      const Tensor out = filled(data.blank(dtype, {2, 9, 3, channels}, data.one_in(2)), [&](const Index& i) {
        return reference::load(lse, {0, i[0], i[2], i[1]}) == -kInf ? kNaN : data.normal();
      });
      parts.push_back({out, lse});
    }
    for (const Partial& like : parts) {
      const Partial expected{data.copy(like.out), data.copy(like.lse)};
      merge(parts, expected, kReference);
      in_every_instruction_set([&] {
        const Partial actual{data.copy(like.out, true), data.copy(like.lse)};
        merge(parts, actual);
        expect_close(actual.out, expected.out, tolerance(like.out.dtype));
        expect_close(actual.lse, expected.lse, tolerance(DType::kFloat32));
      });
    }
  }
}

// Merging one part only converts it. The floats are every 16-bit value, the ties between them, and their neighbours.
TEST(Cpu, ConversionsAreExact) {
  Data data(3);
  const auto expect_converts = [&](const Tensor& from, DType dtype) {
    const Partial part{from,
                       filled(data.blank(DType::kFloat32, {1, 1, from.shape[1]}), [](const Index&) { return 0; })};
    const std::vector shape(from.shape.begin(), from.shape.end());
    const Tensor expected = filled(data.blank(dtype, shape), [&](const Index& i) { return reference::load(from, i); });
    in_every_instruction_set([&] {
      const Tensor actual = data.blank(dtype, shape);
      merge({&part, 1}, {.out = actual});
      expect_close(actual, expected, 0);
    });
  };

  std::vector<std::uint16_t> halves(1 << 16);
  std::iota(halves.begin(), halves.end(), 0);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Tensor all = contiguous(halves.data(), dtype, {1, 256, 1, 256});
    expect_converts(all, DType::kFloat32);

    const std::vector<double> values = values_of(all);
    std::vector<float> floats;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const bool largest = i + 1 < values.size() && std::isinf(values[i + 1]);
      const auto tie =
          float(values[i] + (largest ? values[i] - values[i - 1] : values[(i + 1) % values.size()] - values[i]) / 2);
      floats.insert(floats.end(), {float(values[i]), tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
    }
    expect_converts(contiguous(floats.data(), DType::kFloat32, {1, 1024, 1, 256}), dtype);
  }
}

}  // namespace
}  // namespace foveal::test
