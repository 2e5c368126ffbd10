// Runs the arrange kernel, or on host memory the same steps in a loop.
#pragma once

#include "cuda/family.h"
#include "cuda/kernels/arrange.h"

namespace foveal::cuda {
KernelSource source_of(const ArrangeVariant& variant);
}

namespace foveal::trt {

// Its axes are the last of the four. Those of size 1 broadcast.
cuda::ArrangeOperand operand_of(const Tensor& tensor);

// A copy of `from`, or of zeros if that is absent. The rest of the parameters are zero.
cuda::ArrangeParams plain_copy(const Tensor& to, const Tensor& from);

// On host memory `gpu` is null.
void arrange(const cuda::ArrangeVariant& variant, const cuda::ArrangeParams& given, cuda::Gpu* gpu, void* stream);

}  // namespace foveal::trt
