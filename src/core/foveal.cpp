// The entry points. Each validates its call, chooses a backend, lowers the call and passes it on.
#include "foveal/foveal.h"

#include <cstdint>

#include "core/errors.h"
#include "core/lower.h"

namespace foveal {
namespace core {
namespace {

enum class Processor { kReference, kCpu, kCuda };

Processor choose_processor(const Context& context, Device device, Purpose purpose) {
  const Backend backend = context.backend;
  if (context.gpu) {
    if (purpose == Purpose::kRun) refuse("gpu is given, but a call runs on the device of its tensors; leave it out");
    check_range("gpu.arch", context.gpu->arch, 80, 999);
    check_range("gpu.sms", context.gpu->sms, 1, 1024);
    if (const int bytes = context.gpu->shared_bytes) check_range("gpu.shared_bytes", bytes, 99 << 10, 1 << 20);
  }
  const bool on_host = device.kind == Device::Kind::kCpu && !context.gpu;
  switch (backend) {
    case Backend::kAuto:
      return on_host ? Processor::kCpu : Processor::kCuda;
    case Backend::kReference:
    case Backend::kCpu:
      if (on_host) return backend == Backend::kCpu ? Processor::kCpu : Processor::kReference;
      break;
    case Backend::kCudaPortable:
    case Backend::kCudaHopper:
      if (!on_host || cuda::host_gpu() != nullptr) return Processor::kCuda;
      break;
  }
  if (context.gpu) refuse("backend is ", backend, ", but gpu is given; choose auto, cuda-portable or cuda-hopper");
  refuse("backend is ", backend, ", but the tensors are on ", device, "; move them, or choose auto, ",
         on_host ? "cpu or reference" : "cuda-portable or cuda-hopper");
}

void check_alignment(const char* name, const void* memory, std::uintptr_t bytes) {
  if (reinterpret_cast<std::uintptr_t>(memory) % bytes != 0) {
    refuse(name, " starts at address ", memory, "; it must be aligned to ", bytes, " bytes");
  }
}

u32* status_of(const Context& context) {
  check_alignment("state", context.state, alignof(int));
  check_alignment("status", context.status, alignof(int));
  return static_cast<u32*>(context.status ? context.status : context.state);
}

rules::Problem problem_of(const Call& call, const Sizes& sizes) {
  const rules::Problem problem = lower(call, sizes);
  check_fixed_lengths(problem);
  return problem;
}

// The Problem of a call that would run kernels on a GPU.
std::optional<rules::Problem> gpu_problem(const Call& call, const Context& context) {
  const Sizes sizes = validate(call, context.backend, Purpose::kPlan);
  const Processor processor = choose_processor(context, call.tensors.q.device, Purpose::kPlan);
  if (processor != Processor::kCuda || is_empty(call.tensors.out)) return std::nullopt;
  return problem_of(call, sizes);
}

}  // namespace

std::size_t workspace_bytes(const Call& call, const Context& context) {
  const std::optional<rules::Problem> problem = gpu_problem(call, context);
  return problem ? cuda::workspace_bytes(*problem, call.tensors.q.device, context) : 0;
}

std::size_t workspace_bound(const Call& largest, const Context& context) {
  const std::optional<rules::Problem> problem = gpu_problem(largest, context);
  return problem ? cuda::workspace_bound(*problem, largest.tensors.q.device, context) : 0;
}

std::size_t precompile(const Call& largest, const Context& context, const Progress& progress) {
  return gpu_problem(largest, context) ? cuda::precompile(largest, context, progress) : 0;
}

std::string explain(const Call& call, const Context& context) {
  const Device device = call.tensors.q.device;
  const Sizes sizes = validate(call, context.backend, Purpose::kPlan);
  const Processor processor = choose_processor(context, device, Purpose::kPlan);
  if (is_empty(call.tensors.out)) return join("nothing to run: out has shape ", shape_of(call.tensors.out));

  const rules::Problem problem = problem_of(call, sizes);
  std::string text = processor == Processor::kCuda  ? cuda::explain(problem, device, context)
                     : processor == Processor::kCpu ? cpu::explain(problem)
                                                    : "reference: float64 loops";
  if (!text.ends_with('\n')) text += '\n';
  if (call.options.sparsity.tau)
    text += "the result is approximate: Sol-Attn pools the blocks that it does not choose\n";
  if (context.backend != Backend::kAuto) return join(text, "not other backends: ", context.backend, " is named");
  if (context.gpu) return text + "not other backends: a GPU is described";
  return join(text, "not ", processor == Processor::kCpu ? "cuda" : "cpu", ": the tensors are on ", device,
              "\nnot reference: it runs only when named");
}

void attend(const Call& call, const Context& context, Poll poll) {
  const Device device = call.tensors.q.device;
  const Sizes sizes = validate(call, context.backend, Purpose::kRun);
  const Processor processor = choose_processor(context, device, Purpose::kRun);
  if (is_empty(call.tensors.out)) return;

  rules::Problem problem = problem_of(call, sizes);
  if (processor == Processor::kCuda) {
    check_alignment("workspace", context.workspace, 16);
    problem.status = status_of(context);
    return cuda::attend(problem, device, context);
  }
  check_values(call, sizes, problem);
  Interrupts interrupts(poll);
  processor == Processor::kCpu ? cpu::attend(problem, interrupts) : reference::attend(call, interrupts);
  interrupts.throw_if_stopped();
}

void* workspace_of(const Context& context, std::size_t bytes) {
  const std::size_t given = context.workspace ? context.workspace_size : 0;
  if (given >= bytes) return context.workspace;
  if (!context.allocate) {
    refuse("workspace has ", given, " bytes, but this call needs ", bytes, "; ask workspace_bytes, or pass allocate");
  }
  void* workspace = context.allocate(bytes, context.user_data);
  if (workspace == nullptr) refuse<std::runtime_error>("allocate returned null for a workspace of ", bytes, " bytes");
  check_alignment("the result of allocate", workspace, 16);
  return workspace;
}

}  // namespace core

void attention(const Tensors& tensors, const Options& options, const Context& context) {
  core::attend({tensors, nullptr, options}, context);
}

void cached_attention(const Tensors& tensors, const KVCache& cache, const Options& options, const Context& context) {
  core::attend({tensors, &cache, options}, context);
}

void write_cache(const Tensor& k, const Tensor& v, const KVCache& cache, const Tensor& slots, const Context& context) {
  const core::Sizes sizes = core::validate_write(k, v, cache, slots, context.backend);
  const core::Processor processor = core::choose_processor(context, k.device, core::Purpose::kRun);
  if (core::is_empty(k)) return;

  rules::Problem problem = core::lower_write(k, v, cache, slots, sizes);
  if (processor == core::Processor::kCuda) {
    problem.status = core::status_of(context);
    return cuda::write_cache(problem, k.device, context);
  }
  core::check_write_values(problem);
  return processor == core::Processor::kCpu ? cpu::write_cache(problem) : reference::write_cache(k, v, cache, slots);
}

void find_prefixes(const KVCache& cache, const Tensor& prefixes, const Context& context) {
  core::validate_prefix_search(cache, prefixes, context.backend);
  const core::Processor processor = core::choose_processor(context, prefixes.device, core::Purpose::kRun);
  if (core::is_empty(prefixes)) return;
  const rules::PrefixProblem problem = core::lower_prefix_search(cache, prefixes);
  processor == core::Processor::kCuda ? cuda::find_prefixes(problem, prefixes.device, context)
                                      : cpu::find_prefixes(problem);
}

void merge(std::span<const Partial> parts, const Partial& result, const Context& context) {
  core::validate_merge(parts, result, context.backend);
  const core::Processor processor = core::choose_processor(context, result.out.device, core::Purpose::kRun);
  if (core::is_empty(result.out)) return;
  if (processor == core::Processor::kReference) return reference::merge(parts, result);
  const rules::MergeProblem problem = core::lower_merge(parts, result);
  return processor == core::Processor::kCpu ? cpu::merge(problem) : cuda::merge(problem, result.out.device, context);
}

std::size_t workspace_bytes(const Tensors& tensors, const Options& options, const Context& context) {
  return core::workspace_bytes({tensors, nullptr, options}, context);
}

std::size_t workspace_bytes(const Tensors& tensors, const KVCache& cache, const Options& options,
                            const Context& context) {
  return core::workspace_bytes({tensors, &cache, options}, context);
}

std::size_t workspace_bound(const Tensors& largest, const Options& options, const Context& context) {
  return core::workspace_bound({largest, nullptr, options}, context);
}

std::size_t workspace_bound(const Tensors& largest, const KVCache& cache, const Options& options,
                            const Context& context) {
  return core::workspace_bound({largest, &cache, options}, context);
}

std::size_t precompile(const Tensors& largest, const Options& options, const Context& context,
                       const Progress& progress) {
  return core::precompile({largest, nullptr, options}, context, progress);
}

std::size_t precompile(const Tensors& largest, const KVCache& cache, const Options& options, const Context& context,
                       const Progress& progress) {
  return core::precompile({largest, &cache, options}, context, progress);
}

std::string explain(const Tensors& tensors, const Options& options, const Context& context) {
  return core::explain({tensors, nullptr, options}, context);
}

std::string explain(const Tensors& tensors, const KVCache& cache, const Options& options, const Context& context) {
  return core::explain({tensors, &cache, options}, context);
}

}  // namespace foveal
