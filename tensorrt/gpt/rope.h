// Every kind of RoPE that GPTAttention has, as a table and positions.
#pragma once

#include "gpt/batch.h"
#include "gpt/kernels.h"
#include "plugin/launcher.h"

namespace foveal::trt::gpt {

// `depths` are those of a tree, one for each row.
Rope rope_of(const Batch& batch, const Part& part, const Rows& rows, const Tensor& depths, Launcher& launcher);

}  // namespace foveal::trt::gpt
