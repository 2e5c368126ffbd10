// A plugin's fields: one table, from which they are parsed, checked, stored and documented.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <ostream>
#include <span>
#include <string_view>
#include <vector>

namespace foveal::trt {

// Numbered as nvinfer1::PluginFieldType.
enum class FieldType { kFloat32 = 1, kFloat64 = 2, kInt8 = 3, kInt16 = 4, kInt32 = 5, kInt64 = 10 };
std::ostream& operator<<(std::ostream& out, FieldType type);
int bytes_of(FieldType type);

// Inclusive. NaN is never within them.
struct Limits {
  static constexpr double kNone = std::numeric_limits<float>::max();
  double least = -kNone, most = kNone;
};
inline constexpr Limits kFlag{0, 1}, kPositive{.least = 1}, kNotNegative{.least = 0};

struct Field {
  const char* name;
  FieldType type;  // int8, int32 or float32, as advertised. A number of the same kind is taken in any width.
  Limits limits{};
  const char* meaning = "";
  bool optional = false;  // if it is not given, its setting keeps its default
  bool is_list = false;   // of any length
};

// Its limits, within those of 32 bits.
Limits range_of(const Field& field);

// A field as a caller gives it. Its data need not be aligned.
struct GivenField {
  std::string_view name;
  FieldType type;
  const void* data;
  std::int64_t length;
};

// The numbers of each row of a table, of which a field that was left out has none.
using Values = std::vector<std::vector<double>>;

// Refuses a field that is missing, unknown, repeated, of the wrong kind or length, or out of range. `note` ends the
// refusal of an unknown or a missing one.
Values parse_fields(std::span<const Field> table, std::span<const GivenField> given, std::string_view note);

}  // namespace foveal::trt
