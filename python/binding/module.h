// The parts of foveal._core, each in the file of its name. python/foveal/_core.pyi describes what they define.
#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

void define_kernels(nanobind::module_& module);
void define_shortcuts(nanobind::module_& module);
void define_tables(nanobind::module_& module);

}  // namespace foveal::python
