#include "cpu/plan.h"

#include <algorithm>
#include <cmath>

#include "rules/eight_bit.h"

namespace foveal::cpu {
namespace {

constexpr int kAppendTokens = 32;
constexpr int kTasksPerThread = 4;  // enough to even out the threads' loads

// Few rows make few tasks, so their keys are split too. The splits do not depend on the machine, since they decide the
// order of additions.
constexpr int kMaxSplitRows = 256;
constexpr int kSplitsPerCall = 256;  // enough for any machine
constexpr int kMinSplitKeys = 256;
constexpr int kSplitKeysPerRow = 16;  // keeps partial results to a few percent of the keys' and values' bytes

constexpr double kRowsPerRead = 8;       // reading a key costs about as much as using it for this many rows
constexpr double kParallelWork = 300e3;  // multiply-adds: some 10 microseconds

double work(const rules::Problem& p, const Task& task) {
  return (task.rows + kRowsPerRead) * task.kv_heads.size() * (task.keys.size() + 1) * (p.dim + p.v_dim);
}

// All that one sequence asks for, before it is cut.
Task whole_task(const rules::Problem& p, const InstructionSet& set, const rules::Sequence& s) {
  return {.kernel = s.q_len <= decode_tokens(p, set) ? Task::Kernel::kDecode : Task::Kernel::kPrefill,
          .sequence = s,
          .kv_heads = {0, p.kv_heads},
          .first_row = 0,
          .rows = int(min<i64>(i64(s.q_len) * p.group, kMaxTokens)),
          .keys = rules::live_keys(p.features, p, s),
          .partial = kUnsplit};
}

// How many keys a split takes, if each KV head has `keys` of them to share among the call's splits.
int split_span(const rules::Problem& p, const Task& whole, double keys) {
  const double wanted = max(keys * p.kv_heads / kSplitsPerCall, double(kSplitKeysPerRow) * whole.rows);
  return round_up(int(clamp<double>(wanted, 1, kMaxTokens)), kMinSplitKeys);
}

// A decode task takes several heads if it can, since in most layouts they are neighbours in memory. The count is
// rounded, not cut off, so that a task which is barely too large stays whole.
void cut_decode(const rules::Problem& p, const Task& whole, double task_work, std::vector<Task>& tasks) {
  const int affordable = int(clamp<double>(std::round(task_work / work(p, whole) * p.kv_heads), 1, p.kv_heads));
  const int heads = ceil_div(p.kv_heads, ceil_div(p.kv_heads, min(affordable, kDecodeRows / whole.rows)));
  for (int head = 0; head < p.kv_heads; head += heads) {
    Task& task = tasks.emplace_back(whole);
    task.kv_heads = {head, min(head + heads, p.kv_heads)};
    if (whole.partial != kUnsplit) task.partial += i64(head) * whole.rows;
  }
}

// A prefill task takes as many panels of rows as fit the cache, since it copies every key that it reads.
void cut_prefill(const rules::Problem& p, const InstructionSet& set, const Task& whole, double task_work,
                 std::vector<Task>& tasks) {
  const i64 rows = i64(whole.sequence.q_len) * p.group, panels = ceil_div<i64>(rows, set.panel_rows);
  const int fit = min(kPrefillRows, kPrefillFloats / (round_up(p.dim, kChannelStep) + round_up(p.v_dim, kChannelStep)));
  const int affordable = int(clamp<double>(task_work / work(p, whole) * p.kv_heads * rows, set.panel_rows, fit));
  const i64 step = ceil_div(panels, ceil_div<i64>(panels, affordable / set.panel_rows)) * set.panel_rows;

  const auto band = rules::Band::of(p, whole.sequence);
  for (int head = 0; head < p.kv_heads; ++head) {
    for (i64 row = 0; row < rows; row += step) {
      Task& task = tasks.emplace_back(whole);
      task.kv_heads = {head, head + 1};
      task.first_row = row;
      task.rows = int(min(step, rows - row));
      task.keys = overlap(whole.keys, band.seen_by_any(p.features, p, Rows::of(p, head, row, task.rows).tokens));
      if (whole.partial != kUnsplit) task.partial += head * rows + row;
    }
  }
}

}  // namespace

// Prefill spreads rows over the lanes of a vector, so it needs a few vectors of them.
int decode_tokens(const rules::Problem& p, const InstructionSet& set) { return (2 * set.lanes - 1) / p.group; }

Plan plan(const rules::Problem& p, const InstructionSet& set, int threads) {
  Plan plan;
  std::vector<Task> wholes;
  double total_work = 0, total_keys = 0;
  for (int index = 0; index < p.batch; ++index) {
    const rules::Sequence s = rules::sequence_of(p.features, p, index);
    for (int token = 0; p.new_k.data != nullptr && token < s.new_len; token += kAppendTokens) {
      plan.appends.push_back({s, {token, min(token + kAppendTokens, s.new_len)}});
    }
    if (s.q_len == 0) continue;
    const Task& whole = wholes.emplace_back(whole_task(p, set, s));
    if (whole.kernel == Task::Kernel::kPrefill && needs_statistics(p.features)) {
      for (int head = 0; head < p.kv_heads; ++head) plan.surveys.push_back({s, head});
    }
    total_work += work(p, whole);
    total_keys += whole.keys.size();
  }
  plan.parallel = threads > 1 && total_work > kParallelWork;
  const double task_work = plan.parallel ? total_work / (threads * kTasksPerThread) : total_work;

  const auto cut = [&](const Task& task) {
    if (task.kernel == Task::Kernel::kDecode) return cut_decode(p, task, task_work, plan.tasks);
    cut_prefill(p, set, task, task_work, plan.tasks);
  };
  for (const Task& whole : wholes) {
    const int span = split_span(p, whole, p.features.invariant ? whole.keys.size() : total_keys);
    if (whole.rows > kMaxSplitRows || whole.keys.size() <= span) {
      cut(whole);
      continue;
    }
    // Weights are rounded to 8 bits tile by tile, so no split may then cut a tile.
    const bool by_tiles = whole.kernel == Task::Kernel::kPrefill && p.features.products != rules::Element::kNone;
    const int first = whole.keys.begin - (by_tiles ? whole.keys.begin % rules::kCodeTileKeys : 0);
    const int splits = ceil_div(whole.keys.end - first, span);
    for (int head = 0; head < p.kv_heads; ++head) {
      plan.joins.push_back({whole.sequence, head, whole.rows, splits, plan.partial_rows + i64(head) * whole.rows});
    }
    for (int key = first; key < whole.keys.end; key += span) {
      Task split = whole;
      split.keys = overlap({key, key + span}, whole.keys);
      split.partial = plan.partial_rows;
      plan.partial_rows += i64(p.kv_heads) * whole.rows;
      cut(split);
    }
  }
  std::ranges::stable_sort(plan.tasks, std::greater{}, [&](const Task& task) { return work(p, task); });
  return plan;
}

}  // namespace foveal::cpu
