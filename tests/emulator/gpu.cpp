// The emulator as a cuda::Gpu, and the C functions through which Python reaches it.
#include <cstring>
#include <mutex>
#include <random>
#include <stdexcept>

#include "machine.h"

namespace foveal::emulator {
namespace {

constexpr int kMostParamsBytes = 4096, kLargestCluster = 16;

std::mutex mutex;  // of everything in the emulator
std::vector<Buffer> buffers;

class EmulatedGpu final : public cuda::Gpu {
 public:
  // Like an H100, or like the cards of sm_86 and sm_89, which have the least shared memory.
  EmulatedGpu(int arch, int sms)
      : info_{format("emulated sm_%d", arch), arch, sms, (arch == 90 ? 227 : 99) << 10, i64(sms) * (384 << 10)} {}

  void reseed(u64 seed) { random_state_ = std::mt19937_64(seed)(); }

  const cuda::GpuInfo& info() const override { return info_; }

  Kernel load(const cuda::KernelSource& source) override {
    static std::map<std::string, emulator::Kernel> kernels;  // serve every device
    const std::lock_guard lock(mutex);
    const std::string key = source.name + '\n' + source.text;
    if (!kernels.contains(key)) kernels[key] = compile(source);
    return &kernels[key];
  }

  cuda::TensorMap encode(const cuda::TensorMapLayout& layout) override {
    if (info_.arch != 90) throw std::runtime_error(format("sm_%d has no tensor maps", info_.arch));
    return emulator::encode(layout);
  }

  void launch(Kernel handle, const cuda::Launch& launch, const void* params, void* /*stream*/) override {
    const std::lock_guard lock(mutex);
    const auto& kernel = *static_cast<const emulator::Kernel*>(handle);
    check_limits(kernel, launch);
    alignas(64) char copy[kMostParamsBytes];
    std::memcpy(copy, params, kernel.entry->params_bytes);
    std::vector<Buffer> all = buffers;
    all.push_back({"the counters", reinterpret_cast<char*>(&counters_), sizeof counters_, true});
    Grid running{info_, kernel, launch, copy, all, random_state_};
    try {
      run(running);
    } catch (...) {
      counters_ = {};  // or what the launch left behind would fail later tests
      throw;
    }
    random_state_ = running.random_state;
  }

  cuda::Counters* counters(void* /*stream*/, cuda::Counters* /*offered*/) override { return &counters_; }

 private:
  void check_limits(const emulator::Kernel& kernel, const cuda::Launch& launch) const {
    const auto require = [&](const char* what, i64 value, i64 least, i64 most, int multiple = 1) {
      if (value >= least && value <= most && value % multiple == 0) return;
      throw std::runtime_error(format("%s: %s is %lld; it must be a multiple of %d from %lld to %lld",
                                      kernel.name.c_str(), what, value, multiple, least, most));
    };
    require("the size of the parameters", kernel.entry->params_bytes, 0, kMostParamsBytes);
    require("the number of threads", launch.threads, kLanes, min(kernel.entry->threads, 1024), kLanes);
    require("the size of shared memory", launch.shared_bytes, 0, info_.shared_bytes);
    require("the size of a cluster", launch.cluster, 1, info_.arch == 90 ? kLargestCluster : 1);
    require("axis 0 of the grid", launch.grid[0], 1, (1LL << 31) - 1, launch.cluster_along(0));
    require("axis 1 of the grid", launch.grid[1], 1, 65535, launch.cluster_along(1));
    require("axis 2 of the grid", launch.grid[2], 1, 65535);
  }

  cuda::GpuInfo info_;
  cuda::Counters counters_{};
  u64 random_state_ = 0;
};

// Null, or the message of what `action` threw.
template <class Action>
const char* error_of(Action action) {
  thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

extern "C" {

// A device that lives as long as the process. The seed decides the order of threads in its next launches.
cuda::Gpu* foveal_emulated_gpu(int arch, int sms, u64 seed) {
  static std::map<std::pair<int, int>, EmulatedGpu> gpus;
  const std::lock_guard lock(mutex);
  EmulatedGpu& gpu = gpus.try_emplace({arch, sms}, arch, sms).first->second;
  gpu.reseed(seed);
  return &gpu;
}

// Replaces the global memory that kernels may touch.
void foveal_set_buffers(const Buffer* list, int count) {
  const std::lock_guard lock(mutex);
  buffers.assign(list, list + count);
}

// These two take any cuda::Gpu, so that a test can run one kernel on a real and on an emulated one.

const char* foveal_encode(cuda::Gpu* gpu, const cuda::TensorMapLayout* layout, char* bytes) {
  return error_of([&] { std::memcpy(bytes, gpu->encode(*layout).opaque, sizeof(cuda::TensorMap)); });
}

const char* foveal_launch(cuda::Gpu* gpu, const char* name, const char* text, const cuda::Launch* launch,
                          const void* params) {
  return error_of([&] { gpu->launch(gpu->load({name, text}), *launch, params, nullptr); });
}
}

}  // namespace foveal::emulator
