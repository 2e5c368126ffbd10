// What the core asks of a backend. Every call that reaches one has been validated, and has output to write.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "core/interrupts.h"
#include "foveal/foveal.h"
#include "rules/prefix_search.h"

namespace foveal::core {

// The arguments of attention or of cached_attention, as the caller gave them.
struct Call {
  const Tensors& tensors;
  const KVCache* cache;
  const Options& options;
};

// The functions of foveal.h, for a call with a cache or without.
void attend(const Call& call, const Context& context, Poll poll = nullptr);
std::size_t workspace_bytes(const Call& call, const Context& context);
std::size_t workspace_bound(const Call& largest, const Context& context);
std::size_t precompile(const Call& largest, const Context& context, const Progress& progress);
std::string explain(const Call& call, const Context& context);

// The context's workspace if it has this many bytes, or else one from its allocator. Refuses the call with neither.
void* workspace_of(const Context& context, std::size_t bytes);

}  // namespace foveal::core

// The reference takes the caller's arguments and not a Problem, so that it can catch bugs in the rules and the
// lowering.
namespace foveal::reference {
void attend(const core::Call& call, core::Interrupts& interrupts);
void write_cache(const Tensor& k, const Tensor& v, const KVCache& cache, const Tensor& slots);
void merge(std::span<const Partial> parts, const Partial& result);
}  // namespace foveal::reference

// Lengths and page ids have been checked too, so no sequence has a fault.
namespace foveal::cpu {
void attend(const rules::Problem& problem, core::Interrupts& interrupts);
void write_cache(const rules::Problem& problem);
void find_prefixes(const rules::PrefixProblem& problem);  // the reference has none, since any answer is right
void merge(const rules::MergeProblem& problem);
std::string explain(const rules::Problem& problem);
std::string describe_machine();  // one line: the instruction set in use, and the threads
}  // namespace foveal::cpu

namespace foveal::cuda {
class Gpu;
struct GpuInfo;
struct KernelSource;
Gpu* host_gpu();  // if not null, it stands in for a GPU and takes tensors in host memory
void attend(const rules::Problem& problem, Device device, const Context& context);
void write_cache(const rules::Problem& problem, Device device, const Context& context);
void find_prefixes(const rules::PrefixProblem& problem, Device device, const Context& context);
void merge(const rules::MergeProblem& problem, Device device, const Context& context);
GpuInfo gpu_to_plan_for(Device device, const void* memory, const Context& context);  // Context::gpu, or else the device
std::size_t workspace_bytes(const rules::Problem& problem, Device device, const Context& context);
std::size_t workspace_bound(const rules::Problem& largest, Device device, const Context& context);
// Every kernel that the call may launch, with the candidates among which a cost model chooses.
std::vector<KernelSource> kernels_of(const rules::Problem& problem, const GpuInfo& gpu, Backend backend);
std::vector<KernelSource> kernels_up_to(const core::Call& largest, const GpuInfo& gpu, Backend backend);  // each once
std::size_t precompile(const core::Call& largest, const Context& context, const Progress& progress);
std::string explain(const rules::Problem& problem, Device device, const Context& context);
std::string describe_machine();  // a line each for the driver, NVRTC, the kernel cache and every GPU; never throws
}  // namespace foveal::cuda
