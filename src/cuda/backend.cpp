// The CUDA backend's entry points: find the GPU, plan, check the caller's memory, and launch.
#include "core/backend.h"

#include "core/errors.h"
#include "cuda/merge.h"
#include "cuda/plan.h"

namespace foveal::cuda {
namespace {

static_assert(sizeof(Counters) == kStateBytes);

Gpu& gpu_of(Device device, const void* memory, const Context& context) {
  return device.kind == Device::Kind::kCuda ? open_gpu(device, memory, context.stream) : *host_gpu();
}

Target target_of(const Gpu& gpu, Backend backend) {
  const GpuInfo& info = gpu.info();
  if (backend == Backend::kCudaHopper && info.arch != 90 && !gpu.only_plans()) {
    core::refuse("backend is ", backend, ", which needs sm_90, but ", info.name, " is sm_", info.arch,
                 "; choose auto or cuda-portable");
  }
  return backend == Backend::kCudaPortable ? Target::portable(info) : Target::of(info);
}

}  // namespace

void attend(const rules::Problem& problem, Device device, const Context& context, const core::Allocate& allocate) {
  Gpu& gpu = gpu_of(device, problem.out.data, context);
  const Plan plan = plan_call(problem, target_of(gpu, context.backend));
  if (!problem.status) core::refuse("status is null; pass an int32 of device memory, in which faults are reported");
  void* workspace = context.workspace;
  if (const std::size_t given = workspace ? context.workspace_size : 0; given < plan.workspace_bytes) {
    if (!allocate) {
      core::refuse("workspace has ", given, " bytes, but this call needs ", plan.workspace_bytes,
                   "; ask workspace_bytes");
    }
    workspace = allocate(plan.workspace_bytes);
  }
  Counters* counters = gpu.counters(context.stream, static_cast<Counters*>(context.state));
  run(plan, problem, {gpu, context.stream, static_cast<char*>(workspace), counters});
}

void merge(const rules::MergeProblem& problem, Device device, const Context& context) {
  Gpu& gpu = gpu_of(device, problem.result.out.data, context);
  target_of(gpu, context.backend);  // one kernel serves every GPU, but a backend that this one lacks is still refused
  run_merge(problem, gpu, context.stream);
}

std::size_t workspace_bytes(const rules::Problem& problem, Device device, const Context& context) {
  return plan_call(problem, target_of(gpu_of(device, problem.out.data, context), context.backend)).workspace_bytes;
}

std::string explain(const rules::Problem& problem, Device device, const Context& context) {
  return describe(plan_call(problem, target_of(gpu_of(device, problem.out.data, context), context.backend)));
}

}  // namespace foveal::cuda
