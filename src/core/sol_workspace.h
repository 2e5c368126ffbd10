// The memory of Sol-Attn's passes, on any backend.
#pragma once

#include "rules/problem.h"

namespace foveal::core {

// A multiple of 16. It may be too large for an integer.
double sol_workspace_bytes(const rules::Problem& problem);

// Points Problem::sol and Problem::list into memory that is aligned to 16 bytes.
void place_sol_workspace(rules::Problem& problem, char* memory);

}  // namespace foveal::core
