// The scan of a dense mask and a bit mask that comes before a prefill kernel. See cuda/family.h.
#pragma once

#include "cuda/family.h"
#include "cuda/kernels/mask_summary/variant.h"

namespace foveal::cuda {

struct MaskSummaryPlan {
  MaskSummaryVariant variant{};
  MaskSummaryGrid grid{};
  MaskSummary summary{};            // all but its address
  std::size_t workspace_bytes = 0;  // a multiple of 16
};

// Unless the problem has_summary, the plan has no tiles and launches nothing.
MaskSummaryPlan plan_mask_summary(const rules::Problem& problem, int tile_rows, int tile_keys);
MaskSummary run(const MaskSummaryPlan& plan, const rules::Problem& problem, const Runtime& runtime);
KernelSource source_of(const MaskSummaryVariant& variant);

}  // namespace foveal::cuda
