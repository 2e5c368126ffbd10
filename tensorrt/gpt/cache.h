// TensorRT-LLM's linear and paged caches, as Foveal's.
#pragma once

#include "gpt/batch.h"
#include "plugin/launcher.h"

namespace foveal::trt::gpt {

// Where the ring starts, if the part's tokens are not all in the slots of their positions.
std::optional<Size> ring_start(const Batch& batch, const Part& part);

// Whether the layer's window can hide one of the part's keys.
bool has_window(const Batch& batch, const Part& part);

KVCache cache_of(const Batch& batch, const Part& part, Launcher& launcher);

}  // namespace foveal::trt::gpt
