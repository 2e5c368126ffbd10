// Chooses the Schedule of the Hopper kernel, from lengths that the host knows.
#pragma once

#include "cuda/kernels/hopper/variant.h"

namespace foveal::cuda {

struct CostedSchedule {
  Schedule schedule;
  int ctas;
  i64 steps;  // of the busiest CTA, with the cost of its splits
  bool longest_first = false;
};

// The shortest of up to five schedules: items alone or in pairs, with jobs whole or split; and the longest items first,
// among as many heads as have their keys in L2 together. A ragged problem is taken at its upper bounds. Only a launch
// that has the arrival counters to itself `may_split`.
CostedSchedule plan_schedule(const HopperVariant& variant, const rules::Problem& problem, int most_ctas, bool may_split,
                             int cached_keys);

}  // namespace foveal::cuda
