// The sizes at which compiling ahead plans a call.
#pragma once

#include <functional>

#include "core/backend.h"

namespace foveal::core {

// Visits the call itself, and samples of those with the same options and no more sequences, queries or keys.
void for_each_smaller_problem(const Call& largest, Backend backend,
                              const std::function<void(const rules::Problem&)>& visit);

}  // namespace foveal::core
