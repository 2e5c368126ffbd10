// What the host and the merge kernel agree on.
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

using MergeParams = rules::MergeProblem;

}  // namespace foveal::cuda
