// The arguments of attention or of cached_attention, read from Python's objects through the option schema.
#pragma once

#include <nanobind/nanobind.h>

#include "arrays.h"
#include "core/schema.h"

namespace foveal::python {

struct Call : core::Arguments {
  // `given` holds options by their flat names. It may also have "status", the array of Context::status, and
  // "heads_first", which says that q, k, v and out are [B, H, S, D].
  Call(nanobind::handle q, nanobind::handle k, nanobind::handle v, nanobind::handle out, nanobind::handle lse,
       const nanobind::dict& given, Arrays& arrays);

  void* status = nullptr;
};

bool holds_indices(nanobind::handle flat_name);  // "status" does too

// Defines SCHEMA and BACKENDS.
void define_schema(nanobind::module_& module);

}  // namespace foveal::python
