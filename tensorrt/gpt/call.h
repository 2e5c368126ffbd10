// One part of a batch as one call of Foveal's.
#pragma once

#include "gpt/batch.h"
#include "plugin/launcher.h"

namespace foveal::trt::gpt {

inline constexpr int kMaskRows = 128, kMaskKeys = 256;  // what TensorRT-LLM's layout of bits is padded to

// q, k, v and out as [rows, heads, D], with all of the layer's heads.
Tensors tokens_of(const Batch& batch);

// `tokens` has this rank's own heads, and the part's rows from Part::first_token on.
void attend(const Batch& batch, const Part& part, const Tensors& tokens, Launcher launcher);

// Whether the workspace suffices. It refuses what `attend` would refuse before it starts, and writes nothing.
bool fits(const Batch& batch, const Part& part, const Tensors& tokens, const Launcher& launcher);

}  // namespace foveal::trt::gpt
