// Cuts a call into tasks.
#pragma once

#include <vector>

#include "cpu/instruction_set.h"

namespace foveal::cpu {

// New tokens of one sequence, to be written to the cache.
struct Append {
  rules::Sequence sequence;
  Range tokens;
};

// A KV head whose statistics are needed.
struct Survey {
  rules::Sequence sequence;
  int kv_head;
};

// The lists run one after another (but see appends_last), and the entries of each in any order.
struct Plan {
  std::vector<Append> appends;
  std::vector<Survey> surveys;
  std::vector<Task> tasks;  // the costliest first
  std::vector<Join> joins;
  i64 partial_rows = 0;
  int most_places = 0;    // of a key list, in one task
  bool parallel = false;  // there is enough work to pay for waking other threads
};

// The number of threads changes how rows and heads are grouped, but not how any row is computed, nor so its bits.
// The other sequences change only how its keys are split, and with features.invariant nothing.
Plan plan(const rules::Problem& p, const InstructionSet& set, int threads);

// Sequences, or blocks of a key list, with at most this many queries go to the decode kernel.
int decode_tokens(const rules::Problem& p, const InstructionSet& set);

}  // namespace foveal::cpu
