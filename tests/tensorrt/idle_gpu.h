// A GPU that plans as a real one does, counts its launches and computes nothing.
#pragma once

#include <utility>

#include "cuda/runtime/gpu.h"

namespace foveal::trt {

class IdleGpu final : public cuda::Gpu {
 public:
  IdleGpu() : IdleGpu(cuda::GpuInfo{"H100", 90, 132, 227 << 10, 50 << 20}) {}
  explicit IdleGpu(cuda::GpuInfo info) : info_(std::move(info)) {}

  const cuda::GpuInfo& info() const override { return info_; }
  Kernel load(const cuda::KernelSource&) override { return this; }
  cuda::TensorMap encode(const cuda::TensorMapLayout&) override { return {}; }
  void launch(Kernel, const cuda::Launch&, const void*, void*) override { ++launches; }

  int launches = 0;

 private:
  cuda::GpuInfo info_;
};

}  // namespace foveal::trt
