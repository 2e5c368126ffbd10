#pragma once

#include "rules/basics.h"

namespace foveal::cuda {

// The atomic counters of a call's CTAs. Every kernel finds them zero and leaves them zero, so two calls that may
// overlap must not share them. This is also the layout of Context::state.
struct Counters {
  static constexpr int kArrivals = 4061;

  u32 line_of_status[32];   // Context::state starts with a status, which the caller reads
  u32 tickets, departures;  // of a persistent kernel's scheduler, which may run beside a decode
  u32 finished;             // the pieces of a StepPlan
  u32 arrivals[kArrivals];  // of the CTAs that split a row's keys
};

}  // namespace foveal::cuda
