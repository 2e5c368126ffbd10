// The manual's tables are the code's. When one changes, paste in what the failure prints.
#include <algorithm>

#include "plugin/errors.h"
#include "rig.h"

namespace foveal::trt {
namespace {

std::string values_of(const Field& field) {
  const auto [least, most] = field.limits;
  const auto print = [&](double x) { return field.type == FieldType::kFloat32 ? join(x) : std::to_string(int(x)); };
  const std::string type = join(field.type, field.is_list ? " list" : "");
  if (least == most) return join(type, ", ", print(least));
  if (most < Limits::kNone) return join(type, ", ", print(least), " to ", print(most));
  return least > -Limits::kNone ? join(type, ", from ", print(least)) : type;
}

// Fields that would read alike share a row.
std::string fields_table(const PluginSpec& spec) {
  std::vector<std::pair<std::string, std::string>> rows;
  for (const Field& field : spec.fields) {
    const std::string name = join('`', field.name, '`'), rest = join(values_of(field), " | ", field.meaning);
    const auto row = std::ranges::find(rows, rest, [](const auto& each) { return each.second; });
    if (row == rows.end()) {
      rows.emplace_back(name, rest);
    } else {
      row->first += ", " + name;
    }
  }
  std::string text = "| Field | Values | Meaning |\n|---|---|---|\n";
  for (const auto& [names, rest] : rows) text += join("| ", names, " | ", rest, " |\n");
  return text;
}

std::string row_of(const Port& port, const char* side) {
  std::string types;
  for (const Type type : port.types) types += join(types.empty() ? "" : ", ", type);
  if (port.like) types = join("as `", port.like, '`');
  return join("| `", port.name, '`', side, " | ", types, port.on_host ? ", on the host" : "", " | ", port.shape, " | ",
              port.when, " |\n");
}

std::string ports_table(const PluginSpec& spec) {
  std::string text = "| Tensor | Type | Shape | Only with |\n|---|---|---|---|\n";
  for (const Port& port : spec.inputs) text += row_of(port, "");
  for (const Port& port : spec.outputs) text += row_of(port, " (output)");
  return text;
}

TEST(PluginManual, HasEveryTable) {
  const std::string manual = text_of("docs/reference/tensorrt-plugins.md");
  for (const PluginSpec* spec : all_plugins()) {
    const std::string tables = fields_table(*spec) + "\n" + ports_table(*spec) + "\n";
    EXPECT_TRUE(manual.find(tables) != std::string::npos) << spec->identity.name << " needs:\n" << tables;
  }
}

}  // namespace
}  // namespace foveal::trt
