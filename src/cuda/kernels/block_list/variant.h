// The variant and the parameters of the pass that turns a block map into key lists.
#pragma once

#include "cuda/device/counters.h"
#include "rules/problem.h"

namespace foveal::cuda {

struct BlockListVariant {
  static constexpr const char* kFamily = "block_list";
  static constexpr int kWarps = 8, kThreads = 32 * kWarps;
  static constexpr int kCell = 64;  // the queries of a list, and the keys of an entry

  rules::Features features;  // only the map

  FOVEAL_FIELDS(features)
  bool operator==(const BlockListVariant&) const = default;
};

// Exactly one of these is not 0.
struct BlockListVerdict {
  int by_list, by_map;
};

struct BlockCosts {
  int cell, whole_tile, masked_tile;
};

// A warp writes two neighbouring lists of problem.list.
struct BlockListParams {
  rules::Problem problem;
  int sequences, heads, lists;  // that the map tells apart
  BlockCosts costs;
  Counters* counters;
  BlockListVerdict* verdict;
};

}  // namespace foveal::cuda
