// Every kind of RoPE that GPTAttention has, as a table and positions.
#pragma once

#include "gpt/batch.h"
#include "gpt/steps.h"
#include "plugin/run.h"

namespace foveal::trt::gpt {

// `depths` are those of a tree, one for each row.
Rope rope_of(const Batch& batch, const Part& part, const Rows& rows, const Tensor& depths, Run& run);

}  // namespace foveal::trt::gpt
