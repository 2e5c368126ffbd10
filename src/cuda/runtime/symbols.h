// Functions of a library that is opened at run time.
#pragma once

#include <dlfcn.h>

#include <compare>
#include <stdexcept>
#include <string>

namespace foveal::cuda {

struct Version {
  int major = 0, minor = 0;

  auto operator<=>(const Version&) const = default;  // NOLINT(modernize-use-nullptr): it compares with a literal 0
  std::string text() const { return std::to_string(major) + "." + std::to_string(minor); }
};

// The file of the library that holds this function.
template <class Function>
std::string path_of(Function* function) {
  Dl_info found{};
  dladdr(reinterpret_cast<void*>(function), &found);
  return found.dli_fname;
}

inline void* find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(std::string(dlerror()) + ". Foveal needs CUDA 12 or later.");
  return symbol;
}

}  // namespace foveal::cuda

// Declares `member`, which points to `function` in `library`. Macros in the argument are expanded first, since cuda.h
// maps a name to the version that it declares: cuCtxPushCurrent is cuCtxPushCurrent_v2.
// NOLINTBEGIN(bugprone-macro-parentheses): `member` is a declared name
#define FOVEAL_IMPORT(member, function) \
  decltype(&(function)) member = reinterpret_cast<decltype(&(function))>(find_symbol(library, FOVEAL_QUOTE(function)))
#define FOVEAL_IMPORT_IF_PRESENT(member, function) \
  decltype(&(function)) member = reinterpret_cast<decltype(&(function))>(dlsym(library, FOVEAL_QUOTE(function)))
// NOLINTEND(bugprone-macro-parentheses)
#define FOVEAL_QUOTE(text) #text
