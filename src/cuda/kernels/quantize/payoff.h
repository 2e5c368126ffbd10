// Whether 8-bit products win back the passes that make their operands.
#pragma once

#include "cuda/target.h"
#include "rules/problem.h"

namespace foveal::cuda {

// Why the call is not sure to be faster in 8 bits, or null. Only Hopper's kernel has been measured.
const char* why_8_bits_cost(const rules::Problem& problem, const Target& target);

}  // namespace foveal::cuda
