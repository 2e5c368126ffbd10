#pragma once

namespace foveal::cuda {

// Describes a tensor to TMA. Only the Gpu that encoded it can read it.
struct alignas(64) TensorMap {
  char opaque[128];
};

}  // namespace foveal::cuda
