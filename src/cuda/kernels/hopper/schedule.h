// Shares out the work of the Hopper kernel among its CTAs, from lengths that the host knows.
#pragma once

#include "cuda/kernels/hopper/variant.h"

namespace foveal::cuda {

struct CostedSchedule {
  Schedule schedule;
  int ctas;
  i64 steps;  // of the busiest CTA, with what its pieces and their merging cost
  bool longest_first = false;
};

// The shortest of up to five deals: items alone or in pairs, with jobs whole or split, and the longest items first,
// among as many heads as have their keys in L2 together. A ragged problem is taken at its upper bounds. Splitting takes
// counters.
CostedSchedule plan_schedule(const HopperVariant& variant, const rules::Problem& problem, int most_ctas, bool may_split,
                             int cached_keys);

}  // namespace foveal::cuda
