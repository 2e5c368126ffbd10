// A GPU that runs nothing, and refuses what a driver would.
#pragma once

#include <stdexcept>
#include <utility>

#include "cuda/runtime/gpu.h"

namespace foveal::test {

class CheckingGpu final : public cuda::Gpu {
 public:
  static constexpr int kMostLaunches = 100;  // one more ends the call

  explicit CheckingGpu(cuda::GpuInfo info) : info_(std::move(info)) {}

  int launches = 0;

  const cuda::GpuInfo& info() const override { return info_; }
  Kernel load(const cuda::KernelSource&) override { return this; }

  cuda::TensorMap encode(const cuda::TensorMapLayout& layout) override {
    for (const u64 size : layout.sizes) require(size >= 1 && size <= u64{1} << 32, "a size of a tensor map");
    for (const u64 stride : layout.strides) require(stride % 16 == 0 && stride < u64{1} << 40, "a tensor map's stride");
    for (const u32 size : layout.box) require(size >= 1 && size <= 256, "the box of a tensor map");
    return {};
  }

  void launch(Kernel, const cuda::Launch& launch, const void*, void*) override {
    const auto [x, y, z] = launch.grid;
    require(x >= 1 && x < 1U << 31 && y >= 1 && y < 1 << 16 && z >= 1 && z < 1 << 16, "a grid");
    require(x % launch.cluster_along(0) == 0 && y % launch.cluster_along(1) == 0, "a cluster");
    require(launch.threads >= 1 && launch.threads <= 1024, "the count of threads");
    require(launch.shared_bytes <= info_.shared_bytes, "shared memory");
    if (++launches > kMostLaunches) throw std::runtime_error("enough launches");
  }

 private:
  static void require(bool holds, const std::string& what) {
    if (!holds) throw std::logic_error(what + " is out of range");
  }

  cuda::GpuInfo info_;
};

}  // namespace foveal::test
