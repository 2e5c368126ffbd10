// find_prefixes: which sequences begin with the same pages.
//
// A *run* is pages that several sequences, its *members*, have at the same places. Runs nest, so each sequence has up
// to kPrefixLevels of them, one after the other from its first key on. A run is named after one of its members, its
// *owner*, which names no other.
#pragma once

#include "rules/problem.h"

namespace foveal::rules {

constexpr int kPrefixLevels = 4;

// One level of one sequence, in a view of int32 whose tokens are levels.
struct RunEntry {
  static constexpr int kNoOwner = -1;

  int owner, end;  // `end` is a key

  FOVEAL_INLINE static int& field(const View& prefixes, int sequence, int level, int index) {
    return *reinterpret_cast<int*>(prefixes.row(sequence, level, 0) + index * prefixes.channel);
  }
  FOVEAL_INLINE static RunEntry of(const View& prefixes, int sequence, int level) {
    return {field(prefixes, sequence, level, 0), field(prefixes, sequence, level, 1)};
  }
  FOVEAL_INLINE void store(const View& prefixes, int sequence, int level) const {
    field(prefixes, sequence, level, 0) = owner, field(prefixes, sequence, level, 1) = end;
  }
};

FOVEAL_INLINE int page_at(const PageTable& table, int sequence, int column) {
  return table.data[sequence * table.sequence_stride + column * table.entry_stride];
}

struct PrefixProblem {
  PageTable table;
  Indices lengths;
  View prefixes;
  int batch;
};

// Searches up to kSequences neighbours. In each round every *group* of sequences that agree so far follows its pages
// until one member leaves, and then falls into the groups that agree on the next page.
//
// `team.each(count, step)` calls step(i) for every sequence, and then waits for all. `team.any(count, test)` does so
// too.
class PrefixSearch {
 public:
  static constexpr int kSequences = 1024;

  template <class Team>
  FOVEAL_INLINE void run(const PrefixProblem& p, int first, Team team) {
    const int count = min(p.batch - first, kSequences);
    team.each(count, [&](int i) {
      for (int level = 0; level < kPrefixLevels; ++level)
        RunEntry{RunEntry::kNoOwner, 0}.store(p.prefixes, first + i, level);
      full_pages_[i] = min(quotient(max(p.lengths[first + i], 0), p.table.page_size), p.table.width);
      leader_[i] = agreed_[i] = run_start_[i] = levels_[i] = 0;
    });
    const auto step = [&](auto of_member) {
      team.each(count, [&](int i) {
        if (leader_[i] != kAlone) of_member(i);
      });
    };
    for (int round = 0; round < kMostRounds && team.any(count, [&](int i) { return leader_[i] != kAlone; }); ++round) {
      step([&](int i) { follow_leader(p, first, i); });
      step([&](int i) { find_next_page(p, first, count, i); });
      step([&](int i) { find_next_group(count, i); });
      step([&](int i) { end_run(p, first, count, i); });
      step([&](int i) { leader_[i] = next_size_[i] > 1 ? next_leader_[i] : kAlone; });
    }
  }

 private:
  static constexpr int kAlone = -1, kMostRounds = 64;
  // A run has launches and partial results to pay for, by the reads that it saves.
  static constexpr int kFewestKeys = 128, kFewestSavedKeys = 1024;

  FOVEAL_INLINE void follow_leader(const PrefixProblem& p, int first, int i) {
    constexpr int kAtOnce = 8;  // loads that overlap
    const int end = min(full_pages_[i], full_pages_[leader_[i]]);
    const auto differs = [&](int column) {
      return page_at(p.table, first + i, column) != page_at(p.table, first + leader_[i], column);
    };
    int column = i == leader_[i] ? end : agreed_[i];
    for (; column + kAtOnce <= end; column += kAtOnce) {
      bool any = false;
      for (int n = 0; n < kAtOnce; ++n) any |= differs(column + n);
      if (any) break;
    }
    while (column < end && !differs(column)) ++column;
    matched_[i] = column;
  }

  FOVEAL_INLINE void find_next_page(const PrefixProblem& p, int first, int count, int i) {
    int agreed = matched_[i];
    for (int j = 0; j < count; ++j) agreed = leader_[j] == leader_[i] ? min(agreed, matched_[j]) : agreed;
    agreed_[i] = agreed;
    next_page_[i] = agreed < full_pages_[i] ? page_at(p.table, first + i, agreed) : -1;
  }

  FOVEAL_INLINE void find_next_group(int count, int i) {
    int lowest = i, size = 0;
    for (int j = 0; j < count; ++j) {
      const bool stays = j == i || (leader_[j] == leader_[i] && next_page_[j] == next_page_[i] && next_page_[i] >= 0);
      lowest = stays ? min(lowest, j) : lowest, size += stays;
    }
    next_leader_[i] = lowest, next_size_[i] = size;
  }

  // Pages that make no run now stay part of the next. So a few members that leave early need not use up the levels.
  FOVEAL_INLINE void end_run(const PrefixProblem& p, int first, int count, int i) {
    int members = 0, most_staying = 0, owner = count;
    for (int j = 0; j < count; ++j) {
      if (leader_[j] != leader_[i]) continue;
      ++members, most_staying = max(most_staying, next_size_[j]);
      if (next_leader_[j] != leader_[i]) owner = min(owner, j);  // which leads a group for the first time
    }
    const int keys = (agreed_[i] - run_start_[i]) * p.table.page_size;
    const bool pays = keys >= kFewestKeys && i64{members - 1} * keys >= kFewestSavedKeys;
    const bool many_leave = 8 * (members - most_staying) > members;
    if (!pays || levels_[i] >= (many_leave ? kPrefixLevels : kPrefixLevels - 2)) return;
    RunEntry{first + owner, agreed_[i] * p.table.page_size}.store(p.prefixes, first + i, levels_[i]++);
    run_start_[i] = agreed_[i];
  }

  // By sequence. A group's leader is its first member.
  int full_pages_[kSequences], leader_[kSequences], agreed_[kSequences], run_start_[kSequences], levels_[kSequences];
  int matched_[kSequences], next_page_[kSequences], next_leader_[kSequences], next_size_[kSequences];
};

}  // namespace foveal::rules
