// The one search for NVRTC, which serves Python, C++ and the plugins alike.
#pragma once

#include <string>

#include "cuda/runtime/symbols.h"

namespace foveal::cuda {

struct NvrtcLibrary {
  void* library;
  Version version;
  std::string path;

  std::string describe() const { return "NVRTC " + version.text() + " (" + path + ")"; }
};

// $FOVEAL_NVRTC, or else the newest major version that the driver can load, from the first of: NVIDIA's wheels, a conda
// environment, the loader's path and a toolkit. Throws std::runtime_error, which says what to install.
NvrtcLibrary find_nvrtc();

// Names a folder of Python packages. The one that holds this library's package is known already.
void add_package_folder(const std::string& folder);

}  // namespace foveal::cuda
