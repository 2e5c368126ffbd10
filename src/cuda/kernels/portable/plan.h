// The portable prefill kernel, which takes any problem on any GPU. See cuda/family.h.
#pragma once

#include "cuda/family.h"
#include "cuda/kernels/mask_summary/plan.h"
#include "cuda/kernels/portable/variant.h"

namespace foveal::cuda {

struct PortablePlan {
  PortableVariant variant;
  Range q_lens;
  PortableGrid grid;
  MaskSummaryPlan summary;
  std::size_t workspace_bytes;
};

PortablePlan plan_portable(const rules::Problem& problem, const Target& target, Range q_lens);
void run(const PortablePlan& plan, const rules::Problem& problem, const Runtime& runtime, const Quantized& quantized);
std::string describe(const PortablePlan& plan);
KernelSource source_of(const PortableVariant& variant);

}  // namespace foveal::cuda
