// The passes that come before any prefill kernel: prepare, and with 8-bit products quantize.
#pragma once

#include "cuda/plan.h"

namespace foveal::cuda {

// The problem that the passes would leave to the prefill kernel. With `staging` they copy the live keys to the
// workspace; they always do so if the problem needs_staging.
rules::Problem after_passes(const rules::Problem& problem, const Target& target, bool staging);

// Returns the same.
rules::Problem add_passes(Plan& plan, const rules::Problem& problem, const Target& target, Range q_lens, bool staging);

// The workspace bound of the passes and of the mask summary, with or without staging.
std::size_t passes_bound(const rules::Problem& largest, const Target& target, bool may_stage);

}  // namespace foveal::cuda
