#include "cuda/kernels/prefixes/plan.h"

#include "cuda/alignment.h"
#include "cuda/kernels/decode/plan.h"
#include "cuda/kernels/hopper/plan.h"

namespace foveal::cuda {
namespace {

// A run has few rows and many keys, so its kernel must split the keys. Hopper's takes a whole run, and decode as many
// of its queries as a CTA has rows for.
int decode_part_tokens(const rules::Problem& p) { return max(most_decode_rows(p) / p.group, 1); }

}  // namespace

core::DividedCall divide_call(const rules::Problem& p, const Target& target) {
  const auto whole_runs = core::DividedCall::of(p, nullptr);
  return hopper_unsupported(whole_runs.shared, target) ? core::DividedCall::of(p, nullptr, decode_part_tokens(p))
                                                       : whole_runs;
}

const char* sharing_unsupported(const rules::Problem& p, const Target& target) {
  if (const char* why = core::sharing_unsupported(p)) return why;
  if (p.features.element == rules::Element::kFloat32) return "on a GPU it takes float16 and bfloat16";
  if (!has_aligned_rows(p.q, p.dim, p.features.element) || !has_aligned_output(p))
    return "rows must be contiguous and aligned to 16 bytes";
  const rules::Problem shared = divide_call(p, target).shared;
  if (!shared.features.borrows_pages) return nullptr;
  return shared.max_q_len < 2 ? "a sequence's own queries fill a CTA of decode" : decode_unsupported(shared, target);
}

std::unique_ptr<SharingStep> plan_sharing(const rules::Problem& problem, const Target& target) {
  constexpr Range kWithQueries{1, kEveryLength.end};  // so that the rows that no run has are not zeroed
  const core::DividedCall call = divide_call(problem, target);
  auto step = std::make_unique<SharingStep>();
  if (call.shared.features.borrows_pages) {
    step->shared.add(plan_decode(call.shared, target, kWithQueries));
  } else {
    HopperStep runs = plan_hopper(call.shared, target, kWithQueries);
    runs.condition = Condition::kHasQueries;  // there often are none, and a plan takes microseconds
    step->shared.add(runs);
  }
  step->own = plan_call(call.own, target);
  step->gather = {PrefixPass::kGather, problem.features.element, target.pdl};
  step->merge = {PrefixPass::kMerge, problem.features.element, target.pdl};
  step->part_tokens = call.work.part_tokens;
  step->workspace_bytes = call.bytes + max(step->shared.workspace_bytes(), step->own.workspace_bytes());
  return step;
}

// The runs take the workspace that the sequences' own keys need later. Hopper's fit in the bound of the same kernel.
std::size_t sharing_bound(const rules::Problem& largest, const Target& target) {
  if (!largest.prefixes.data) return 0;
  rules::Problem sharing = largest;
  sharing.batch = min(largest.batch, rules::PrefixSearch::kSequences);
  const auto call = core::DividedCall::of(sharing, nullptr, decode_part_tokens(sharing));
  return call.bytes + kDecodeFamily.workspace_bound(call.shared, target);
}

void SharingStep::run(Runtime& runtime) const {
  const auto call = core::DividedCall::of(runtime.call, runtime.workspace, part_tokens);
  const auto pass = [&](const PrefixVariant& variant, const rules::Problem& problem, int columns) {
    const PrefixParams params{.search = {}, .problem = problem, .work = call.work};
    runtime.launch(variant,
                   {.grid = {static_cast<u32>(problem.batch), static_cast<u32>(columns), 1},
                    .threads = variant.threads(),
                    .shared_bytes = variant.shared_bytes(),
                    .pdl = variant.pdl},
                   &params);
  };
  char* rest = runtime.workspace + call.bytes;
  pass(gather, runtime.call, 1);
  shared.run({runtime.gpu, runtime.stream, runtime.counters, rest, call.shared});
  own.run({runtime.gpu, runtime.stream, runtime.counters, rest, call.own});
  pass(merge, call.own, ceil_div(call.own.heads, PrefixVariant::kWarps));
}

std::string SharingStep::describe() const {
  return "prefixes: gathers the queries of each shared run\n" + shared.describe() + own.describe() +
         "prefixes: merges the runs into each sequence's own result";
}

std::vector<KernelSource> SharingStep::kernels() const {
  std::vector<KernelSource> all = own.kernels();
  for (KernelSource& source : shared.kernels()) all.push_back(std::move(source));
  for (const PrefixVariant& pass : {gather, merge}) all.push_back(source_of(pass));
  return all;
}

void run_prefix_search(const rules::PrefixProblem& problem, Gpu& gpu, void* stream) {
  const PrefixParams params{.search = problem, .problem = {}, .work = {}};
  gpu.launch(kernel_of(gpu, kPrefixSearch),
             {.grid = {static_cast<u32>(ceil_div(problem.batch, rules::PrefixSearch::kSequences)), 1, 1},
              .threads = kPrefixSearch.threads(),
              .shared_bytes = kPrefixSearch.shared_bytes()},
             &params, stream);
}

}  // namespace foveal::cuda
