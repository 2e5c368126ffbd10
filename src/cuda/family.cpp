#include "cuda/family.h"

#include <array>
#include <cstdint>

namespace foveal::cuda {
namespace {

std::string designate(std::string_view name, const std::string& value) {
  return "." + std::string(name) + " = " + value;
}

std::string braces(std::initializer_list<Field> fields) {
  std::string list;
  for (const Field& field : fields) list += (list.empty() ? "" : ", ") + field.text;
  return "{" + list + "}";
}

}  // namespace

bool has_aligned_rows(const rules::View& view, int channels, rules::Element element) {
  if (!view.data && view.channel == 0) return true;
  const i64 bytes = rules::bytes_of(element);
  const auto address = static_cast<i64>(reinterpret_cast<std::uintptr_t>(view.data));
  return view.channel == bytes && (address | view.batch | view.token | view.head | channels * bytes) % 16 == 0;
}

Field::Field(std::string_view name, int value) : text(designate(name, std::to_string(value))) {}

Field::Field(std::string_view name, bool value) : text(designate(name, value ? "true" : "false")) {}

Field::Field(std::string_view name, rules::Element value) {
  static constexpr std::array kNames{"kNone", "kBool", "kFloat16", "kBFloat16", "kFloat32"};
  text = designate(name, std::string("rules::Element::") + kNames.at(static_cast<std::size_t>(value)));
}

Field::Field(std::string_view name, const rules::Features& value) {
  static constexpr std::array kStyles{"kNone", "kNeox", "kGptj"};
  Field rope("rope", 0);
  rope.text = designate("rope", std::string("rules::RopeStyle::") + kStyles.at(static_cast<std::size_t>(value.rope)));
  text = designate(name, braces({{"element", value.element},
                                 {"mask", value.mask},
                                 {"left_bound", value.left_bound},
                                 {"right_bound", value.right_bound},
                                 {"softcap", value.softcap},
                                 {"logits", value.logits},
                                 {"ragged", value.ragged},
                                 {"paged", value.paged},
                                 rope}));
}

Field::Field(std::string_view name, std::initializer_list<Field> members) : text(designate(name, braces(members))) {}

KernelSource variant_source(std::string_view kernel, std::string_view type, std::initializer_list<Field> fields) {
  const std::string include = "#include \"cuda/kernels/" + std::string(kernel);
  return {.name = "foveal_" + std::string(kernel),
          .text = include + ".h\"\nnamespace foveal::cuda {\nconstexpr " + std::string(type) + " kVariant" +
                  braces(fields) + ";\n}\n" + include + ".cuh\"\n"};
}

}  // namespace foveal::cuda
