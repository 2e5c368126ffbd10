// Which kernels a call runs. Planning reads no tensor and needs no GPU.
#pragma once

#include <optional>

#include "cuda/kernels/decode/plan.h"
#include "cuda/kernels/hopper/plan.h"
#include "cuda/kernels/portable/plan.h"
#include "cuda/kernels/prepare/plan.h"
#include "cuda/kernels/quantize/plan.h"

namespace foveal::cuda {

constexpr double kMostDequantizedBytes = 512 << 20;  // of the 16-bit copy that Hopper reads an 8-bit cache from

// The launches, in order. Decode takes the sequences with few queries, and one of the prefill kernels the others.
struct Plan {
  std::optional<PreparePlan> prepare{};
  std::optional<DecodePlan> decode{};
  std::optional<QuantizePlan> quantize{};
  std::optional<HopperPlan> hopper{};
  std::optional<PortablePlan> portable{};

  const char* why_not_decode = nullptr;
  const char* why_not_hopper = nullptr;
  const char* why_not_quantized = nullptr;  // though the call permits it
  std::size_t workspace_bytes = 0;
};

Plan plan_call(const rules::Problem& problem, const Target& target);
void run(const Plan& plan, const rules::Problem& given, const Runtime& runtime);
std::string describe(const Plan& plan);

}  // namespace foveal::cuda
