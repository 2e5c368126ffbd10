#pragma once

#include "core/interrupts.h"
#include "rules/problem.h"

namespace foveal::cpu {

// For a call with `prefixes`. Returns false, with nothing written, if no sequence takes part in a run.
bool attend_with_shared_runs(const rules::Problem& problem, core::Interrupts& interrupts);

}  // namespace foveal::cpu
