// Compiles kernels with NVRTC, which is opened on first use. Needs no GPU and no driver.
#pragma once

#include <string>

#include "cuda/jit/kernel_cache.h"
#include "cuda/runtime/gpu.h"

namespace foveal::cuda {

// Machine code for a GPU of that GpuInfo::arch, from the cache if it is there.
Binary compile(const KernelSource& source, int arch, const KernelCache& cache = KernelCache::from_environment());

// Makes sure that the kernel is in the cache, or throws. Returns whether that took a compile.
bool precompile(const KernelSource& source, int arch, const KernelCache& cache = KernelCache::from_environment());

// NVRTC's version and path.
std::string describe_compiler();

}  // namespace foveal::cuda
