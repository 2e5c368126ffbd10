// Which kernels some calls need. It takes no GPU, and goes through the same planning and launching as a real call.
#pragma once

#include <functional>
#include <vector>

#include "cuda/runtime/gpu.h"
#include "foveal/foveal.h"

namespace foveal::cuda {

enum class Variants {
  kLaunched,
  kCandidates,  // see Gpu::wants_candidates
};

// Each kernel once. `calls` makes its calls on host tensors, whose memory is never touched, and names the backend
// that it is given. No two dry runs may overlap.
std::vector<KernelSource> dry_run(const GpuInfo& gpu, Variants wanted, const std::function<void(Backend)>& calls);

}  // namespace foveal::cuda
