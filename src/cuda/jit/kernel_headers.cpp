#include "cuda/jit/kernel_headers.h"

namespace foveal::cuda {

std::span<const KernelHeader> kernel_headers() {
  static constexpr KernelHeader kHeaders[] = {
#include "kernel_headers.inc"
  };
  return kHeaders;
}

}  // namespace foveal::cuda
