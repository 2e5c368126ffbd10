#include "cpu/plan.h"

#include <algorithm>
#include <cmath>

#include "rules/eight_bit.h"
#include "rules/key_list.h"

namespace foveal::cpu {
namespace {

constexpr int kAppendTokens = 32;
constexpr int kTasksPerThread = 4;  // enough to even out the threads' loads

// Few rows make few tasks, so their keys are split too. The splits do not depend on the machine, since they decide the
// order of additions.
constexpr int kMaxSplitRows = 256, kMaxSplitLists = 64;
constexpr int kSplitsPerCall = 256;  // enough for any machine
constexpr int kMinSplitKeys = 256;
constexpr int kSplitKeysPerRow = 16;  // keeps partial results to a few percent of the keys' and values' bytes

constexpr double kRowsPerRead = 8;       // reading a key costs about as much as using it for this many rows
constexpr double kParallelWork = 300e3;  // multiply-adds: some 10 microseconds

double work(const rules::Problem& p, const Task& task) {
  return (task.rows + kRowsPerRead) * task.kv_heads.size() * (task.keys.size() + 1) * (p.dim + p.v_dim);
}

// The heads of a group that share their keys.
int members_of(const rules::Problem& p) { return p.features.listed() ? min(p.list.heads, p.group) : p.group; }

// All that the queries with the same keys ask for, before it is cut.
struct Whole : Task {
  i64 all_rows;  // Task::rows stops at kMaxTokens
};

Whole whole_of(const rules::Problem& p, const InstructionSet& set, const rules::Sequence& s, Range tokens, Range heads,
               Range keys) {
  const int members = members_of(p), first_member = heads.begin % p.group;
  const i64 rows = i64(tokens.size()) * members;
  return {{.kernel = tokens.size() <= decode_tokens(p, set) ? Task::Kernel::kDecode : Task::Kernel::kPrefill,
           .sequence = s,
           .kv_heads = {heads.begin / p.group, ceil_div(heads.end, p.group)},
           .members = {first_member, first_member + members},
           .first_row = i64(tokens.begin) * members,
           .rows = int(min<i64>(rows, kMaxTokens)),
           .partial = kUnsplit,
           .keys = keys},
          rows};
}

// One for the sequence, or one for each of its key lists.
void add_wholes(const rules::Problem& p, const InstructionSet& set, const rules::Sequence& s,
                std::vector<Whole>& wholes) {
  if (!p.features.listed()) {
    return wholes.push_back(whole_of(p, set, s, {0, s.q_len}, {0, p.heads}, rules::live_keys(p.features, p, s)));
  }
  for (int head = 0; head < p.heads; head += p.list.heads) {
    for (int token = 0; token < s.q_len; token += p.list.rows) {
      wholes.push_back(whole_of(p, set, s, {token, min(token + p.list.rows, s.q_len)}, {head, head + p.list.heads},
                                {0, rules::KeyList(p.features, p, s, head, token).places()}));
    }
  }
}

double keys_of_all_heads(const Task& task) { return double(task.keys.size()) * task.kv_heads.size(); }

// How many keys a split takes, if the call's splits have `keys` of them to share.
int split_span(const Task& whole, double keys) {
  const double wanted = max(keys / kSplitsPerCall, double(kSplitKeysPerRow) * whole.rows);
  return round_up(int(clamp<double>(wanted, 1, kMaxTokens)), kMinSplitKeys);
}

// A decode task takes several heads if it can, since in most layouts they are neighbours in memory. The count is
// rounded, not cut off, so that a task which is barely too large stays whole.
void cut_decode(const rules::Problem& p, const Task& whole, double task_work, std::vector<Task>& tasks) {
  const int all = whole.kv_heads.size();
  const int affordable = int(clamp<double>(std::round(task_work / work(p, whole) * all), 1, all));
  const int heads = ceil_div(all, ceil_div(all, min(affordable, kDecodeRows / whole.rows)));
  for (int head = 0; head < all; head += heads) {
    Task& task = tasks.emplace_back(whole);
    task.kv_heads = {whole.kv_heads.begin + head, whole.kv_heads.begin + min(head + heads, all)};
    if (whole.partial != kUnsplit) task.partial += i64(head) * whole.rows;
  }
}

// A prefill task takes as many panels of rows as fit the cache, since it copies every key that it reads.
void cut_prefill(const rules::Problem& p, const InstructionSet& set, const Whole& whole, double task_work,
                 std::vector<Task>& tasks) {
  const int heads = whole.kv_heads.size();
  const i64 rows = whole.all_rows, panels = ceil_div<i64>(rows, set.panel_rows);
  const int fit = min(kPrefillRows, kPrefillFloats / (round_up(p.dim, kChannelStep) + round_up(p.v_dim, kChannelStep)));
  const int affordable = int(clamp<double>(task_work / work(p, whole) * heads * rows, set.panel_rows, fit));
  const i64 step = ceil_div(panels, ceil_div<i64>(panels, affordable / set.panel_rows)) * set.panel_rows;

  for (int head = 0; head < heads; ++head) {
    for (i64 row = 0; row < rows; row += step) {
      Task& task = tasks.emplace_back(whole);
      task.kv_heads = {whole.kv_heads.begin + head, whole.kv_heads.begin + head + 1};
      task.first_row += row;
      task.rows = int(min(step, rows - row));
      const Range tokens = Rows::of(task.row_map(p, task.kv_heads.begin), task.first_row, task.rows).tokens;
      task.keys = overlap(whole.keys, {whole.seen_by(p, tokens.begin).begin, whole.seen_by(p, tokens.end - 1).end});
      if (whole.partial != kUnsplit) task.partial += head * rows + row;
    }
  }
}

}  // namespace

// Prefill spreads rows over the lanes of a vector, so it needs a few vectors of them.
int decode_tokens(const rules::Problem& p, const InstructionSet& set) { return (2 * set.lanes - 1) / members_of(p); }

Plan plan(const rules::Problem& p, const InstructionSet& set, int threads) {
  Plan plan;
  std::vector<Whole> wholes;
  for (int index = 0; index < p.batch; ++index) {
    const rules::Sequence s = rules::sequence_of(p.features, p, index);
    for (int token = 0; p.new_k.data != nullptr && token < s.new_len; token += kAppendTokens) {
      plan.appends.push_back({s, {token, min(token + kAppendTokens, s.new_len)}});
    }
    if (s.q_len > 0) add_wholes(p, set, s, wholes);
  }
  double total_work = 0, total_keys = 0;
  for (const Whole& whole : wholes) {
    if (whole.kernel == Task::Kernel::kPrefill && needs_statistics(p.features)) {
      for (int head = 0; head < p.kv_heads; ++head) plan.surveys.push_back({whole.sequence, head});
    }
    total_work += work(p, whole);
    total_keys += keys_of_all_heads(whole);
  }
  plan.parallel = threads > 1 && total_work > kParallelWork;
  const double task_work = plan.parallel ? total_work / (threads * kTasksPerThread) : total_work;

  const auto cut = [&](const Whole& task) {
    if (p.features.listed()) plan.most_places = max(plan.most_places, task.keys.size());
    if (task.kernel == Task::Kernel::kDecode) return cut_decode(p, task, task_work, plan.tasks);
    cut_prefill(p, set, task, task_work, plan.tasks);
  };
  for (const Whole& whole : wholes) {
    const int span = split_span(whole, p.features.invariant ? keys_of_all_heads(whole) : total_keys);
    // An invariant call would split each of a prompt's many lists, into more partial results than the prompt has bytes.
    const bool has_many_lists = p.features.listed() && whole.sequence.q_len > max(p.list.rows, kMaxSplitLists);
    if (whole.rows > kMaxSplitRows || has_many_lists || whole.keys.size() <= span) {
      cut(whole);
      continue;
    }
    // Weights are rounded to 8 bits tile by tile, so no split may then cut a tile.
    const bool by_tiles = whole.kernel == Task::Kernel::kPrefill && p.features.products != rules::Element::kNone;
    const int first = whole.keys.begin - (by_tiles ? whole.keys.begin % rules::kCodeTileKeys : 0);
    const int splits = ceil_div(whole.keys.end - first, span);
    const i64 split_rows = i64(whole.kv_heads.size()) * whole.rows;
    for (int head = 0; head < whole.kv_heads.size(); ++head) {
      plan.joins.push_back({whole.sequence, whole.row_map(p, whole.kv_heads.begin + head), whole.first_row, whole.rows,
                            splits, plan.partial_rows + i64(head) * whole.rows, split_rows});
    }
    for (int key = first; key < whole.keys.end; key += span) {
      Whole split = whole;
      split.keys = overlap({key, key + span}, whole.keys);
      split.partial = plan.partial_rows;
      plan.partial_rows += split_rows;
      cut(split);
    }
  }
  std::ranges::stable_sort(plan.tasks, std::greater{}, [&](const Task& task) { return work(p, task); });
  return plan;
}

}  // namespace foveal::cpu
