// The plugins' own kernels. They run in the emulator, or with the test host on its GPU.
#include <numeric>

#include "cuda/jit/compiler.h"
#include "gpt/kernels.h"
#include "gpt/settings.h"
#include "rig.h"
#include "rules/quantize.h"

namespace foveal::trt {
namespace {

static_assert(kLargestHead == kMaxHeadSize && kMostTokens == kMaxTokens);
static_assert(gpt::kNvfp4Block == rules::kNvfp4Block && gpt::kNvfp4TileTokens == rules::kNvfp4TileTokens &&
              gpt::kNvfp4TileBlocks == rules::kNvfp4TileBlocks);

using Numbers = std::vector<double>;

TEST(PluginKernels, CopyTransposesBroadcastsAndCounts) {
  Rig rig;
  const Buffer halves = rig.listed(Type::kBFloat16, {2, 3}, {1, 2, 3, 4, 5, -0.5}),
               firsts = rig.listed(Type::kInt32, {2, 1}, {1 << 28, -7});
  const Buffer turned = rig.blank(Type::kBFloat16, {3, 2}), counted = rig.blank(Type::kInt32, {2, 3});
  const Buffer filled = rig.blank(Type::kInt32, {8}), cleared = rig.blank(Type::kInt8, {48});
  rig.run([&](Launcher& launcher, const auto& view) {
    launcher.copy(view(turned), permute(view(halves), {1, 0}));
    launcher.copy(view(counted), view(firsts), 1, 2);
    launcher.copy(view(filled), {}, 3);
    launcher.zero(slice(view(cleared), 0, 16, 32));
  });
  EXPECT_EQ(values_of(turned), (Numbers{1, 4, 2, 5, 3, -0.5}));
  EXPECT_EQ(values_of(counted), (Numbers{(1 << 28) + 1, (1 << 28) + 3, (1 << 28) + 5, -6, -4, -2}));
  EXPECT_EQ(values_of(filled), Numbers(8, 3));
  Numbers bytes(16, -1);
  bytes.resize(48);
  EXPECT_EQ(values_of(cleared), bytes);
}

TEST(PluginKernels, CopyRowsSkipsThoseThatDoNotExist) {
  Rig rig;
  const Buffer from = rig.listed(Type::kInt32, {2, 3, 1, 1}, {10, 11, 12, 20, 21, 22}),
               to = rig.blank(Type::kInt32, from.shape);
  const Buffer at = rig.listed(Type::kInt32, {2, 2}, {0, 0, 3, 3});
  rig.run([&](Launcher& launcher, const auto& view) { launcher.copy_rows(view(to), view(from), {view(at), -1, 1}); });
  EXPECT_EQ(values_of(to), (Numbers{10, -1, -1, -1, -1, 22}));
}

TEST(PluginKernels, PrefixSumsStartAtZero) {
  for (const int count : {0, 31, 32, 100}) {
    Rig rig;
    Numbers lengths(count), expected{0};
    std::iota(lengths.begin(), lengths.end(), 5);
    std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(expected));
    const Buffer from = rig.ints(lengths), to = rig.blank(Type::kInt32, {count + 1});
    rig.run([&](Launcher& launcher, const auto& view) {
      launcher.for_each(count + 1, gpt::PrefixSums{data_of<int>(view(to)), data_of<int>(view(from))});
    });
    EXPECT_EQ(values_of(to), expected);
  }
}

TEST(PluginKernels, ToFloatIsExactForEveryNumber) {
  for (const Type type : {Type::kFloat16, Type::kBFloat16}) {
    Rig rig;
    const Buffer from = rig.blank(type, {1 << 16}), to = rig.blank(Type::kFloat32, from.shape);
    std::iota(static_cast<u16*>(from.data), static_cast<u16*>(from.data) + from.elements(), 0);
    rig.run([&](Launcher& launcher, const auto& view) {
      launcher.for_each(from.elements(),
                        gpt::ToFloat{data_of<float>(view(to)), data_of<u16>(view(from)), type == Type::kBFloat16});
    });
    const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    EXPECT_TRUE(std::ranges::equal(values_of(to), values_of(from), same)) << type;
  }
}

TEST(PluginKernels, ADryRunRefusesAndWritesNothing) {
  Rig rig;
  const Buffer x = rig.random(Type::kFloat32, {1, 2, 1, 8}), out = rig.blank(x.type, x.shape), before = rig.copy(out);
  Launcher launcher = Launcher({}, {}).dry_run();
  launcher.zero(out.view());
  launcher.copy_unless_same(out, x);
  launcher.attend({x.view(), x.view(), x.view(), out.view()}, nullptr, {});
  EXPECT_TRUE(same_bits(out, before));
  const Tensors narrow{x.view(), x.view(), x.view(), slice(out.view(), 3, 0, 4)};
  EXPECT_TRUE(refuses([&] { launcher.fits(narrow, nullptr, {}); }, "out has shape"));
  launcher.scratch(DType::kInt32, {1});
  EXPECT_FALSE(launcher.fits({x.view(), x.view(), x.view(), out.view()}, nullptr, {}));
  EXPECT_TRUE(refuses([&] { Launcher({}, {}).scratch(DType::kInt32, {1}); }, "the workspace has 0 bytes"));
  EXPECT_TRUE(refuses([&] { x.view({2, 8}, 1); }, "it must hold at least 17 elements"));
}

TEST(ForEachKernel, RefusesWhatItCannotHonour) {
  const ForEachKernel kernel = kernel_named(Copy::kName);
  EXPECT_TRUE(refuses([&] { kernel.launch(Copy{}, -1, {}); }, "count is -1"));
  EXPECT_TRUE(refuses([&] { kernel.launch(Copy{}, 1, {}, {.backend = Backend::kCudaHopper}); }, "device is cpu"));
  EXPECT_TRUE(refuses([&] { kernel.launch(Copy{}, 1, Device::cuda(), {.backend = Backend::kCpu}); }, "device is cuda"));
  EXPECT_TRUE(refuses([&] { kernel.launch(Copy{}, 1, {}, {.gpu = GpuSpec{90, 132}}); }, "gpu is given"));
}

struct RecordingGpu final : cuda::Gpu {
  cuda::GpuInfo a100{"A100", 80, 108, 163 << 10};
  std::vector<cuda::KernelSource> sources;

  const cuda::GpuInfo& info() const override { return a100; }
  Kernel load(const cuda::KernelSource& source) override { return &sources.emplace_back(source); }
  cuda::TensorMap encode(const cuda::TensorMapLayout&) override { return {}; }
  void launch(Kernel, const cuda::Launch&, const void*, void*) override {}
};

TEST(PluginKernels, CompileForAGpu) {
  try {
    cuda::describe_compiler();
  } catch (const std::runtime_error& error) {
    GTEST_SKIP() << error.what();
  }
  using namespace gpt;
  static RecordingGpu gpu;
  cuda::Gpu* usual = cuda::host_gpu();
  cuda::attach_host_gpu(&gpu);
  const Launcher launcher({}, {.backend = Backend::kCudaPortable});
  std::apply([&](const auto&... functors) { (launcher.for_each(1, functors), ...); },
             std::tuple<Copy, PrefixSums, ToFloat, Product, PackedDepths, EncoderSpans, MaskBits, BeamsBySlot,
                        RopeTable, ReorderShards>{});
  cuda::attach_host_gpu(usual);
  ASSERT_EQ(gpu.sources.size(), 10);
  for (const cuda::KernelSource& source : gpu.sources) {
    const cuda::Binary binary = cuda::compile(source, 80, cuda::KernelCache(""));
    EXPECT_NE(binary.log.find(" 0 bytes spill stores"), std::string::npos) << binary.log;
  }
}

}  // namespace
}  // namespace foveal::trt
