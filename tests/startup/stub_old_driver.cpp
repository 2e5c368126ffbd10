// A driver for CUDA 11.8, which lacks functions that Foveal calls.
#include <cuda.h>

extern "C" CUresult cuDriverGetVersion(int* driverVersion) {  // NOLINT(readability-identifier-naming)
  *driverVersion = 11080;
  return CUDA_SUCCESS;
}
