// The scan of a dense mask and a bit mask that comes before a prefill kernel.
#pragma once

#include "cuda/kernels/mask_summary/variant.h"
#include "cuda/plan.h"

namespace foveal::cuda {

struct MaskSummaryPlan {
  MaskSummaryVariant variant{};
  MaskSummaryGrid grid{};
  MaskSummary summary{};            // all but its address
  std::size_t workspace_bytes = 0;  // a multiple of 16

  MaskSummary run(const Runtime& runtime) const;
  std::vector<KernelSource> kernels_before(const KernelSource& prefill) const;  // and the prefill's own
};

// Unless the problem has_summary, the plan has no tiles and launches nothing.
MaskSummaryPlan plan_mask_summary(const rules::Problem& problem, int tile_rows, int tile_keys);
std::size_t mask_summary_bound(const rules::Problem& p);

}  // namespace foveal::cuda
