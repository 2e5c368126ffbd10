// Lets the library link while a backend is not in the tree.
#include "core/backend.h"
#include "cuda/gpu.h"

#ifdef FOVEAL_NO_CPU
namespace foveal::cpu {
void attend(const rules::Problem&) { throw std::runtime_error("no CPU backend"); }
void merge(const rules::MergeProblem&) { throw std::runtime_error("no CPU backend"); }
std::string explain(const rules::Problem&) { return describe_machine(); }
std::string describe_machine() { return "no CPU backend"; }
}  // namespace foveal::cpu
#endif

#ifdef FOVEAL_NO_CUDA
namespace foveal::cuda {
void attend(const rules::Problem&, Device, const Context&) { throw std::runtime_error("no CUDA backend"); }
void merge(const rules::MergeProblem&, Device, const Context&) { throw std::runtime_error("no CUDA backend"); }
std::size_t workspace_bytes(const rules::Problem&, Device, const Context&) { return 0; }
std::string explain(const rules::Problem&, Device, const Context&) { return describe_machine(); }
[[gnu::weak]] std::string describe_machine() { return "no CUDA backend"; }
[[gnu::weak]] Gpu& open_gpu(Device, const void*) { throw std::runtime_error("no CUDA backend"); }
[[gnu::weak]] void attach_host_gpu(Gpu*) {}
[[gnu::weak]] Gpu* host_gpu() { return nullptr; }
}  // namespace foveal::cuda
#endif
