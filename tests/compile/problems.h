// The calls whose kernels are compiled. Together they reach every kernel, and every feature of each.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cuda/runtime/gpu.h"
#include "foveal/foveal.h"

namespace foveal::compile_check {

enum class Storage { kDense, kPacked, kLinearCache, kPagedCache, kPartials, kSlots };

struct Call;
using Feature = void (*)(Call&);  // adds its options to a call

struct Problem {
  const char* name;
  bool everywhere = false;  // compiled for every architecture, rather than for sm_90a and one other
  Storage storage = Storage::kDense;
  DType dtype = DType::kBFloat16;
  std::int64_t batch = 4, q_len = 4096, kv_len = 4096, heads = 32, kv_heads = 8, dim = 128, v_dim = dim;
  std::int64_t page_size = 16;
  std::vector<Feature> features{};
};

std::span<const Problem> problems();

// The kernels that the call would launch.
std::vector<cuda::KernelSource> kernels_of(const Problem& problem, const cuda::GpuInfo& gpu);

}  // namespace foveal::compile_check
