// How a plugin words an error.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace foveal::trt {

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// The parts name the field or the input, its value and what would work.
template <class Error = std::invalid_argument, class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Error(join(parts...));
}

}  // namespace foveal::trt
