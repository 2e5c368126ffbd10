#include "cuda/jit/variant.h"

#include "core/errors.h"

namespace foveal::cuda {

std::string designated_initializer(std::string_view names, std::initializer_list<std::string> values) {
  std::string list;
  for (const std::string& value : values) {
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(min(name.size() + 2, names.size()));
    if (value != "{}") list.append(list.empty() ? "." : ", .").append(name).append(" = ").append(value);
  }
  return "{" + list + "}";
}

KernelSource variant_source(const std::string& family, const std::string& initializer) {
  std::string type = family == "mask_summary" ? "MaskSummary" : family;
  type[0] &= ~32;
  const std::string include = "#include \"cuda/kernels/" + family;
  return {"foveal_" + family, core::join(include, "/variant.h\"\nnamespace foveal::cuda {\nconstexpr ", type,
                                         "Variant kVariant", initializer, ";\n}\n", include, "/kernel.cuh\"\n")};
}

}  // namespace foveal::cuda
