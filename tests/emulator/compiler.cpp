// Builds a kernel's source with the host compiler, against the twins of cuda/device/ptx/.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "machine.h"

namespace foveal::emulator {
namespace {

namespace fs = std::filesystem;

// memory.cpp answers the sanitizers' calls. Every frame stays on the stack, for the reports.
// Without forced inlining a kernel builds twice as fast, which saves more than its slower run costs.
constexpr const char* kCompile =
    "'" FOVEAL_COMPILER
    "' -std=c++20 -O1 -g1 -w -fPIC -fno-plt -fvisibility=hidden -fno-strict-aliasing -ffp-contract=off"
    " -fno-optimize-sibling-calls -fno-exceptions -fsanitize=thread,alignment,bounds,integer-divide-by-zero"
    " -Dalways_inline="
#ifdef __clang__
    " -gdwarf-4 -mllvm -tsan-instrument-func-entry-exit=0";
#else
    " -fstack-reuse=none --param=tsan-instrument-func-entry-exit=0";
#endif
constexpr const char* kLink = "'" FOVEAL_COMPILER "' -shared -Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset";

std::string in_quotes(const fs::path& path) { return " '" + path.string() + "'"; }

std::string own_path() {
  Dl_info object;
  dladdr(reinterpret_cast<void*>(&compile), &object);
  return object.dli_fname;
}

// A folder of this process's own, beside the cache.
struct Workshop {
  fs::path path = fs::path(FOVEAL_KERNEL_CACHE) / std::to_string(getpid());

  Workshop() { fs::create_directories(path); }
  ~Workshop() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  std::string run(const std::string& command) const {
    const Output output = run_command("cd" + in_quotes(path) + " && " + command);
    if (!output.succeeded) throw std::runtime_error("the host compiler refused a kernel:\n" + output.text);
    return output.text;
  }
};

}  // namespace

Output run_command(const std::string& command) {
  FILE* pipe = popen((command + " 2>&1").c_str(), "r");
  if (!pipe) return {false, "cannot run " + command};
  std::string text;
  std::array<char, 4096> block{};
  while (const std::size_t count = std::fread(block.data(), 1, block.size(), pipe)) text.append(block.data(), count);
  return {pclose(pipe) == 0, text};
}

Kernel compile(const cuda::KernelSource& source) {
  const Workshop workshop;
  std::ofstream(workshop.path / "kernel.cpp") << source.text;
  const std::string compile_source = std::string(kCompile) + " -fno-working-directory -I" + in_quotes(FOVEAL_TWINS) +
                                     " -I" + in_quotes(FOVEAL_SOURCES) + " -include builtins.h kernel.cpp";
  const std::size_t key = std::hash<std::string>{}(compile_source + kLink + workshop.run(compile_source + " -E"));
  const fs::path library = fs::path(FOVEAL_KERNEL_CACHE) / format("%016zx.so", key);
  if (!fs::exists(library)) {
    workshop.run(compile_source + " -c -o kernel.o");
    workshop.run(kLink + std::string(" kernel.o -o kernel.so") + in_quotes(own_path()));
    fs::rename(workshop.path / "kernel.so", library);
  }

  void* handle = dlopen(library.c_str(), RTLD_NOW);
  void* entry = handle ? dlsym(handle, source.name.c_str()) : nullptr;
  if (!entry) throw std::runtime_error(dlerror());
  return {source.name, library, static_cast<const EntryPoint*>(entry)};
}

}  // namespace foveal::emulator
