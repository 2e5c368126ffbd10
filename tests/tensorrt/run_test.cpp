// A run's small operations. With the test host on a GPU, they are the arrange kernel's.
#include <numeric>

#include "cuda/compiler.h"
#include "plugin/arrange.h"
#include "rig.h"

namespace foveal::trt {
namespace {

using Numbers = std::vector<double>;

TEST(RunSteps, CopyConvertsBroadcastsAndCounts) {
  Rig rig;
  const Buffer halves = rig.listed(Type::kBFloat16, {2, 3}, {1, 2, 3, 4, 5, -0.5}),
               firsts = rig.listed(Type::kInt32, {2, 1}, {1 << 28, -7});
  const Buffer turned = rig.blank(Type::kFloat32, {3, 2}), counted = rig.blank(Type::kInt32, {2, 3});
  const Buffer filled = rig.blank(Type::kFloat16, {3}), cleared = rig.blank(Type::kInt8, {48});
  rig.run([&](trt::Run& run, const auto& view) {
    run.copy(view(turned), permute(view(halves), {1, 0}));
    run.copy(view(counted), view(firsts), 1, 2);
    run.fill(view(filled), 3);
    run.fill(slice(view(cleared), 0, 16, 32), 0);
  });
  EXPECT_EQ(values_of(turned), (Numbers{1, 4, 2, 5, 3, -0.5}));
  EXPECT_EQ(values_of(counted), (Numbers{(1 << 28) + 1, (1 << 28) + 3, (1 << 28) + 5, -6, -4, -2}));
  EXPECT_EQ(values_of(filled), Numbers(3, 3));
  Numbers bytes(16, -1);
  bytes.resize(48);
  EXPECT_EQ(values_of(cleared), bytes);
}

TEST(RunSteps, CopyRowsSkipsThoseThatDoNotExist) {
  Rig rig;
  const Buffer from = rig.listed(Type::kInt32, {2, 3, 1, 1}, {10, 11, 12, 20, 21, 22}),
               to = rig.blank(Type::kInt32, from.shape);
  const Buffer at = rig.listed(Type::kInt32, {2, 2}, {0, 0, 3, 3});
  rig.run([&](trt::Run& run, const auto& view) { run.copy_rows(view(to), view(from), {view(at), -1, 1}); });
  EXPECT_EQ(values_of(to), (Numbers{10, -1, -1, -1, -1, 22}));
}

TEST(RunSteps, RunningSumsStartAtZero) {
  for (const int count : {0, 31, 32, 100}) {
    Rig rig;
    Numbers lengths(count), expected{0};
    std::iota(lengths.begin(), lengths.end(), 5);
    std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(expected));
    const Buffer from = rig.ints(lengths), to = rig.blank(Type::kInt32, {count + 1});
    rig.run([&](trt::Run& run, const auto& view) { run.running_sums(view(to), view(from)); });
    EXPECT_EQ(values_of(to), expected);
  }
}

TEST(RunSteps, ADryRunRefusesAndWritesNothing) {
  Rig rig;
  const Buffer x = rig.random(Type::kFloat32, {1, 2, 1, 8}), out = rig.blank(x.type, x.shape), before = rig.copy(out);
  trt::Run run = trt::Run({}, {}).dry();
  run.fill(out.view(), 1);
  run.copy_unless_same(out, x);
  run.attend({x.view(), x.view(), x.view(), out.view()}, {});
  EXPECT_TRUE(same_bits(out, before));
  EXPECT_TRUE(refuses(
      [&] {
        run.attend({x.view(), x.view(), x.view(), slice(out.view(), 3, 0, 4)}, {});
      },
      "out has shape"));
  run.scratch(DType::kInt32, {1});
  EXPECT_FALSE(run.fits({x.view(), x.view(), x.view(), out.view()}, nullptr, {}));
  EXPECT_TRUE(refuses([&] { trt::Run({}, {}).scratch(DType::kInt32, {1}); }, "the workspace has 0 bytes"));
  EXPECT_TRUE(refuses([&] { x.view({2, 8}, 1); }, "it must hold at least 17 elements"));
}

TEST(RunSteps, TheirKernelsCompile) {
  try {
    cuda::describe_compiler();
  } catch (const std::runtime_error& error) {
    GTEST_SKIP() << error.what();
  }
  for (const bool sums : {false, true}) {
    const cuda::Binary binary = cuda::compile(cuda::source_of(cuda::ArrangeVariant{sums}), 80, cuda::KernelCache(""));
    EXPECT_NE(binary.log.find(" 0 bytes spill stores"), std::string::npos) << binary.log;
  }
}

}  // namespace
}  // namespace foveal::trt
