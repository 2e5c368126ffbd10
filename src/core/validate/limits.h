// The most tokens that a sequence may have, and the argument that says so.
#pragma once

#include <cstdint>

#include "core/validate.h"

namespace foveal::core {

struct Limit {
  std::int64_t tokens;
  const char* source;
};

Limit query_limit(const Call& call, const Sizes& sizes);
Limit key_limit(const Call& call, const Sizes& sizes);

}  // namespace foveal::core
