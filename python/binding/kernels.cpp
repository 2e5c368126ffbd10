#include "module.h"

#include <nanobind/stl/string.h>

#include "cuda/jit/compiler.h"
#include "cuda/runtime/dry_run.h"

namespace foveal::python {
namespace {

namespace nb = nanobind;

nb::list dry_run(nb::handle calls, int arch, int sms, int shared_bytes) {
  const cuda::GpuInfo gpu{.name = "the GPU", .arch = arch, .sms = sms, .shared_bytes = shared_bytes};
  const auto make_calls = [&](Backend backend) { calls(static_cast<int>(backend)); };
  nb::list kernels;
  for (const auto& [name, text] : cuda::dry_run(gpu, cuda::Variants::kCandidates, make_calls)) {
    kernels.append(nb::make_tuple(name, text));
  }
  return kernels;
}

bool precompile(const std::string& name, const std::string& text, int arch) {
  const nb::gil_scoped_release unlocked;
  return cuda::precompile({name, text}, arch);
}

}  // namespace

void define_kernels(nb::module_& module) {
  module.def("dry_run", dry_run);
  module.def("precompile", precompile);
  module.def("describe_kernel_cache", [] { return cuda::KernelCache::from_environment().describe(); });
}

}  // namespace foveal::python
