#include "gpt/for_each.h"

#include "core/errors.h"
#include "cuda/family.h"

namespace foveal::trt::gpt {
namespace {

constexpr std::string_view kSteps =
#include "gpt_steps.inc"
    ;

constexpr std::string_view kKernel = R"(
#include "cuda/kernels/ptx/thread.cuh"
namespace foveal::trt::gpt {
FOVEAL_KERNEL(foveal_gpt_step, Params, kStepThreads, 1) {
  const i64 threads = i64{ptx::ctas()} * kStepThreads;
  for (i64 i = i64{ptx::cta()} * kStepThreads + ptx::thread(); i < params.count; i += threads) params.step(i);
}
}
)";

}  // namespace

cuda::KernelSource source_of(const StepVariant& variant) {
  const std::string choice =
      core::join("using Params = foveal::trt::gpt::StepParams<foveal::trt::gpt::", variant.name, ">;");
  return {.name = "foveal_gpt_step", .text = core::join(kSteps.substr(kSteps.find("#include")), choice, kKernel)};
}

void launch(const StepVariant& variant, const void* params, Size count, const Run& run) {
  constexpr Size kMostCtas = 1 << 16;
  const auto ctas = static_cast<u32>(min(ceil_div<Size>(count, kStepThreads), kMostCtas));
  cuda::Gpu& gpu = *run.gpu();
  gpu.launch(cuda::kernel_of(gpu, variant), {.grid = {ctas, 1, 1}, .threads = kStepThreads}, params, run.stream());
}

}  // namespace foveal::trt::gpt
