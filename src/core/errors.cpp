#include "core/errors.h"

#include <array>
#include <cstddef>

namespace foveal::core {
namespace {

template <class Enum, std::size_t kCount>
std::ostream& print_name(std::ostream& out, Enum value, const std::array<const char*, kCount>& names) {
  return std::size_t(value) < kCount ? out << names[std::size_t(value)] : out << int(value);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, PerAxis list) {
  out << '[';
  for (int axis = 0; axis < list.rank; ++axis) out << (axis ? ", " : "") << list.values[axis];
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, DType dtype) {
  return print_name(out, dtype,
                    std::array{"float16", "bfloat16", "float32", "float64", "int32", "bool", "float8_e4m3fn", "int8",
                               "float4_e2m1fn_x2", "int64", "float8_e5m2", "uint8"});
}

std::ostream& operator<<(std::ostream& out, Device device) {
  print_name(out, device.kind, std::array{"cpu", "cuda"});
  return device == Device{} ? out : out << ':' << device.index;
}

std::ostream& operator<<(std::ostream& out, Backend backend) { return print_name(out, backend, kBackendNames); }

}  // namespace foveal::core
