// find_prefixes, and the steps of a call that shares runs of pages.
#include "cpu/shared_runs.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "core/backend.h"
#include "core/shared_runs.h"
#include "cpu/machine.h"

namespace foveal::cpu {
namespace {

struct OneThread {
  template <class Step>
  void each(int count, Step step) const {
    for (int i = 0; i < count; ++i) step(i);
  }
  template <class Test>
  bool any(int count, Test test) const {
    bool found = false;
    each(count, [&](int i) { found |= test(i); });
    return found;
  }
};

struct Member {
  rules::Sequence sequence;
  rules::SharedRuns runs;
};

void copy_queries(const rules::Problem& p, const rules::Sequence& s, const rules::View& to, int first_row) {
  for (int token = 0; token < s.q_len; ++token) {
    for (int head = 0; head < p.heads; ++head) {
      const char* from = p.q.row(s.index, s.q_start + token, head);
      char* copy = to.row(0, first_row + token, head);
      for (int i = 0; i < p.dim; ++i) std::memcpy(copy + i * to.channel, from + i * p.q.channel, to.channel);
    }
  }
}

void lay_out_runs(const rules::Problem& p, const std::vector<Member>& members, const rules::RunWorkspace& work) {
  std::fill_n(work.offsets, p.batch + 1, 0);
  for (int* keys : {work.own_keys, work.begins, work.ends}) std::fill_n(keys, p.batch, 0);
  for (const auto& [s, runs] : members) {
    work.own_keys[s.index] = runs.end;
    for (int level = 0; level < runs.count; ++level) {
      const int owner = runs.owners[level];
      work.offsets[owner] += s.q_len;
      work.begins[owner] = rules::run_keys(p, owner, level).begin;
      work.ends[owner] = rules::run_keys(p, owner, level).end;
    }
  }
  // Each run's offset starts as its end, and falls to its start as its members take their rows.
  std::partial_sum(work.offsets, work.offsets + p.batch + 1, work.offsets);
  for (const auto& [s, runs] : members) {
    for (int level = 0; level < runs.count; ++level) {
      const int row = work.rows[s.index * rules::kPrefixLevels + level] = work.offsets[runs.owners[level]] -= s.q_len;
      copy_queries(p, s, work.q, row);
    }
  }
}

void merge_runs(const core::DividedCall& call, const Member& member) {
  const rules::Problem& p = call.own;
  const auto part_at = [&](rules::View out, rules::View lse, int sequence, int token) {
    out.data = out.row(sequence, token, 0), lse.data = lse.row(sequence, token, 0);
    return rules::MergePart{out, lse, p.features.element};
  };
  const rules::Sequence& s = member.sequence;
  rules::MergeProblem merge{.parts = {},
                            .result = part_at(p.out, p.lse, s.index, s.q_start),
                            .count = 1 + member.runs.count,
                            .batch = 1,
                            .tokens = s.q_len,
                            .heads = p.heads,
                            .v_dim = p.v_dim};
  merge.parts[0] = merge.result;
  for (int level = 0; level < member.runs.count; ++level) {
    const int row = call.work.rows[s.index * rules::kPrefixLevels + level];
    merge.parts[1 + level] = part_at(call.work.out, call.work.lse, 0, row);
  }
  for (int token = 0; token < s.q_len; ++token) instruction_set().merge(merge, 0, token);
}

}  // namespace

void find_prefixes(const rules::PrefixProblem& problem) {
  const auto search = std::make_unique_for_overwrite<rules::PrefixSearch>();
  for (int first = 0; first < problem.batch; first += rules::PrefixSearch::kSequences) {
    search->run(problem, first, OneThread{});
  }
}

bool attend_with_shared_runs(const rules::Problem& p, core::Interrupts& interrupts) {
  std::vector<Member> members;
  for (int index = 0; index < p.batch; ++index) {
    const rules::Sequence s = rules::sequence_of(p.features, p, index);
    if (const auto runs = rules::SharedRuns::of(p, s, /*compares_all=*/true); runs.count > 0)
      members.push_back({s, runs});
  }
  if (members.empty()) return false;

  const auto memory = std::make_unique_for_overwrite<char[]>(core::DividedCall::of(p, nullptr).bytes);
  core::DividedCall call = core::DividedCall::of(p, memory.get());
  lay_out_runs(p, members, call.work);
  call.shared.q_rows = call.work.offsets[p.batch];
  attend(call.shared, interrupts);
  if (!interrupts.has_stopped()) attend(call.own, interrupts);
  if (interrupts.has_stopped()) return true;
#pragma omp parallel for
  for (const Member& member : members) merge_runs(call, member);
  return true;
}

}  // namespace foveal::cpu
