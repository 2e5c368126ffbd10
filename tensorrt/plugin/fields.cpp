#include "plugin/fields.h"

#include <algorithm>
#include <cstring>
#include <iomanip>

#include "foveal/foveal.h"
#include "plugin/errors.h"

namespace foveal::trt {
namespace {

bool is_real(FieldType type) { return type == FieldType::kFloat32 || type == FieldType::kFloat64; }

template <class Number>
double number_at(const void* data, std::int64_t index) {
  Number number;
  std::memcpy(&number, static_cast<const char*>(data) + index * sizeof number, sizeof number);
  return static_cast<double>(number);
}

using Reader = double (*)(const void*, std::int64_t);

// Null for what is no number.
Reader reader_of(FieldType type) {
  switch (type) {
    case FieldType::kFloat32:
      return number_at<float>;
    case FieldType::kFloat64:
      return number_at<double>;
    case FieldType::kInt8:
      return number_at<std::int8_t>;
    case FieldType::kInt16:
      return number_at<std::int16_t>;
    case FieldType::kInt32:
      return number_at<std::int32_t>;
    case FieldType::kInt64:
      return number_at<std::int64_t>;
  }
  return nullptr;
}

// Rounded as it will be stored, so that a restored layer is the same one.
double checked(const Field& field, double value) {
  const auto [least, most] = range_of(field);
  const auto print = [&](double x) {
    return is_real(field.type) ? join(x) : join(std::fixed, std::setprecision(0), x);
  };
  if (!(value >= least && value <= most)) {
    refuse("field ", field.name, " is ", print(value), "; it must be from ", print(least), " to ", print(most));
  }
  return is_real(field.type) ? static_cast<float>(value) : value;
}

std::vector<double> numbers_of(const Field& field, const GivenField& given) {
  const Reader read = reader_of(given.type);
  if (!read || is_real(given.type) != is_real(field.type)) {
    refuse<TypeError>("field ", field.name, " is ", given.type, "; it must be ", field.type);
  }
  if (field.is_list ? given.length < 0 : given.length != 1) {
    refuse("field ", field.name, " has length ", given.length, "; it must have ", field.is_list ? "0 or more" : "1");
  }
  if (given.length > 0 && !given.data) refuse("field ", field.name, " has no data");
  std::vector<double> numbers(given.length);
  for (std::int64_t i = 0; i < given.length; ++i) numbers[i] = checked(field, read(given.data, i));
  return numbers;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, FieldType type) {
  if (!reader_of(type)) return out << "of PluginFieldType " << int(type);
  return out << (is_real(type) ? "float" : "int") << 8 * bytes_of(type);
}

int bytes_of(FieldType type) {
  if (type == FieldType::kFloat64 || type == FieldType::kInt64) return 8;
  return type == FieldType::kInt8 ? 1 : type == FieldType::kInt16 ? 2 : 4;
}

Limits range_of(const Field& field) {
  const double most = is_real(field.type) ? Limits::kNone : std::numeric_limits<std::int32_t>::max();
  return {std::max(field.limits.least, -most - 1), std::min(field.limits.most, most)};
}

Values parse_fields(std::span<const Field> table, std::span<const GivenField> given, std::string_view note) {
  for (const GivenField& each : given) {
    if (std::ranges::find(table, each.name, &Field::name) == table.end()) {
      refuse("there is no field ", each.name, note.empty() ? "" : ". ", note);
    }
    if (std::ranges::count(given, each.name, &GivenField::name) > 1) refuse("field ", each.name, " is given twice");
  }
  Values values;
  for (const Field& field : table) {
    const auto found = std::ranges::find(given, field.name, &GivenField::name);
    if (found != given.end()) {
      values.push_back(numbers_of(field, *found));
    } else if (field.optional) {
      values.emplace_back();
    } else {
      refuse("field ", field.name, " is missing", note.empty() ? "" : ". ", note);
    }
  }
  return values;
}

}  // namespace foveal::trt
