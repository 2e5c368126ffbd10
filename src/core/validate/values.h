// What the rules would flag as a fault, refused up front where a GPU can only report it.
#pragma once

#include "core/validate.h"

namespace foveal::core {

// Without features.ragged the shapes alone tell whether the tables are long enough, and no kernel asks. Reads no
// tensor.
void check_fixed_lengths(const rules::Problem& problem);

// Lengths, offsets, page ids, beams, depths, positions and scales in host memory.
void check_values(const Call& call, const Sizes& sizes, const rules::Problem& problem);

}  // namespace foveal::core
