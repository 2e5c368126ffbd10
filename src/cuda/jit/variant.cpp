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
  const std::string name = "foveal_" + family;
  return {name,
          core::join("#include \"cuda/kernels/", family, "/kernel.cuh\"\n", "namespace foveal::cuda::", family, " {\n",
                     "constexpr Variant kVariant", initializer, ";\n", "using T = Traits<kVariant>;\n",
                     "FOVEAL_KERNEL(", name, ", Params, T::kThreads, T::kCtasPerSm) { kernel<T>(params); }\n}\n")};
}

}  // namespace foveal::cuda
