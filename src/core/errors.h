// How the core words a refusal. No text is built until one is thrown.
#pragma once

#include <array>
#include <ostream>
#include <sstream>
#include <string>

#include "foveal/foveal.h"

namespace foveal::core {

inline constexpr std::array kBackendNames{"auto", "reference", "cpu", "cuda-portable", "cuda-hopper"};

// A tensor's shape or strides, for printing.
struct PerAxis {
  int rank;
  const std::int64_t* values;
};
inline PerAxis shape_of(const Tensor& tensor) { return {tensor.rank, tensor.shape.data()}; }
inline PerAxis strides_of(const Tensor& tensor) { return {tensor.rank, tensor.strides.data()}; }

std::ostream& operator<<(std::ostream& out, PerAxis list);
std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, Device device);
std::ostream& operator<<(std::ostream& out, Backend backend);

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// Throws. The parts of the message name the argument, its value and what would work.
template <class Error = std::invalid_argument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(Parts... parts) {
  throw Error(join(parts...));
}

}  // namespace foveal::core
