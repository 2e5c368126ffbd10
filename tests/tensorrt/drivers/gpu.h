// The test host's use of a GPU.
#pragma once

#include <functional>

#include "../rig.h"
#include "cuda/runtime/driver.h"

namespace foveal::trt {

bool has_gpu();

using DeviceMemory = std::unique_ptr<void, decltype(&free_twin)>;
void fill_words(void* twin, std::size_t count, std::uint32_t word);

// The microseconds of one `enqueue`, when a graph holds many.
double time_in_graph(const std::function<void(CUstream)>& enqueue);

// Runs `enqueue` on the twins of the rig's memory, and copies them back. It does so twice from the same contents, and
// expects the same bits: first in a captured graph, where a synchronisation is an error, and then directly. The
// workspace is full of NaN, and nothing past its end may change.
void run_captured_and_eager(Rig& rig, std::size_t workspace_bytes, const std::function<void(void*, CUstream)>& enqueue);

}  // namespace foveal::trt
