// What every function of the C API does at its boundary: turn exceptions into status codes, and check its pointers.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include "core/errors.h"
#include "foveal/c_api.h"

namespace foveal::c_api {

using core::refuse;

struct BadHandle : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};
struct Cancelled : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// For a catch block. Keeps the message for foveal_last_error.
foveal_status_code status_of_exception() noexcept;

template <class Body>
foveal_status_code guarded(Body body) noexcept {
  try {
    body();
    return FOVEAL_OK;
  } catch (...) {
    return status_of_exception();
  }
}

template <class T>
T* not_null(const char* name, T* pointer) {
  if (pointer == nullptr) refuse(name, " is null");
  return pointer;
}

// The index of `value` among the choices of the argument `name`.
std::size_t index_of(std::string_view name, const char* value, std::span<const char* const> choices);

Tensor to_tensor(const foveal_tensor& tensor);

}  // namespace foveal::c_api
