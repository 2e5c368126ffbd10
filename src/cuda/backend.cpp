// The CUDA backend's entry points: find the GPU, plan, check the caller's memory, and launch.
#include "core/backend.h"

#include "core/errors.h"
#include "cuda/merge.h"
#include "cuda/plan.h"

namespace foveal::cuda {
namespace {

static_assert(sizeof(State) == kStateBytes);

Gpu& gpu_of(Device device, const void* memory) {
  return device.kind == Device::Kind::kCuda ? open_gpu(device, memory) : *host_gpu();
}

Target target_of(const Gpu& gpu, Backend backend) {
  const GpuInfo& info = gpu.info();
  if (backend == Backend::kCudaHopper && info.arch != 90) {
    core::refuse("backend is ", backend, ", which needs sm_90, but ", info.name, " is sm_", info.arch,
                 "; choose auto or cuda-portable");
  }
  return {.gpu = info, .hopper = info.arch == 90 && backend != Backend::kCudaPortable};
}

}  // namespace

void attend(const rules::Problem& problem, Device device, const Context& context, const core::Allocate& allocate) {
  Gpu& gpu = gpu_of(device, problem.out.data);
  const Plan plan = plan_call(problem, target_of(gpu, context.backend));
  if (!context.state) core::refuse("state is null; pass ", kStateBytes, " bytes of device memory, zeroed once");
  void* workspace = context.workspace;
  if (const std::size_t given = workspace ? context.workspace_size : 0; given < plan.workspace_bytes) {
    if (!allocate) {
      core::refuse("workspace has ", given, " bytes, but this call needs ", plan.workspace_bytes,
                   "; ask workspace_bytes");
    }
    workspace = allocate(plan.workspace_bytes);
  }
  run(plan, problem, {gpu, context.stream, static_cast<char*>(workspace), static_cast<State*>(context.state)});
}

void merge(const rules::MergeProblem& problem, Device device, const Context& context) {
  Gpu& gpu = gpu_of(device, problem.result.out.data);
  target_of(gpu, context.backend);  // one kernel serves every GPU, but a backend that this one lacks is still refused
  run_merge(problem, gpu, context.stream);
}

std::size_t workspace_bytes(const rules::Problem& problem, Device device, const Context& context) {
  return plan_call(problem, target_of(gpu_of(device, problem.out.data), context.backend)).workspace_bytes;
}

std::string explain(const rules::Problem& problem, Device device, const Context& context) {
  return describe(plan_call(problem, target_of(gpu_of(device, problem.out.data), context.backend)));
}

}  // namespace foveal::cuda
