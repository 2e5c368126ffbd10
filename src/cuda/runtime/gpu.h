// The one way from the CUDA backend to a GPU. The driver implements it, and so does the tests' emulator.
#pragma once

#include <array>
#include <string>

#include "cuda/device/counters.h"
#include "cuda/device/tensor_map.h"
#include "foveal/tensor.h"
#include "rules/basics.h"

namespace foveal::cuda {

// All that planning knows of a GPU.
struct GpuInfo {
  std::string name;
  int arch = 0;  // 90 for sm_90
  int sms = 0;
  int shared_bytes = 0;  // the most that one CTA can have
  i64 l2_bytes = 0;
  int largest_cluster = arch < 90 ? 1 : arch < 120 ? 16 : 8;  // a part of a GPU may have room for fewer CTAs

  // The most shared memory that each of `ctas` on one SM can have. The SM reserves 1 KB for each.
  int shared_bytes_each(int ctas) const { return (shared_bytes + 1024) / ctas - 1024; }
};

// A few lines that define a variant and include a kernel's header, by its path under src/.
struct KernelSource {
  std::string name;  // of the entry point
  std::string text;
};

// Four axes of 2-byte elements, of which the first is contiguous. Boxes lie in shared memory with the 128-byte swizzle.
struct TensorMapLayout {
  const void* data = nullptr;  // must be mapped, even if no box reads it
  std::array<u64, 4> sizes{};
  std::array<u64, 3> strides{};  // in bytes, of all axes but the first
  std::array<u32, 4> box{};
};

struct Launch {
  std::array<u32, 3> grid{1, 1, 1};
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;       // CTAs that are neighbours along cluster_axis
  int cluster_axis = 0;  // of the grid: 0 or 1
  bool pdl = false;      // the kernel may start before the stream's last kernel ends: see ptx::griddep_wait

  u32 cluster_along(int axis) const { return axis == cluster_axis ? cluster : 1; }
};

class Gpu {
 public:
  using Kernel = void*;

  Gpu() = default;
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  virtual ~Gpu() = default;

  virtual const GpuInfo& info() const = 0;
  virtual Kernel load(const KernelSource& source) = 0;
  virtual TensorMap encode(const TensorMapLayout& layout) = 0;
  // `params` is the kernel's one argument.
  virtual void launch(Kernel kernel, const Launch& launch, const void* params, void* stream) = 0;
  // For a call on this stream: counters that no call which may overlap it has. `offered` may be null.
  virtual Counters* counters(void* /*stream*/, Counters* offered) { return offered; }
};

// The GPU, in the stream's green context or else in the context that owns `memory`. Both may be null. It lives as long
// as the process.
Gpu& open_gpu(Device device, const void* memory, void* stream = nullptr);

// An int32 in the device's primary context, zero at first, for callers that cannot keep a Context::status themselves.
void* shared_status(Device device);

// For tests: `gpu` takes the calls that name a CUDA backend on host tensors, which are otherwise refused.
// It must live as long as the process. Null detaches it.
void attach_host_gpu(Gpu* gpu);
Gpu* host_gpu();

}  // namespace foveal::cuda
