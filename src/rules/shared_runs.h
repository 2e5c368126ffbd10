// A call with `prefixes` reads each run of rules/prefix_search.h once. Its members' queries are copied side by side,
// and attend to the run as the queries of one sequence, the owner. Each sequence then attends to its own keys, and
// merges.
#pragma once

#include "rules/prefix_search.h"
#include "rules/sequence.h"

namespace foveal::rules {

// A sequence with more queries fills its tiles alone.
FOVEAL_INLINE int most_sharing_tokens(const Problem& p) { return min(64 / p.group, p.max_q_len); }

// The first level that a sequence owns, or kPrefixLevels.
FOVEAL_INLINE int owned_level(const Problem& p, int owner) {
  int found = kPrefixLevels;
  for (int level = kPrefixLevels - 1; level >= 0; --level) {
    found = RunEntry::of(p.prefixes, owner, level).owner == owner ? level : found;
  }
  return found;
}

FOVEAL_INLINE Range run_keys(const Problem& p, int sequence, int level) {
  return {level > 0 ? RunEntry::of(p.prefixes, sequence, level - 1).end : 0,
          RunEntry::of(p.prefixes, sequence, level).end};
}

// The runs that a sequence takes part in. No entry is trusted: the first that does not fit the call ends them.
struct SharedRuns {
  int count = 0, end = 0;  // `end` is the first of its own keys
  int owners[kPrefixLevels] = {};

  // With `compares_all`, every page of a run must be the owner's, and else the last one.
  FOVEAL_INLINE static SharedRuns of(const Problem& p, const Sequence& s, bool compares_all) {
    SharedRuns runs;
    if (s.q_len == 0 || s.q_len > most_sharing_tokens(p)) return runs;
    for (int level = 0; level < kPrefixLevels; ++level) {
      const auto [owner, end] = RunEntry::of(p.prefixes, s.index, level);
      if (u32(owner) >= u32(p.batch) || end <= runs.end || end > s.first_new_key()) break;
      const Range of_owner = run_keys(p, owner, level);
      bool agrees = (of_owner.begin == runs.end) & (of_owner.end == end) & (owned_level(p, owner) == level);
      const int last = quotient(end - 1, p.page_table.page_size);
      for (int column = compares_all ? quotient(runs.end, p.page_table.page_size) : last; column <= last; ++column) {
        agrees &= page_at(p.page_table, s.index, column) == page_at(p.page_table, owner, column);
      }
      if (!agrees) break;
      runs.owners[level] = owner, runs.count = level + 1, runs.end = end;
    }
    return runs;
  }
};

// What passes between the steps of such a call.
struct RunWorkspace {
  static constexpr int kNoRow = -1;

  // A run's queries are cut into *parts* of up to this many, which attend as sequences of their own.
  int part_tokens, parts;
  int* own_keys;                          // [B]: the left padding of each sequence's own attention
  int *offsets, *begins, *ends, *owners;  // [parts + 1], and [parts]: each part's queries, keys and run
  int* rows;                              // [B, kPrefixLevels]: where a sequence's queries lie among a run's
  View q, out, lse;                       // of all runs, packed

  // Of an owner whose run starts at this row. A spare part for each owner makes up for its ragged end.
  FOVEAL_INLINE int first_part(int owner, int row) const { return quotient(row, part_tokens) + owner; }
};

}  // namespace foveal::rules
