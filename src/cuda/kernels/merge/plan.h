// The host side of the kernel that merges results over disjoint sets of keys.
#pragma once

#include "cuda/jit/variant.h"
#include "cuda/kernels/merge/variant.h"

namespace foveal::cuda {

MergeVariant merge_variant(const rules::MergeProblem& problem);
void run_merge(const rules::MergeProblem& problem, Gpu& gpu, void* stream);

}  // namespace foveal::cuda
