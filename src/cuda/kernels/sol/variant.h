// The variants and the parameters of Sol-Attn's passes.
#pragma once

#include "rules/sol.h"

namespace foveal::cuda {

enum class SolPass : u8 { kPool, kMoments, kRoute };

struct SolVariant {
  static constexpr const char* kFamily = "sol";
  static constexpr int kWarps = 4;
  static constexpr int kWarpBlocks = 4;  // of queries, which a warp routes with one read of the mean keys

  rules::Features features;
  SolPass pass;
  int dim;
  int run;  // adjacent channels that a lane loads at once

  constexpr int shared_bytes() const { return pass == SolPass::kRoute ? kWarps * dim * kWarpBlocks * 4 : 0; }

  FOVEAL_FIELDS(features, pass, dim, run)
  bool operator==(const SolVariant&) const = default;
};

// A warp takes one item of one head of one sequence: a block of keys, a channel, or kWarpBlocks blocks of queries.
struct SolParams {
  rules::Problem problem;
  int items, heads;
};

}  // namespace foveal::cuda
