// foveal/tables.h in Python.
#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

void define_tables(nanobind::module_& module);

}  // namespace foveal::python
