// Lengths, offsets and page ids in host memory, which can be refused up front where a GPU can only report a fault.
#pragma once

#include "core/backend.h"

namespace foveal::core {

void check_values(const Call& call, const rules::Problem& problem);

}  // namespace foveal::core
