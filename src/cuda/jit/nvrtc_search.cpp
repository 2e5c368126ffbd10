#include "cuda/jit/nvrtc_search.h"

#include <nvrtc.h>

#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <vector>

#include "cuda/runtime/driver.h"

namespace foveal::cuda {
namespace {

namespace fs = std::filesystem;

// Up to 12.3 there is no mma.sync for E4M3. On sm_90, 12.4 and the first 12.5 compile it to code that loses its sums.
constexpr Version kOldest{12, 6};
constexpr const char* kAdvice =
    ". Run `pip install --upgrade nvidia-cuda-nvrtc` (for a CUDA 12 driver, `pip install nvidia-cuda-nvrtc-cu12`), or "
    "set FOVEAL_NVRTC to the path of a libnvrtc.so.12 or .13.";

std::mutex mutex;
std::vector<fs::path> package_folders;

std::vector<fs::path> folders_to_search() {
  const std::lock_guard lock(mutex);
  std::vector<fs::path> packages = package_folders, folders;
  packages.push_back(fs::absolute(path_of(find_nvrtc)).parent_path().parent_path());
  for (const fs::path& root : packages) {
    folders.insert(folders.end(), {root / "nvidia/cu13/lib", root / "nvidia/cuda_nvrtc/lib"});
  }
  for (const fs::path& root : packages) {  // conda's lib/ holds pythonX.Y/site-packages/
    if (root.filename() == "site-packages") folders.push_back(root.parent_path().parent_path());
  }
  const auto add = [&](const char* variable, const char* below) {
    if (const char* root = std::getenv(variable); root && *root) folders.push_back(fs::path(root) / below);
  };
  add("CONDA_PREFIX", "lib");
  folders.emplace_back();  // the loader's own search
  add("CUDA_HOME", "lib64");
  return folders;
}

NvrtcLibrary described(void* library) {
  FOVEAL_IMPORT(get_version, nvrtcVersion);
  NvrtcLibrary found{library, {}, path_of(get_version)};
  get_version(&found.version.major, &found.version.minor);
  return found;
}

// Empty if it serves.
std::string objection_to(const NvrtcLibrary& found, std::optional<Version> driver) {
  if (found.version < kOldest) return found.describe() + " is too old: Foveal needs " + kOldest.text();
  if (!driver || found.version.major <= driver->major) return "";
  return "the driver, which is for CUDA " + driver->text() + ", cannot load kernels from " + found.describe();
}

NvrtcLibrary search() {
  const std::optional<Version> driver = installed_driver_version();
  if (const char* path = std::getenv("FOVEAL_NVRTC"); path && *path) {
    void* library = dlopen(path, RTLD_LAZY);
    if (!library)
      throw std::runtime_error(std::string("FOVEAL_NVRTC must be the path of libnvrtc.so.12 or .13: ") + dlerror());
    NvrtcLibrary found = described(library);
    if (const std::string objection = objection_to(found, driver); !objection.empty())
      throw std::runtime_error(objection + kAdvice);
    return found;
  }
  std::string objection = "NVRTC, which compiles the GPU kernels, was not found";
  const std::vector<fs::path> folders = folders_to_search();
  for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
    for (const fs::path& folder : folders) {
      void* library = dlopen((folder / name).c_str(), RTLD_LAZY);
      if (!library) continue;
      NvrtcLibrary found = described(library);
      objection = objection_to(found, driver);
      if (objection.empty()) return found;
    }
  }
  throw std::runtime_error(objection + kAdvice);
}

}  // namespace

NvrtcLibrary find_nvrtc() {
  NvrtcLibrary found = search();
  // NVRTC opens its built-ins by name, which finds a copy outside the loader's path only if that is already open.
  dlopen(fs::path(found.path).replace_filename("libnvrtc-builtins.so." + found.version.text()).c_str(), RTLD_LAZY);
  return found;
}

void add_package_folder(const std::string& folder) {
  const std::lock_guard lock(mutex);
  package_folders.push_back(fs::absolute(folder));
}

}  // namespace foveal::cuda
