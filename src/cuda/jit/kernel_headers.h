// The headers of rules/ and cuda/kernels/, which the build embeds in the library.
#pragma once

#include <span>

namespace foveal::cuda {

struct KernelHeader {
  const char* path;  // under src/
  const char* text;
};

std::span<const KernelHeader> kernel_headers();

}  // namespace foveal::cuda
