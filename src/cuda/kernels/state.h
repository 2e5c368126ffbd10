#pragma once

#include "rules/basics.h"

namespace foveal::cuda {

// The layout of Context::state.
struct State {
  static constexpr int kCounters = 4062;

  u32 faults;
  u32 unused[31];  // keeps the counters off the line that the caller reads

  // Every kernel finds these zero and leaves them zero.
  u32 tickets, departures;  // of Hopper prefill's queue, which may run beside a decode
  u32 counters[kCounters];
};

}  // namespace foveal::cuda
