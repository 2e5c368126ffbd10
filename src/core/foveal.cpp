// The way of a call: validate, choose a backend, lower, and hand over.
#include "foveal/foveal.h"

#include <cstdint>

#include "core/errors.h"
#include "core/lower.h"
#include "core/values.h"

namespace foveal {
namespace core {
namespace {

enum class Family { kReference, kCpu, kCuda };

Family choose_family(Backend backend, Device device) {
  const bool on_host = device.kind == Device::Kind::kCpu;
  switch (backend) {
    case Backend::kAuto:
      return on_host ? Family::kCpu : Family::kCuda;
    case Backend::kReference:
    case Backend::kCpu:
      if (on_host) return backend == Backend::kCpu ? Family::kCpu : Family::kReference;
      break;
    case Backend::kCudaPortable:
    case Backend::kCudaHopper:
      if (!on_host || cuda::host_gpu() != nullptr) return Family::kCuda;
      break;
  }
  refuse("backend is ", backend, ", but the tensors are on ", device, "; move them, or choose auto, ",
         on_host ? "cpu or reference" : "cuda-portable or cuda-hopper");
}

void check_alignment(const char* name, const void* memory, std::uintptr_t bytes) {
  if (reinterpret_cast<std::uintptr_t>(memory) % bytes != 0) {
    refuse(name, " starts at address ", memory, "; it must be aligned to ", bytes, " bytes");
  }
}

rules::Problem problem_of(const Call& call, const Sizes& sizes) {
  const rules::Problem problem = lower(call, sizes);
  check_fixed_lengths(problem);
  return problem;
}

std::size_t workspace_bytes(const Call& call, const Context& context) {
  const Device device = call.tensors.q.device;
  const Sizes sizes = validate(call, context.backend, Purpose::kPlan);
  if (choose_family(context.backend, device) != Family::kCuda || is_empty(call.tensors.out)) return 0;
  return cuda::workspace_bytes(problem_of(call, sizes), device, context);
}

std::string explain(const Call& call, const Context& context) {
  const Device device = call.tensors.q.device;
  const Sizes sizes = validate(call, context.backend, Purpose::kPlan);
  const Family family = choose_family(context.backend, device);
  if (is_empty(call.tensors.out)) return join("nothing to run: out has shape ", shape_of(call.tensors.out));

  const rules::Problem problem = problem_of(call, sizes);
  std::string text = family == Family::kCuda  ? cuda::explain(problem, device, context)
                     : family == Family::kCpu ? cpu::explain(problem)
                                              : "reference: float64 loops";
  if (!text.ends_with('\n')) text += '\n';
  if (context.backend != Backend::kAuto) return join(text, "not other backends: ", context.backend, " is named");
  return join(text, "not ", family == Family::kCpu ? "cuda" : "cpu", ": the tensors are on ", device,
              "\nnot reference: it runs only when named");
}

}  // namespace

void attend(const Call& call, const Context& context, const Allocate& allocate) {
  const Device device = call.tensors.q.device;
  const Sizes sizes = validate(call, context.backend, Purpose::kRun);
  const Family family = choose_family(context.backend, device);
  if (is_empty(call.tensors.out)) return;

  rules::Problem problem = problem_of(call, sizes);
  if (family == Family::kCuda) {
    check_alignment("workspace", context.workspace, 16);
    check_alignment("state", context.state, alignof(int));
    check_alignment("status", context.status, alignof(int));
    problem.status = static_cast<u32*>(context.status ? context.status : context.state);
    return cuda::attend(problem, device, context, allocate);
  }
  check_values(call, sizes, problem);
  return family == Family::kCpu ? cpu::attend(problem) : reference::attend(call);
}

}  // namespace core

void attention(const Tensors& tensors, const Options& options, const Context& context) {
  core::attend({tensors, nullptr, options}, context);
}

void cached_attention(const Tensors& tensors, const KVCache& cache, const Options& options, const Context& context) {
  core::attend({tensors, &cache, options}, context);
}

void merge(std::span<const Partial> parts, const Partial& result, const Context& context) {
  core::validate_merge(parts, result, context.backend);
  const core::Family family = core::choose_family(context.backend, result.out.device);
  if (core::is_empty(result.out)) return;
  if (family == core::Family::kReference) return reference::merge(parts, result);
  const rules::MergeProblem problem = core::lower_merge(parts, result);
  return family == core::Family::kCpu ? cpu::merge(problem) : cuda::merge(problem, result.out.device, context);
}

std::size_t workspace_bytes(const Tensors& tensors, const Options& options, const Context& context) {
  return core::workspace_bytes({tensors, nullptr, options}, context);
}

std::size_t workspace_bytes(const Tensors& tensors, const KVCache& cache, const Options& options,
                            const Context& context) {
  return core::workspace_bytes({tensors, &cache, options}, context);
}

std::string explain(const Tensors& tensors, const Options& options, const Context& context) {
  return core::explain({tensors, nullptr, options}, context);
}

std::string explain(const Tensors& tensors, const KVCache& cache, const Options& options, const Context& context) {
  return core::explain({tensors, &cache, options}, context);
}

}  // namespace foveal
