// The CUDA backend's entry points: find the GPU, plan, check the caller's memory, and launch.
#include "core/backend.h"

#include "core/errors.h"
#include "cuda/families.h"
#include "cuda/kernels/merge/plan.h"
#include "cuda/kernels/prefixes/plan.h"
#include "cuda/kernels/prepare/plan.h"

namespace foveal::cuda {
namespace {

static_assert(sizeof(Counters) == kStateBytes);

Gpu& gpu_of(Device device, const void* memory, const Context& context) {
  return device.kind == Device::Kind::kCuda ? open_gpu(device, memory, context.stream) : *host_gpu();
}

Target target_of(const GpuInfo& info, Backend backend) {
  if (backend == Backend::kCudaHopper && info.arch != 90) {
    core::refuse("backend is ", backend, ", which needs sm_90, but ", info.name, " is sm_", info.arch,
                 "; choose auto or cuda-portable");
  }
  return backend == Backend::kCudaPortable ? Target::portable(info) : Target::of(info);
}

void check_status(const rules::Problem& problem) {
  if (!problem.status) core::refuse("status is null; pass an int32 of device memory, in which faults are reported");
}

}  // namespace

void attend(const rules::Problem& problem, Device device, const Context& context) {
  Gpu& gpu = gpu_of(device, problem.out.data, context);
  const Plan plan = plan_call(problem, target_of(gpu.info(), context.backend));
  check_status(problem);
  void* workspace = core::workspace_of(context, plan.workspace_bytes());
  Counters* counters = gpu.counters(context.stream, static_cast<Counters*>(context.state));
  plan.run({gpu, context.stream, counters, static_cast<char*>(workspace), problem});
}

void write_cache(const rules::Problem& problem, Device device, const Context& context) {
  Gpu& gpu = gpu_of(device, problem.new_k.data, context);
  target_of(gpu.info(), context.backend);  // as for a merge
  check_status(problem);
  Runtime runtime{gpu, context.stream, nullptr, nullptr, problem};
  plan_append(problem, kEveryLength).run(runtime);
}

void find_prefixes(const rules::PrefixProblem& problem, Device device, const Context& context) {
  Gpu& gpu = gpu_of(device, problem.prefixes.data, context);
  target_of(gpu.info(), context.backend);  // as for a merge
  run_prefix_search(problem, gpu, context.stream);
}

void merge(const rules::MergeProblem& problem, Device device, const Context& context) {
  Gpu& gpu = gpu_of(device, problem.result.out.data, context);
  // One kernel serves every GPU, but a backend that this one lacks is still refused.
  target_of(gpu.info(), context.backend);
  run_merge(problem, gpu, context.stream);
}

GpuInfo gpu_to_plan_for(Device device, const void* memory, const Context& context) {
  if (!context.gpu) return gpu_of(device, memory, context).info();
  const auto [arch, sms, shared_bytes] = *context.gpu;
  const int usual_kb = arch == 80 || arch == 87 ? 163 : arch >= 90 && arch < 120 ? 227 : 99;
  return {.name = "gpu", .arch = arch, .sms = sms, .shared_bytes = shared_bytes > 0 ? shared_bytes : usual_kb << 10};
}

std::size_t workspace_bytes(const rules::Problem& problem, Device device, const Context& context) {
  const GpuInfo gpu = gpu_to_plan_for(device, problem.out.data, context);
  return plan_call(problem, target_of(gpu, context.backend)).workspace_bytes();
}

std::size_t workspace_bound(const rules::Problem& largest, Device device, const Context& context) {
  const GpuInfo gpu = gpu_to_plan_for(device, largest.out.data, context);
  return workspace_bound(largest, target_of(gpu, context.backend));
}

std::vector<KernelSource> kernels_of(const rules::Problem& problem, const GpuInfo& gpu, Backend backend) {
  return kernels_of(problem, target_of(gpu, backend));
}

std::string explain(const rules::Problem& problem, Device device, const Context& context) {
  const GpuInfo gpu = gpu_to_plan_for(device, problem.out.data, context);
  return plan_call(problem, target_of(gpu, context.backend)).describe();
}

}  // namespace foveal::cuda
