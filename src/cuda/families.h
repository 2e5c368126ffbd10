// The table of attention kernel families, and how they divide a call.
#pragma once

#include "cuda/plan.h"

namespace foveal::cuda {

// Which of the sequences that are left a family takes: those with fewer than `q_len_end` queries, or none.
struct Claim {
  int q_len_end = kEveryLength.end;
  const char* refusal = nullptr;

  static Claim none(const char* why) { return {0, why}; }
};

// Each function is pure, and takes the problem as the caller gave it.
struct Family {
  const char* name;
  bool takes_all_or_none;  // of the sequences that are left, so that a plan has at most one such family
  Claim (*claim)(const rules::Problem&, const Target&);
  // The plan already holds the steps for longer sequences.
  void (*add_steps)(Plan&, const rules::Problem&, const Target&, Range q_lens);
  // At least the workspace of those steps, also for any smaller problem with the same options.
  std::size_t (*workspace_bound)(const rules::Problem& largest, const Target&);
  // Optional: the variants among which a cost model chooses. Some win at only a few lengths, which a sweep would miss.
  std::vector<KernelSource> (*candidates)(const rules::Problem&, const Target&) = nullptr;
  // Optional: whether the family takes every sequence, since the families before it would only slow the call down.
  bool (*takes_whole_call)(const rules::Problem&, const Target&) = nullptr;
};

Plan plan_call(const rules::Problem& problem, const Target& target);

// The plan's kernels, and the candidates of its families.
std::vector<KernelSource> kernels_of(const rules::Problem& problem, const Target& target);

// At least what plan_call needs for `largest`, and for any call with the same options and no larger size. A smaller
// call may need more than a larger one: it splits its keys to keep every SM busy, or can afford to copy an 8-bit cache.
std::size_t workspace_bound(const rules::Problem& largest, const Target& target);

// For a family's bound. A CTA of split-KV keeps two partial results: a float for each channel of each row, and the
// row's max and sum.
constexpr std::size_t split_kv_bytes(i64 ctas, int rows, int v_dim) {
  return ctas * 2 * rows * (4 * round_up(v_dim, 32) + 32);
}

}  // namespace foveal::cuda
