// The host side of the passes that turn Sol-Attn into a key list.
#pragma once

#include <array>

#include "cuda/kernels/sol/variant.h"
#include "cuda/plan.h"

namespace foveal::cuda {

struct SolStep final : Step {
  struct Pass {
    SolVariant variant;
    int items, heads, ctas;
  };
  std::array<Pass, 3> passes{};

  void run(Runtime& runtime) const override;
  std::string describe() const override;
  std::vector<KernelSource> kernels() const override;
};

// Takes the problem that prepare leaves.
SolStep plan_sol(const rules::Problem& problem);

}  // namespace foveal::cuda
