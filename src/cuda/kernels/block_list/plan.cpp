#include "cuda/kernels/block_list/plan.h"

namespace foveal::cuda {
namespace {

constexpr int kCell = BlockListVariant::kCell;
constexpr double kMostBytes = 256 << 20;  // which also keeps the kernel's sum of costs within an int
constexpr BlockListVariant kVariant{rules::Features::of(rules::MaskFeatures{.block_map = true})};

// The lists of a call, each of which has its count before its entries.
struct Lists {
  int sequences, heads, lists, width;

  static Lists of(const rules::Problem& p) {
    const rules::View& map = p.pattern.block_map;
    return {map.batch ? p.batch : 1, map.head ? p.heads : 1, ceil_div(p.max_q_len, kCell),
            ceil_div(min(p.max_kv_len, p.kv_rows), kCell)};
  }
  double bytes() const { return sizeof(BlockListVerdict) + 4.0 * sequences * heads * lists * (width + 1); }

  rules::View view_at(char* data) const {
    const i64 list = i64{4} * (width + 1), head = list * lists;
    return {data, sequences > 1 ? head * heads : 0, list, heads > 1 ? head : 0, 4};
  }
};

bool has_small_blocks(const rules::Problem& p) {
  const int sizes = p.pattern.map_rows | p.pattern.map_keys;
  return p.features.block_map && sizes % (2 * kCell) == kCell;
}

rules::ListRules list_of(const rules::Problem& p, char* counts, char* entries) {
  const Lists lists = Lists::of(p);
  return {.entries = lists.view_at(entries),
          .counts = lists.view_at(counts),
          .width = lists.width,
          .rows = kCell,
          .heads = 1,
          .keys = kCell,
          .key_end = p.kv_rows};
}

}  // namespace

// Two more launches and a plan on the device take about 10 us, and dense attention to this many scores about 200.
std::optional<rules::Problem> with_listed_blocks(const rules::Problem& p, const GpuInfo& gpu) {
  constexpr double kFewestScoresPerSm = 2.3e6;
  const double scores = double(p.q_offsets ? 1 : p.batch) * p.q_rows * p.heads * p.max_kv_len;
  if (!has_small_blocks(p) || p.features.listed() || p.cache_lengths || scores < kFewestScoresPerSm * gpu.sms ||
      Lists::of(p).bytes() > kMostBytes)
    return std::nullopt;
  rules::Problem listed = p;
  listed.features.block_map = false;
  listed.features.list = rules::ListOf::kKeys;
  listed.list = list_of(p, nullptr, nullptr);
  return listed;
}

BlockListStep plan_block_list(const rules::Problem& problem, const GpuInfo& gpu) {
  const Lists lists = Lists::of(problem);
  BlockListStep step;
  const int warps = lists.sequences * lists.heads * ceil_div(lists.lists, 2);
  step.ctas = min(ceil_div(warps, BlockListVariant::kWarps), 4 * gpu.sms);
  // In proportion to their times on sm_90, at head size 128.
  step.costs = problem.features.products == rules::Element::kNone ? BlockCosts{3, 9, 14} : BlockCosts{2, 7, 13};
  step.workspace_bytes = static_cast<std::size_t>(lists.bytes());
  return step;
}

std::size_t block_list_bound(const rules::Problem& largest) {
  if (!has_small_blocks(largest)) return 0;
  return round_up<std::size_t>(static_cast<std::size_t>(min(Lists::of(largest).bytes(), kMostBytes)), 16);
}

void BlockListStep::run(Runtime& runtime) const {
  rules::Problem& p = runtime.prepared;
  const Lists lists = Lists::of(p);
  auto* verdict = reinterpret_cast<BlockListVerdict*>(runtime.workspace);
  char* counts = runtime.workspace + sizeof *verdict;
  p.list = list_of(p, counts, counts + 4);
  const BlockListParams params{p, lists.sequences, lists.heads, lists.lists, costs, runtime.counters, verdict};
  runtime.launch(kVariant, {.grid = {static_cast<u32>(ctas), 1, 1}, .threads = BlockListVariant::kThreads}, &params);
  runtime.verdict = verdict;
}

std::string BlockListStep::describe() const {
  return "block list: lists the map's blocks, and chooses one of the next two launches";
}

std::vector<KernelSource> BlockListStep::kernels() const { return {source_of(kVariant)}; }

}  // namespace foveal::cuda
