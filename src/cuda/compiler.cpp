#include "cuda/compiler.h"

#include <nvrtc.h>

#include <cstdlib>
#include <filesystem>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/kernel_headers.h"

namespace foveal::cuda {
namespace {

namespace fs = std::filesystem;

// Up to 12.3 there is no mma.sync for E4M3. On sm_90, 12.4 and the first 12.5 compile it to code that loses its sums.
constexpr Version kOldestNvrtc{12, 6};
constexpr const char* kAdvice =
    "Run `pip install --upgrade nvidia-cuda-nvrtc` (for a CUDA 12 driver, nvidia-cuda-nvrtc-cu12), or set FOVEAL_NVRTC "
    "to the path of a libnvrtc.so.12 or .13.";

std::mutex folders_mutex;
std::vector<fs::path> folders;

void* open_nvrtc() {
  if (const char* path = std::getenv("FOVEAL_NVRTC"); path && *path) {
    if (void* library = dlopen(path, RTLD_LAZY)) return library;
    throw std::runtime_error(std::string("FOVEAL_NVRTC must be the path of libnvrtc.so.12 or .13: ") + dlerror());
  }
  const std::lock_guard lock(folders_mutex);
  std::vector<fs::path> places = folders;
  places.emplace_back();  // the loader's own search
  for (const fs::path& folder : places) {
    for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
      if (void* library = dlopen((folder / name).c_str(), RTLD_LAZY)) return library;
    }
  }
  throw std::runtime_error(std::string("NVRTC, which compiles the GPU kernels, was not found. ") + kAdvice);
}

struct Nvrtc {
  void* library = open_nvrtc();
  FOVEAL_IMPORT(get_version, nvrtcVersion);
  FOVEAL_IMPORT(error_string, nvrtcGetErrorString);
  FOVEAL_IMPORT(create_program, nvrtcCreateProgram);
  FOVEAL_IMPORT(destroy_program, nvrtcDestroyProgram);
  FOVEAL_IMPORT(compile_program, nvrtcCompileProgram);
  FOVEAL_IMPORT(log_size, nvrtcGetProgramLogSize);
  FOVEAL_IMPORT(get_log, nvrtcGetProgramLog);
  FOVEAL_IMPORT(cubin_size, nvrtcGetCUBINSize);
  FOVEAL_IMPORT(get_cubin, nvrtcGetCUBIN);
  Version version;
  fs::path path = path_of(get_version);

  Nvrtc() {
    check(get_version(&version.major, &version.minor));
    if (version < kOldestNvrtc) {
      throw std::runtime_error(describe() + " is too old: Foveal needs " + kOldestNvrtc.text() + ". " + kAdvice);
    }
    // NVRTC opens its built-ins by name, which finds a copy outside the loader's path only if that is already open.
    dlopen((path.parent_path() / ("libnvrtc-builtins.so." + version.text())).c_str(), RTLD_LAZY);
  }

  std::string describe() const { return "NVRTC " + version.text() + " (" + path.string() + ")"; }

  void check(nvrtcResult status) const {
    if (status != NVRTC_SUCCESS) throw std::runtime_error(std::string("NVRTC failed: ") + error_string(status));
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc api;
  return api;
}

std::vector<std::string> options_for(int arch) {
  std::vector<std::string> options{
      "-arch=sm_" + std::to_string(arch) + (arch == 90 ? "a" : ""), "-std=c++20", "-default-device", "-Xptxas=-v",
      "--prec-div=false"};  // precise division is a subroutine call, which serialises wgmma
  // NVRTC's own cache would start the driver, keep a second copy, and leave the assembler's report out of the log.
  if (nvrtc().version >= Version{12, 9}) options.emplace_back("--no-cache");
  return options;
}

Binary run_nvrtc(const KernelSource& source, int arch) {
  const Nvrtc& api = nvrtc();
  const std::vector<std::string> options = options_for(arch);
  std::vector<const char*> paths, texts, words;
  for (const KernelHeader& header : kernel_headers()) {
    paths.push_back(header.path);
    texts.push_back(header.text);
  }
  words.reserve(options.size());
  for (const std::string& option : options) words.push_back(option.c_str());

  nvrtcProgram program = nullptr;
  api.check(api.create_program(&program, source.text.c_str(), "variant.cu", paths.size(), texts.data(), paths.data()));
  const std::unique_ptr<nvrtcProgram, decltype(api.destroy_program)> owner(&program, api.destroy_program);
  const auto fetch = [&](auto get_size, auto get) {
    std::size_t size = 0;
    api.check(get_size(program, &size));
    std::string bytes(size, '\0');
    api.check(get(program, bytes.data()));
    return bytes;
  };

  const nvrtcResult status = api.compile_program(program, words.size(), words.data());
  std::string log = fetch(api.log_size, api.get_log);
  std::erase(log, '\0');
  if (status == NVRTC_ERROR_INVALID_OPTION) {
    throw std::runtime_error(describe_compiler() + " refuses " + options.front() +
                             ", so this GPU needs another version. " + kAdvice + "\n" + log);
  }
  if (status != NVRTC_SUCCESS) {
    throw std::runtime_error(describe_compiler() + " could not compile " + source.name + " (" +
                             api.error_string(status) + "):\n" + log + "\n" + source.text);
  }
  return {fetch(api.cubin_size, api.get_cubin), log};
}

Digest digest_of_headers() {
  Digest digest;
  for (const KernelHeader& header : kernel_headers()) digest.add(header.path).add(header.text);
  return digest;
}

std::string key_of(const KernelSource& source, int arch) {
  static const Digest headers = digest_of_headers();
  Digest digest = headers;
  digest.add(nvrtc().version.text()).add(source.text);
  for (const std::string& option : options_for(arch)) digest.add(option);
  return source.name + "-" + digest.hex();
}

}  // namespace

void add_nvrtc_directory(std::string folder) {
  const std::lock_guard lock(folders_mutex);
  folders.emplace_back(std::move(folder));
}

Binary compile(const KernelSource& source, int arch, const KernelCache& cache) {
  const std::string key = key_of(source, arch);
  if (std::optional<Binary> cached = cache.find(key)) return std::move(*cached);
  Binary binary = run_nvrtc(source, arch);
  cache.store(key, binary);
  return binary;
}

bool precompile(const KernelSource& source, int arch, const KernelCache& cache) {
  const std::string key = key_of(source, arch);
  if (cache.find(key)) return false;
  if (cache.store(key, run_nvrtc(source, arch))) return true;
  throw std::runtime_error("could not write to the kernel cache (" + cache.describe() + ")");
}

void check_compiler_fits(Version driver) {
  if (nvrtc().version.major <= driver.major) return;
  throw std::runtime_error("the driver, which is for CUDA " + driver.text() + ", cannot load kernels from " +
                           describe_compiler() +
                           ". Run `pip install nvidia-cuda-nvrtc-cu12` and set FOVEAL_NVRTC to "
                           "the path of its libnvrtc.so.12, or install a newer driver.");
}

std::string describe_compiler() { return nvrtc().describe(); }

}  // namespace foveal::cuda
