// What a server asks before it has a request: a workspace for every shape, an allocator, and kernels compiled ahead.
#include "cuda/runtime/gpu.h"
#include "gpus.h"
#include "planned.h"

namespace foveal::test {
namespace {

constexpr Context kOnH100{.gpu = GpuSpec{.arch = 90, .sms = 132}};

struct Decode {
  Decode(int batch, int tokens, int pages)
      : tensors{planned({batch, tokens, 32, 128}), planned({batch, tokens, 8, 128}), planned({batch, tokens, 8, 128}),
                planned({batch, tokens, 32, 128})},
        cache{planned({4096, 16, 8, 128}), planned({4096, 16, 8, 128}), planned({batch}, DType::kInt32),
              planned({batch, pages}, DType::kInt32)} {}

  Tensors tensors;
  KVCache cache;
};

TEST(WorkspaceBound, ServesSmallerCallsThatNeedMoreThanTheLargest) {
  const Decode largest(1100, 512, 2048);  // too many sequences to split any
  const std::size_t bound = workspace_bound(largest.tensors, largest.cache, {}, kOnH100);
  std::size_t most = 0;
  for (const int batch : {1, 3, 64, 1100}) {
    for (const int tokens : {1, 4, 60, 512}) {
      const Decode smaller(batch, tokens, 2048);
      most = std::max(most, workspace_bytes(smaller.tensors, smaller.cache, {}, kOnH100));
    }
  }
  EXPECT_GT(most, workspace_bytes(largest.tensors, largest.cache, {}, kOnH100));
  EXPECT_LE(most, bound);
  EXPECT_EQ(workspace_bound(largest.tensors, largest.cache), 0);  // on the CPU
}

TEST(DescribedGpu, IsPlannedForAndNeverRunOn) {
  const Tensors call = planned_call(512, 512);
  EXPECT_TRUE(explain(call, {}, kOnH100).starts_with("hopper"));
  EXPECT_TRUE(explain(call, {}, {.gpu = GpuSpec{89, 128}}).starts_with("portable"));
  for (const GpuSpec bad : {GpuSpec{}, GpuSpec{75, 40}, GpuSpec{90, 0}, GpuSpec{90, 132, 227}}) {
    EXPECT_THROW(explain(call, {}, {.gpu = bad}), std::invalid_argument);
  }
  EXPECT_THROW(explain(call, {}, {.backend = Backend::kCpu, .gpu = kOnH100.gpu}), std::invalid_argument);
  EXPECT_THROW(explain(call, {}, {.backend = Backend::kCudaHopper, .gpu = GpuSpec{89, 128}}), std::invalid_argument);

  Arena arena;
  const Tensor x = arena.random(DType::kFloat32, {1, 2, 1, 8}), out = arena.random(DType::kFloat32, {1, 2, 1, 8});
  EXPECT_THROW(attention({x, x, x, out}, {}, kOnH100), std::invalid_argument);
}

class CountingGpu final : public cuda::Gpu {
 public:
  const cuda::GpuInfo& info() const override { return cuda::kH100; }
  Kernel load(const cuda::KernelSource&) override { return this; }
  cuda::TensorMap encode(const cuda::TensorMapLayout&) override { return {}; }
  void launch(Kernel, const cuda::Launch&, const void*, void*) override { ++launches; }

  int launches = 0;
};

class Allocator : public testing::Test, public Arena {
 protected:
  void SetUp() override {
    gpu.launches = 0;
    cuda::attach_host_gpu(&gpu);
  }
  void TearDown() override { cuda::attach_host_gpu(nullptr); }

  static inline CountingGpu gpu;
  const Tensor keys = filled(DType::kBFloat16, {1, 256, 1, 64}, 0);
  const Tensors tensors{keys, keys, keys, filled(DType::kBFloat16, {1, 256, 1, 64}, 0)};
  const Options options{.mask = {.dense = filled(DType::kBool, {256, 256}, 1)}};  // its summary needs a workspace
  int status = 0;
  Context context{.backend = Backend::kCudaHopper, .status = &status};
  alignas(16) static inline char memory[16] = {};
};

TEST_F(Allocator, IsAskedOnceAndOnlyIfTheWorkspaceIsTooSmall) {
  std::vector<std::size_t> asked;
  context.user_data = &asked;
  context.allocate = [](std::size_t bytes, void* sizes) -> void* {
    static_cast<std::vector<std::size_t>*>(sizes)->push_back(bytes);
    return memory;
  };
  const std::size_t needed = workspace_bytes(tensors, options, context);
  attention(tensors, options, context);
  context.workspace = memory;
  context.workspace_size = needed;
  attention(tensors, options, context);
  EXPECT_EQ(asked, std::vector{needed});
}

TEST_F(Allocator, ThatFailsStopsTheCallBeforeAnyLaunch) {
  EXPECT_THROW(attention(tensors, options, context), std::invalid_argument);
  context.allocate = [](std::size_t, void*) -> void* { return nullptr; };
  EXPECT_THROW(attention(tensors, options, context), std::runtime_error);
  context.allocate = [](std::size_t, void*) -> void* { return memory + 8; };
  EXPECT_THROW(attention(tensors, options, context), std::invalid_argument);
  EXPECT_EQ(gpu.launches, 0);
}

}  // namespace
}  // namespace foveal::test
