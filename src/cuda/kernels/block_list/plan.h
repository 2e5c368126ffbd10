// The pass that turns a block map into key lists. A map whose blocks are smaller than a tile is then attended to by
// whichever of two launches is faster for its contents, and the other ends at once.
#pragma once

#include <optional>

#include "cuda/kernels/block_list/variant.h"
#include "cuda/plan.h"

namespace foveal::cuda {

struct BlockListStep final : Step {
  int ctas = 0;
  BlockCosts costs{};

  // Leaves the lists in Runtime::prepared, and sets Runtime::verdict.
  void run(Runtime& runtime) const override;
  std::string describe() const override;
  std::vector<KernelSource> kernels() const override;
};

// The same call with lists in place of its map, if that may be faster.
std::optional<rules::Problem> with_listed_blocks(const rules::Problem& problem, const GpuInfo& gpu);

BlockListStep plan_block_list(const rules::Problem& problem, const GpuInfo& gpu);
std::size_t block_list_bound(const rules::Problem& largest);

}  // namespace foveal::cuda
