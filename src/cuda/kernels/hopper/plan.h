// The host side of the Hopper prefill kernel, which takes 16-bit queries with aligned rows.
#pragma once

#include "cuda/families.h"
#include "cuda/kernels/hopper/schedule.h"
#include "cuda/kernels/mask_summary/plan.h"

namespace foveal::cuda {

extern const Family kHopperFamily;

// What must hold on the device for a launch to have any work.
enum class Condition { kNone, kHasQueries, kByList, kByMap };

struct HopperStep final : Step {
  HopperVariant variant{};
  Range q_lens{};
  Schedule schedule{};
  bool longest_first = false;
  int ctas = 0;
  int box_keys = 0, cached_keys = 0;  // as in PersistentParams
  bool beside_previous = false;       // likewise
  Condition condition = Condition::kNone;
  MaskSummaryPlan summary;
  PackedRows packed{};

  void run(Runtime& runtime) const override;
  std::string describe() const override;
  std::vector<KernelSource> kernels() const override { return summary.kernels_before(source_of(variant)); }
  bool overlap_previous_step() override;
};

// Both take the problem that the prefill's passes leave.
const char* hopper_unsupported(const rules::Problem& problem, const Target& target);
HopperStep plan_hopper(const rules::Problem& problem, const Target& target, Range q_lens);

}  // namespace foveal::cuda
