// The part of lowering that turns options into features.
#pragma once

#include "core/backend.h"

namespace foveal::core {

// `problem` already has the call's sizes, sequences and cache.
void lower_options(const Call& call, rules::Problem& problem);

}  // namespace foveal::core
