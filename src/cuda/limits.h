// Refuses a call that is too large for a GPU. Counts are doubles, in which no product of sizes overflows.
#pragma once

#include "core/errors.h"
#include "core/validate/footprint.h"
#include "rules/basics.h"

namespace foveal::cuda {

constexpr const char* kMakeItSmaller = "Pass tighter bounds on the lengths, or split the batch.";

// For units of work that a grid indexes.
inline int checked_count(double count, const char* unit) {
  if (count >= 0x1p31) {
    core::refuse("this call has ", count, " ", unit, ", and a GPU takes fewer than 2^31. ", kMakeItSmaller);
  }
  return static_cast<int>(count);
}

inline void check_workspace(double bytes) {
  if (bytes >= double(i64{1} << core::kMaxSpanBits)) {
    core::refuse("this call needs ", bytes, " bytes of workspace, which no GPU has. ", kMakeItSmaller);
  }
}

}  // namespace foveal::cuda
