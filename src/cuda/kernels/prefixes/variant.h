// The variants and the parameters of find_prefixes, and of the passes around attention to shared runs.
#pragma once

#include "rules/shared_runs.h"

namespace foveal::cuda {

enum class PrefixPass : u8 { kSearch, kGather, kMerge };

struct PrefixVariant {
  static constexpr const char* kFamily = "prefixes";
  static constexpr int kWarps = 8;
  // What the gather adds up over the batch: the rows before a sequence's in each of its runs, and the rows before and
  // in the run that it owns.
  static constexpr int kSums = rules::kPrefixLevels + 2;

  PrefixPass pass;
  rules::Element element;
  bool pdl;  // as in Launch

  constexpr int threads() const { return pass == PrefixPass::kSearch ? rules::PrefixSearch::kSequences : 32 * kWarps; }
  constexpr int shared_bytes() const {
    return pass == PrefixPass::kSearch ? int{sizeof(rules::PrefixSearch)} : 4 * kWarps * kSums;
  }

  FOVEAL_FIELDS(pass, element, pdl)
  bool operator==(const PrefixVariant&) const = default;
};

struct PrefixParams {
  rules::PrefixProblem search;
  rules::Problem problem;  // for the gather the call's, and for the merge that of the sequences' own keys
  rules::RunWorkspace work;
};

}  // namespace foveal::cuda
