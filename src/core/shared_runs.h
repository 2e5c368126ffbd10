// The two problems into which rules/shared_runs.h divides a call.
#pragma once

#include <cstddef>

#include "rules/shared_runs.h"

namespace foveal::core {

// Why a call's `prefixes` save it nothing, or null. Its result is the same either way.
const char* sharing_unsupported(const rules::Problem& problem);

struct DividedCall {
  rules::Problem shared, own;
  rules::RunWorkspace work;
  std::size_t bytes;  // of `work`, and of an LSE that the call itself lacks

  // `memory` is aligned to 16 bytes. With null, the problems can only be planned. By default a run is one part.
  static DividedCall of(const rules::Problem& problem, char* memory, int part_tokens = kMaxTokens);
};

}  // namespace foveal::core
