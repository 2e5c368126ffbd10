// What `foveal precompile` needs of the CUDA backend.
#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

void define_kernels(nanobind::module_& module);

}  // namespace foveal::python
