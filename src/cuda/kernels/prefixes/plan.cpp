#include "cuda/kernels/prefixes/plan.h"

#include "core/shared_runs.h"
#include "cuda/alignment.h"
#include "cuda/kernels/hopper/plan.h"

namespace foveal::cuda {

const char* sharing_unsupported(const rules::Problem& p, const Target& target) {
  if (const char* why = core::sharing_unsupported(p)) return why;
  // A run has few tiles of rows, so a kernel that cannot split its keys would leave most SMs idle.
  if (const char* why = hopper_unsupported(core::DividedCall::of(p, nullptr).shared, target)) return why;
  const bool aligned = has_aligned_rows(p.q, p.dim, p.features.element) && has_aligned_output(p);
  return aligned ? nullptr : "rows must be contiguous and aligned to 16 bytes";
}

std::unique_ptr<SharingStep> plan_sharing(const rules::Problem& problem, const Target& target) {
  const auto call = core::DividedCall::of(problem, nullptr);
  auto step = std::make_unique<SharingStep>();
  // Without q_len 0, the rows that no run has are not zeroed.
  step->shared.add(plan_hopper(call.shared, target, {1, kEveryLength.end}));
  step->own = plan_call(call.own, target);
  step->element = problem.features.element;
  step->workspace_bytes = call.bytes + max(step->shared.workspace_bytes(), step->own.workspace_bytes());
  return step;
}

// The runs take the workspace that the sequences' own keys need later, and fit in the bound of the same kernel.
std::size_t sharing_bound(const rules::Problem& largest, const Target& target) {
  if (!largest.prefixes.data || !target.wgmma) return 0;
  rules::Problem sharing = largest;
  sharing.batch = min(largest.batch, rules::PrefixSearch::kSequences);
  return core::DividedCall::of(sharing, nullptr).bytes;
}

void SharingStep::run(Runtime& runtime) const {
  const auto call = core::DividedCall::of(runtime.call, runtime.workspace);
  const auto pass = [&](PrefixPass kind, const rules::Problem& problem, int columns) {
    const PrefixVariant variant{kind, element};
    const PrefixParams params{.search = {}, .problem = problem, .work = call.work};
    runtime.launch(variant,
                   {.grid = {static_cast<u32>(problem.batch), static_cast<u32>(columns), 1},
                    .threads = variant.threads(),
                    .shared_bytes = variant.shared_bytes(),
                    .pdl = true},
                   &params);
  };
  char* rest = runtime.workspace + call.bytes;
  pass(PrefixPass::kGather, runtime.call, 1);
  shared.run({runtime.gpu, runtime.stream, runtime.counters, rest, call.shared});
  own.run({runtime.gpu, runtime.stream, runtime.counters, rest, call.own});
  pass(PrefixPass::kMerge, call.own, ceil_div(call.own.heads, PrefixVariant::kWarps));
}

std::string SharingStep::describe() const {
  return "prefixes: gathers the queries of each shared run\n" + shared.describe() + own.describe() +
         "prefixes: merges the runs into each sequence's own result";
}

std::vector<KernelSource> SharingStep::kernels() const {
  std::vector<KernelSource> all = own.kernels();
  for (KernelSource& source : shared.kernels()) all.push_back(std::move(source));
  for (const PrefixPass kind : {PrefixPass::kGather, PrefixPass::kMerge})
    all.push_back(source_of(PrefixVariant{kind, element}));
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
