// The Hopper prefill kernel, which takes 16-bit problems that the copy engine can read. See cuda/family.h.
#pragma once

#include "cuda/family.h"
#include "cuda/kernels/hopper/schedule.h"
#include "cuda/kernels/mask_summary/plan.h"

namespace foveal::cuda {

struct HopperPlan {
  HopperVariant variant;
  Range q_lens;
  Schedule schedule;
  bool longest_first;
  int ctas;
  int box_keys, cached_keys;  // as in HopperParams
  MaskSummaryPlan summary;
  std::size_t workspace_bytes;
  bool beside_decode = false;  // as in HopperParams
};

const char* hopper_unsupported(const rules::Problem& problem, const Target& target);
HopperPlan plan_hopper(const rules::Problem& problem, const Target& target, Range q_lens);
void run(const HopperPlan& plan, const rules::Problem& problem, const Runtime& runtime,
         const Quantized& quantized = {});
std::string describe(const HopperPlan& plan);
KernelSource source_of(const HopperVariant& variant);

}  // namespace foveal::cuda
