#include "cuda/runtime/dry_run.h"

#include <deque>
#include <memory>
#include <stdexcept>
#include <utility>

namespace foveal::cuda {
namespace {

// Notes each kernel that the backend asks for, and checks the limit that a driver would.
class RecordingGpu final : public Gpu {
 public:
  RecordingGpu(GpuInfo info, Variants wanted) : info_(std::move(info)), wanted_(wanted) {}

  const GpuInfo& info() const override { return info_; }
  Kernel load(const KernelSource& source) override {
    loaded_.push_back(source);
    return this;
  }
  bool wants_candidates() const override { return wanted_ == Variants::kCandidates; }
  bool only_plans() const override { return true; }
  TensorMap encode(const TensorMapLayout&) override { return {}; }
  void launch(Kernel, const Launch& launch, const void*, void*) override {
    if (launch.shared_bytes > info_.shared_bytes) throw std::runtime_error("a kernel wants too much shared memory");
  }

  std::vector<KernelSource> take_kernels() { return std::move(loaded_); }

 private:
  GpuInfo info_;
  Variants wanted_;
  std::vector<KernelSource> loaded_;
};

}  // namespace

std::vector<KernelSource> dry_run(const GpuInfo& gpu, Variants wanted, const std::function<void(Backend)>& calls) {
  static std::deque<RecordingGpu> recorders;  // kept, since kernel_of knows a GPU by its address
  RecordingGpu& recorder = recorders.emplace_back(gpu, wanted);
  const auto restore = [usual = host_gpu()](Gpu*) { attach_host_gpu(usual); };
  const std::unique_ptr<Gpu, decltype(restore)> attachment(&recorder, restore);
  attach_host_gpu(&recorder);
  calls(Backend::kCudaHopper);
  return recorder.take_kernels();
}

}  // namespace foveal::cuda
