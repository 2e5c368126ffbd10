#include "cuda/kernels/merge/plan.h"

#include <algorithm>
#include <limits>

#include "cuda/alignment.h"

namespace foveal::cuda {

MergeVariant merge_variant(const rules::MergeProblem& problem) {
  constexpr int kWide = 8;
  const auto aligned = [&](const rules::MergePart& part) {
    return has_aligned_rows(part.out, problem.v_dim, part.element);
  };
  const bool wide = problem.v_dim % kWide == 0 && aligned(problem.result) &&
                    std::all_of(problem.parts, problem.parts + problem.count, aligned);
  return {.width = wide ? kWide : 1};
}

void run_merge(const rules::MergeProblem& problem, Gpu& gpu, void* stream) {
  const MergeVariant variant = merge_variant(problem);
  const i64 runs = i64{problem.batch} * problem.tokens * problem.heads * (problem.v_dim / variant.width);
  const i64 ctas = clamp<i64>(ceil_div<i64>(runs, kMergeThreads), 1, std::numeric_limits<int>::max());
  gpu.launch(kernel_of(gpu, variant), {.grid = {static_cast<u32>(ctas), 1, 1}, .threads = kMergeThreads}, &problem,
             stream);
}

}  // namespace foveal::cuda
