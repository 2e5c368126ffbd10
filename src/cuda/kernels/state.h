#pragma once

#include "rules/basics.h"

namespace foveal::cuda {

// The layout of Context::state.
struct State {
  static constexpr int kCounters = 4064;

  u32 faults;
  u32 unused[31];           // keeps the counters off the line that the caller reads
  u32 counters[kCounters];  // every kernel finds them zero, uses them as it likes, and leaves them zero
};

}  // namespace foveal::cuda
