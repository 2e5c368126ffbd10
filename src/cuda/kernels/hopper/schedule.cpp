#include "cuda/kernels/hopper/schedule.h"

#include <algorithm>

namespace foveal::cuda {
namespace {

constexpr int kMostSplits = 8;  // of a job, since one warp merges them all

int steps_of(const HopperVariant& variant, const rules::Problem& problem, int q_tile) {
  const rules::Sequence longest{.index = 0,
                                .q_start = 0,
                                .q_len = problem.max_q_len,
                                .kv_start = 0,
                                .keys = {0, problem.max_kv_len},
                                .fault = 0,
                                .rows = 0};
  const Range tokens = variant.tokens_from(variant.first_row(longest.q_len, q_tile), longest.q_len);
  return variant.key_tiles(problem, longest, tokens, variant.keys).count;
}

CostedSchedule whole(Schedule schedule, int most_ctas) {
  return {schedule, min(schedule.jobs, most_ctas), i64{ceil_div(schedule.jobs, most_ctas)} * schedule.job_steps};
}

// Stream-K over the last two waves rather than one, so that each job is split at most once.
CostedSchedule split(Schedule schedule, int most_ctas, int cost) {
  schedule.split_jobs = schedule.jobs < most_ctas ? schedule.jobs : most_ctas + schedule.jobs % most_ctas;
  const i64 steps = i64{schedule.split_jobs} * schedule.job_steps;
  schedule.run_steps =
      max(static_cast<int>(ceil_div<i64>(steps, most_ctas)), ceil_div(schedule.job_steps, kMostSplits));
  const int ctas =
      schedule.jobs > schedule.split_jobs ? most_ctas : static_cast<int>(ceil_div<i64>(steps, schedule.run_steps));
  const i64 waves = (schedule.jobs - schedule.split_jobs) / most_ctas;
  return {schedule, ctas, waves * schedule.job_steps + schedule.run_steps + cost};
}

CostedSchedule split_items(Schedule schedule, int most_ctas, int cost) {
  schedule.item_ctas = clamp(min(most_ctas / max(schedule.items, 1), schedule.job_steps / cost), 1, kMostSplits);
  if (schedule.item_ctas == 1) return whole(schedule, most_ctas);
  return {schedule, schedule.items * schedule.item_ctas, ceil_div(schedule.job_steps, schedule.item_ctas) + cost};
}

// A section's causal items come longest first, so snake order over a wide section evens them out. Their lengths fall
// steadily, so the busiest CTA is at about an end of a wave.
CostedSchedule longest_first(const Schedule& schedule, const HopperVariant& variant, const rules::Problem& problem,
                             int most_ctas) {
  const int ctas = min(schedule.items, most_ctas);
  const auto steps_with = [&](int item) {
    i64 steps = 0;
    for (int wave = 0; wave * ctas < schedule.items; ++wave) {
      const int own = wave * ctas + (wave % 2 == item / ctas % 2 ? item % ctas : ctas - 1 - item % ctas);
      const int q_tile = schedule.q_tiles - 1 - own / schedule.section_heads % schedule.q_tiles;
      if (own < schedule.items) steps += steps_of(variant, problem, q_tile);
    }
    return steps;
  };
  return {schedule, ctas, std::max({steps_with(0), steps_with(ctas - 1), steps_with(schedule.items - 1)}), true};
}

int largest_divisor(int number, int most) {
  int divisor = clamp(most, 1, number);
  while (number % divisor != 0) --divisor;
  return divisor;
}

CostedSchedule shorter(const CostedSchedule& a, const CostedSchedule& b) { return b.steps < a.steps ? b : a; }

}  // namespace

CostedSchedule plan_schedule(const HopperVariant& variant, const rules::Problem& problem, int most_ctas, bool may_split,
                             int cached_keys) {
  const int q_tiles = max(ceil_div(problem.max_q_len, variant.rows()), 1);
  const i64 all_tiles = problem.q_offsets
                            ? min<i64>(i64{problem.batch} * q_tiles, problem.batch + problem.q_rows / variant.rows())
                            : i64{problem.batch} * q_tiles;
  const auto items = static_cast<int>(all_tiles * problem.heads);

  int longest = 0, longest_pair = 0;
  for (int tile = 0; 2 * tile < q_tiles; ++tile) {
    const int first = steps_of(variant, problem, tile), last = steps_of(variant, problem, q_tiles - 1 - tile);
    longest = max(longest, max(first, last));
    longest_pair = max(longest_pair, first + last);
  }

  const int split_steps = ceil_div(Schedule::kSplitKeys, variant.keys);
  // The heads of a group are a section, so that neighbours read the same keys at the same time.
  const auto schedule_of = [&](int jobs, int job_steps) {
    return Schedule{q_tiles, items, problem.group, jobs, job_steps, 0, 1};
  };
  const auto best_of = [&](const Schedule& schedule) {
    if (!may_split || (variant.dynamic() && schedule.jobs < items)) return whole(schedule, most_ctas);
    return shorter(whole(schedule, most_ctas),
                   (variant.dynamic() ? split_items : split)(schedule, most_ctas, split_steps));
  };
  Schedule alone = schedule_of(items, longest);
  if (items <= 1) return best_of(alone);
  const CostedSchedule by_groups = shorter(best_of(alone), best_of(schedule_of(ceil_div(items, 2), longest_pair)));
  if (!problem.features.right_bound || variant.dynamic() || items <= most_ctas) return by_groups;

  // Pairs are more even than several sections, except under a window.
  const int kv_heads = problem.batch * problem.kv_heads, fitting = cached_keys / variant.keys / longest;
  if (fitting < kv_heads && !problem.features.left_bound) return by_groups;
  alone.section_heads *= largest_divisor(kv_heads, fitting);
  return shorter(by_groups, longest_first(alone, variant, problem, most_ctas));
}

}  // namespace foveal::cuda
