// The arguments of attention or of cached_attention, read from Python's objects.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "arrays.h"
#include "foveal/foveal.h"

namespace foveal::python {

struct Call {
  Tensors tensors;
  Options options;
  std::optional<KVCache> cache;
  void* status;
};

// `options` holds those that were given, by the flat names of python/foveal/_api/_flatten.py.
Call read_call(nanobind::handle q, nanobind::handle k, nanobind::handle v, nanobind::handle out, nanobind::handle lse,
               const nanobind::dict& options, Arrays& arrays);

}  // namespace foveal::python
