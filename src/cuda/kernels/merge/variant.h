// The variants of the merge kernel.
#pragma once

#include "rules/problem.h"

namespace foveal::cuda {

constexpr int kMergeThreads = 256;

struct MergeVariant {
  static constexpr const char* kFamily = "merge";

  int width;  // adjacent channels that a thread takes; more than 1 needs aligned rows

  FOVEAL_FIELDS(width)
  bool operator==(const MergeVariant&) const = default;
};

}  // namespace foveal::cuda
