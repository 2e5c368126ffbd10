#include "module.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "call.h"
#include "core/lower.h"
#include "cuda/jit/compiler.h"

namespace foveal::python {
namespace {

namespace nb = nanobind;

nb::list kernels_of(nb::handle q, nb::handle k, nb::handle v, nb::handle out, const nb::dict& options,
                    std::tuple<int, int, int> spec, bool with_smaller) {
  Arrays arrays;
  const Call arguments(q, k, v, out, nb::none(), options, arrays);
  const core::Call call = arguments.call();
  const auto [arch, sms, shared_bytes] = spec;
  const Context context{.gpu = GpuSpec{arch, sms, shared_bytes}};
  const cuda::GpuInfo gpu = cuda::gpu_to_plan_for({}, nullptr, context);
  const core::Sizes sizes = core::validate(call, context.backend, core::Purpose::kPlan);
  nb::list kernels;
  for (const auto& [name, text] : with_smaller ? cuda::kernels_up_to(call, gpu, context.backend)
                                               : cuda::kernels_of(core::lower(call, sizes), gpu, context.backend)) {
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
  module.def("kernels_of", kernels_of, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg());
  module.def("precompile", precompile);
  module.def("describe_kernel_cache", [] { return cuda::KernelCache::from_environment().describe(); });
}

}  // namespace foveal::python
