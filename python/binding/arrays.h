// Turns Python's arrays into tensor views, with no framework's headers.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <string_view>
#include <vector>

#include "foveal/tensor.h"

namespace foveal::python {

// Holds the imported buffers that its views point into. None gives an absent tensor. `name` is for errors.
class Arrays {
 public:
  Tensor input(nanobind::handle array, std::string_view name) { return view(array, name, false); }
  Tensor output(nanobind::handle array, std::string_view name) { return view(array, name, true); }
  Tensor view(nanobind::handle array, std::string_view name, bool written);

 private:
  std::vector<nanobind::ndarray<nanobind::ro>> imported_;
};

// DLPack's view of a torch tensor. Empty for any other object, and for a tensor with no strided memory.
std::optional<nanobind::dlpack::dltensor> lent_view(nanobind::handle array);

}  // namespace foveal::python
