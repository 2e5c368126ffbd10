// The host side of the portable prefill kernel, which takes any problem on any GPU.
#pragma once

#include "cuda/families.h"
#include "cuda/kernels/mask_summary/plan.h"
#include "cuda/kernels/portable/variant.h"

namespace foveal::cuda {

extern const Family kPortableFamily;

struct PortableStep final : Step {
  PortableVariant variant;
  Range q_lens;
  TokenTiles token_tiles{};
  PortableGrid grid;
  MaskSummaryPlan summary;

  void run(Runtime& runtime) const override;
  std::string describe() const override;
  std::vector<KernelSource> kernels() const override { return summary.kernels_before(source_of(variant)); }
};

// Takes the problem that the prefill's passes leave.
PortableStep plan_portable(const rules::Problem& problem, const Target& target, Range q_lens);

}  // namespace foveal::cuda
