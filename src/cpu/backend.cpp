// Runs a plan on OpenMP's threads.
#include "core/backend.h"

#include <omp.h>
#include <pthread.h>

#include <cstring>
#include <memory>
#include <utility>

#include "core/shared_runs.h"
#include "core/sol_workspace.h"
#include "cpu/machine.h"
#include "cpu/plan.h"
#include "cpu/shared_runs.h"
#include "rules/cache_format.h"
#include "rules/key_list.h"

namespace foveal::cpu {
namespace {

constexpr i64 kParallelElements = 1 << 15;

// A forked child has none of its parent's OpenMP threads, and libgomp would wait for them for ever. So they end before
// a fork, and each side starts its own when it next needs them.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

// One for each thread of the caller's team. A call takes them while it runs, since its poll may make another call.
using TeamScratch = std::vector<std::unique_ptr<Scratch>>;
thread_local TeamScratch spare_scratch;

// Before the parallel region, which no exception may leave.
TeamScratch take_scratch(int threads) {
  TeamScratch scratch = std::exchange(spare_scratch, {});
  while (std::ssize(scratch) < threads) scratch.push_back(std::make_unique_for_overwrite<Scratch>());
  return scratch;
}

void clear_tokens(const rules::Problem& p, int sequence, Range tokens) {
  const bool nvfp4 = p.features.output == rules::Element::kNvfp4;
  const int bytes = rules::bytes_of(output_element(p.features)), count = nvfp4 ? p.v_dim / 2 : p.v_dim;
  for (int token = tokens.begin; token < tokens.end; ++token) {
    for (int head = 0; head < p.heads; ++head) {
      char* out = p.out.row(sequence, token, head);
      if (p.out.channel == bytes) {
        std::memset(out, 0, std::size_t(count) * bytes);
      } else {
        for (int i = 0; i < count; ++i) std::memset(out + i * p.out.channel, 0, bytes);
      }
      for (int channel = 0; nvfp4 && channel < p.v_dim; channel += rules::kNvfp4Block) {
        *rules::nvfp4_scale_address(p, sequence, token, head, channel) = 0;
      }
      constexpr float kNoKeys = -kInfinity;
      if (p.lse.data) std::memcpy(p.lse.row(sequence, token, head), &kNoKeys, sizeof kNoKeys);
    }
  }
}

// The rows of the output that hold no token.
void clear_padding(const rules::Problem& p) {
  if (p.q_offsets) {
    const Range owned = rules::owned_packed_rows(p);
    clear_tokens(p, 0, {0, owned.begin});
    clear_tokens(p, 0, {owned.end, p.q_rows});
  } else if (p.q_lengths) {
    for (int index = 0; index < p.batch; ++index) {
      clear_tokens(p, index, {rules::sequence_of(p.features, p, index).q_len, p.q_rows});
    }
  }
}

// The task as the kernels take it: with the keys at its places of the key list, which are put in `room`.
Task with_listed_keys(const rules::Problem& p, Task task, int* room) {
  const Query query = task.row_map(p, task.kv_heads.begin).at(task.first_row);
  const rules::KeyList list(p.features, p, task.sequence, query.head, query.token);
  int* end = room;
  const int entries_end = min(task.keys.end, list.entry_places());
  for (int n = task.keys.begin / p.list.keys, first = n * p.list.keys; first < entries_end; ++n, first += p.list.keys) {
    const Range keys = list.keys_of(list.entry(n)), places = overlap(task.keys, {first, first + keys.size()});
    for (int place = places.begin; place < places.end; ++place) *end++ = keys.begin + (place - first);
  }
  for (int place = max(task.keys.begin, entries_end); place < task.keys.end; ++place) {
    if (const int key = list.pooled_key_at(place); key != rules::KeyList::kNoKey) *end++ = key;
  }
  task.listed = room;
  task.keys = {0, int(end - room)};
  return task;
}

// Shares a list among the threads of the enclosing parallel region, and waits for all of it.
template <class Item, class Run>
void share(const std::vector<Item>& items, core::Interrupts& interrupts, Run run) {
  if (items.empty()) return;
#pragma omp for schedule(dynamic)
  for (const Item& item : items) {
    if (!interrupts.should_stop()) run(item);
  }
}

// Fills the workspace that `p` points into.
void run_sol_passes(const rules::Problem& p, core::Interrupts& interrupts) {
  struct Block {
    const rules::Sequence* sequence;
    int head, index;
  };
  std::vector<rules::Sequence> sequences(p.batch);
  std::vector<Block> key_blocks, kv_heads, query_blocks;
  for (int index = 0; index < p.batch; ++index) {
    const rules::Sequence& s = sequences[index] = rules::sequence_of(p.features, p, index);
    const auto add = [&](std::vector<Block>& blocks, int heads, int count) {
      for (int head = 0; head < heads; ++head) {
        for (int block = 0; block < count; ++block) blocks.push_back({&s, head, block});
      }
    };
    add(key_blocks, p.kv_heads, rules::sol_blocks(s.keys.end));
    add(kv_heads, p.kv_heads, 1);
    add(query_blocks, p.heads, rules::sol_blocks(s.q_len));
  }
  const InstructionSet& set = instruction_set();
#pragma omp parallel if (std::ssize(key_blocks) * rules::kSolBlock * p.dim > kParallelElements)
  {
    share(key_blocks, interrupts, [&](const Block& each) { set.pool(p, *each.sequence, each.head, each.index); });
    share(kv_heads, interrupts, [&](const Block& each) { set.find_moments(p, *each.sequence, each.head); });
    share(query_blocks, interrupts, [&](const Block& each) { set.route(p, *each.sequence, each.head, each.index); });
  }
}

// A region takes all threads or one, because libgomp ends those that a smaller team leaves out, and torch needs them.
void run_plan(const rules::Problem& p, core::Interrupts& interrupts) {
  const InstructionSet& set = instruction_set();
  const int threads = omp_get_max_threads();
  const Plan work = plan(p, set, threads);
  TeamScratch all_scratch = take_scratch(work.parallel ? threads : 1);
  const auto partials = std::make_unique_for_overwrite<float[]>(work.partial_rows * partial_floats(p));
  std::vector<float> statistics(work.surveys.empty() ? 0 : Statistics<float>::floats(p) * p.batch * p.kv_heads);
  const std::size_t listed_count = all_scratch.size() * work.most_places;
  const auto listed = listed_count > 0 ? std::make_unique_for_overwrite<int[]>(listed_count) : nullptr;
  clear_padding(p);
#pragma omp parallel if (work.parallel)
  {
    Scratch& scratch = *all_scratch[omp_get_thread_num()];
    const auto append = [&](const Append& each) { set.append(p, each.sequence, each.tokens); };
    if (!appends_last(p)) share(work.appends, interrupts, append);
    share(work.surveys, interrupts,
          [&](const Survey& each) { set.survey(p, each.sequence, each.kv_head, statistics.data()); });
    share(work.tasks, interrupts, [&](const Task& planned) {
      int* room = listed.get() + i64{omp_get_thread_num()} * work.most_places;
      const Task task = p.features.listed() ? with_listed_keys(p, planned, room) : planned;
      if (task.kernel == Task::Kernel::kDecode) return set.decode(p, task, partials.get(), scratch);
      set.prefill(p, task, statistics.data(), partials.get(), scratch, interrupts);
    });
    share(work.joins, interrupts, [&](const Join& join) { set.join(p, join, partials.get()); });
    // A ring's append evicts keys, so it must not stop halfway.
    core::Interrupts none(nullptr);
    if (appends_last(p) && !interrupts.has_stopped()) share(work.appends, none, append);
  }
  spare_scratch = std::move(all_scratch);
}

}  // namespace

void attend(const rules::Problem& p, core::Interrupts& interrupts) {
  if (p.prefixes.data && !core::sharing_unsupported(p) && attend_with_shared_runs(p, interrupts)) return;
  if (p.features.list != rules::ListOf::kSol) return run_plan(p, interrupts);
  const double bytes = core::sol_workspace_bytes(p);
  if (bytes >= 0x1p62) throw std::bad_alloc();
  const auto workspace = std::make_unique_for_overwrite<char[]>(std::size_t(bytes));
  rules::Problem routed = p;
  core::place_sol_workspace(routed, workspace.get());
  run_sol_passes(routed, interrupts);
  if (!interrupts.has_stopped()) run_plan(routed, interrupts);
}

void write_cache(const rules::Problem& p) {
  const InstructionSet& set = instruction_set();
  const rules::Sequence tokens = rules::sequence_of(p.features, p, 0);
#pragma omp parallel for if (i64(tokens.new_len) * p.kv_heads * p.dim > kParallelElements)
  for (int token = 0; token < tokens.new_len; ++token) set.append(p, tokens, {token, token + 1});
}

void merge(const rules::MergeProblem& p) {
  const InstructionSet& set = instruction_set();
  const i64 tokens = i64(p.batch) * p.tokens;
#pragma omp parallel for if (tokens * p.heads * p.v_dim > kParallelElements)
  for (i64 i = 0; i < tokens; ++i) set.merge(p, int(i / p.tokens), int(i % p.tokens));
}

// Reads no lengths, so for a ragged call it names every kernel that some sequence could take.
std::string explain(const rules::Problem& p) {
  const int limit = decode_tokens(p, instruction_set());
  const int block = p.features.listed() ? min(p.list.rows, p.max_q_len) : p.max_q_len;
  const bool prefills = block > limit, decodes = limit > 0 && (!prefills || p.features.ragged || block < p.max_q_len);
  const std::string queries = std::to_string(limit) + " queries\n";
  std::string text = describe_machine() + "\n";
  if (p.prefixes.data) {
    const char* why = core::sharing_unsupported(p);
    text += why ? std::string("not prefixes: ") + why + "\n" : "prefixes: each shared run is one more sequence below\n";
  }
  if (p.new_k.data) text += "append: writes the new keys and values to the cache\n";
  if (p.features.listed())
    text += "key list: each block of queries is a sequence below, and nothing is rounded to 8 bits\n";
  text += decodes ? "decode: sequences of up to " : "not decode: it takes sequences of up to ";
  text += queries;
  text += prefills ? "prefill: sequences of more than " : "not prefill: it takes sequences of more than ";
  text += queries;
  if (p.features.products == rules::Element::kNone) return text;
  if (decodes) text += "decode's products: float32, with nothing rounded to 8 bits\n";
  if (prefills) {
    text += p.features.products == rules::Element::kInt8 ? "prefill's products: INT8" : "prefill's products: E4M3";
    text += " for Q K and E4M3 for P V, rounded as on a GPU and multiplied in float32\n";
  }
  return text;
}

std::string describe_machine() {
  const int threads = omp_get_max_threads();
  return std::string("cpu: ") + instruction_set().name + ", " + std::to_string(threads) +
         (threads == 1 ? " thread" : " threads");
}

}  // namespace foveal::cpu
