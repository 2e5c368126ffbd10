// From a kernel's variant to its source, and to the loaded kernel.
//
// A variant is a struct of constants with FOVEAL_FIELDS. Its kFamily names a folder of cuda/kernels/ and a namespace,
// in which kernel.cuh defines Variant, Params, Traits<variant> and kernel<Traits>(params).
#pragma once

#include <deque>
#include <initializer_list>
#include <mutex>
#include <string>
#include <string_view>
#include <type_traits>

#include "cuda/runtime/gpu.h"
#include "rules/features.h"

namespace foveal::cuda {

// "{.first = 1, .second = 2}", from a list of names with commas. It leaves out the values that are "{}".
std::string designated_initializer(std::string_view names, std::initializer_list<std::string> values);

KernelSource variant_source(const std::string& family, const std::string& initializer);

// A value as a C++ initialiser.
template <class Value>
std::string initializer_of(const Value& value) {
  if constexpr (std::is_scalar_v<Value>) {
    const std::string number = std::to_string(static_cast<int>(value));
    if (value == Value{}) return "{}";
    return std::is_enum_v<Value> ? "Enumerator{" + number + "}" : std::is_same_v<Value, bool> ? "true" : number;
  } else if constexpr (std::is_same_v<Value, rules::Features>) {
    return value.visit_groups(
        [](const auto&... groups) { return "{{" + ((initializer_of(groups) + ", ") + ...) + "}}"; });
  } else {
    return value.visit_fields([](std::string_view names, const auto&... fields) {
      return designated_initializer(names, {initializer_of(fields)...});
    });
  }
}

template <class Variant>
KernelSource source_of(const Variant& variant) {
  return variant_source(Variant::kFamily, initializer_of(variant));
}

// The loaded kernel of a variant. A process has few variants, so a list is the fastest table.
template <class Variant>
Gpu::Kernel kernel_of(Gpu& gpu, const Variant& variant) {
  struct Entry {
    Entry(const Gpu* gpu, const Variant& variant) : gpu(gpu), variant(variant) {}
    const Gpu* gpu;
    Variant variant;
    Gpu::Kernel kernel = nullptr;
    std::mutex loading;  // so that one thread compiles the kernel, without holding up calls of other kernels
  };
  static std::mutex mutex;
  static auto& entries = *new std::deque<Entry>;  // never destroyed: other threads may call while the process exits

  Entry& entry = [&]() -> Entry& {
    const std::lock_guard lock(mutex);
    for (Entry& known : entries) {
      if (known.gpu == &gpu && known.variant == variant) return known;
    }
    return entries.emplace_back(&gpu, variant);
  }();
  const std::lock_guard lock(entry.loading);
  if (!entry.kernel) entry.kernel = gpu.load(source_of(variant));
  return entry.kernel;
}

}  // namespace foveal::cuda
