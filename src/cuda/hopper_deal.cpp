#include "cuda/hopper_deal.h"

#include <algorithm>

namespace foveal::cuda {
namespace {

constexpr int kMostParts = 8;  // of a job, since one warp merges them all

int steps_of(const HopperVariant& variant, const rules::Problem& problem, int q_tile) {
  const rules::Sequence longest{.index = 0,
                                .q_start = 0,
                                .q_len = problem.max_q_len,
                                .kv_start = 0,
                                .keys = {0, problem.max_kv_len},
                                .fault = 0,
                                .rows = 0};
  const int first_row = q_tile * variant.rows() - variant.idle_rows(problem.max_q_len);
  return key_tiles_of(variant, problem, longest, first_row, variant.keys).count;
}

DealPlan whole(Deal deal, int most_ctas) {
  return {deal, min(deal.jobs, most_ctas), i64{ceil_div(deal.jobs, most_ctas)} * deal.job_steps};
}

// It cuts the last two waves rather than one, so that each job is cut at most once.
DealPlan split(Deal deal, int most_ctas, int cost) {
  deal.split_jobs = deal.jobs < most_ctas ? deal.jobs : most_ctas + deal.jobs % most_ctas;
  const i64 steps = i64{deal.split_jobs} * deal.job_steps;
  deal.run_steps = max(static_cast<int>(ceil_div<i64>(steps, most_ctas)), ceil_div(deal.job_steps, kMostParts));
  const int ctas = deal.jobs > deal.split_jobs ? most_ctas : static_cast<int>(ceil_div<i64>(steps, deal.run_steps));
  const i64 waves = (deal.jobs - deal.split_jobs) / most_ctas;
  return {deal, ctas, waves * deal.job_steps + deal.run_steps + cost};
}

DealPlan share_items(Deal deal, int most_ctas, int cost) {
  deal.item_ctas = clamp(min(most_ctas / max(deal.items, 1), deal.job_steps / cost), 1, kMostParts);
  if (deal.item_ctas == 1) return whole(deal, most_ctas);
  return {deal, deal.items * deal.item_ctas, ceil_div(deal.job_steps, deal.item_ctas) + cost};
}

// A section's causal items come longest first, so waves that go back and forth over a wide one even them out. Their
// lengths fall steadily, so the busiest CTA is at about an end of a wave.
DealPlan longest_first(const Deal& deal, const HopperVariant& variant, const rules::Problem& problem, int most_ctas) {
  const int ctas = min(deal.items, most_ctas);
  const auto steps_with = [&](int item) {
    i64 steps = 0;
    for (int wave = 0; wave * ctas < deal.items; ++wave) {
      const int own = wave * ctas + (wave % 2 == item / ctas % 2 ? item % ctas : ctas - 1 - item % ctas);
      const int q_tile = deal.q_tiles - 1 - own / deal.section_heads % deal.q_tiles;
      if (own < deal.items) steps += steps_of(variant, problem, q_tile);
    }
    return steps;
  };
  return {deal, ctas, std::max({steps_with(0), steps_with(ctas - 1), steps_with(deal.items - 1)}), true};
}

int largest_divisor(int number, int most) {
  int divisor = clamp(most, 1, number);
  while (number % divisor != 0) --divisor;
  return divisor;
}

DealPlan shorter(const DealPlan& a, const DealPlan& b) { return b.steps < a.steps ? b : a; }

}  // namespace

DealPlan plan_deal(const HopperVariant& variant, const rules::Problem& problem, int most_ctas, bool may_split,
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

  const int cut_steps = ceil_div(Deal::kSplitKeys, variant.keys);
  // The heads of a group are a section, so that neighbours read the same keys at the same time.
  const auto deal_of = [&](int jobs, int job_steps) {
    return Deal{q_tiles, items, problem.group, jobs, job_steps, 0, 1};
  };
  const auto best_of = [&](const Deal& deal) {
    if (!may_split || (variant.queued() && deal.jobs < items)) return whole(deal, most_ctas);
    return shorter(whole(deal, most_ctas), (variant.queued() ? share_items : split)(deal, most_ctas, cut_steps));
  };
  Deal alone = deal_of(items, longest);
  if (items <= 1) return best_of(alone);
  const DealPlan by_groups = shorter(best_of(alone), best_of(deal_of(ceil_div(items, 2), longest_pair)));
  if (!problem.features.right_bound || variant.queued() || items <= most_ctas) return by_groups;

  // Pairs are more even than several sections, except under a window.
  const int kv_heads = problem.batch * problem.kv_heads, fitting = cached_keys / variant.keys / longest;
  if (fitting < kv_heads && !problem.features.left_bound) return by_groups;
  alone.section_heads *= largest_divisor(kv_heads, fitting);
  return shorter(by_groups, longest_first(alone, variant, problem, most_ctas));
}

}  // namespace foveal::cuda
