// A workspace for callers that must name one before they know their shapes, as TensorRT's plugins do.
#pragma once

#include "cuda/family.h"

namespace foveal::cuda {

// At least what plan_call needs for `largest`, and for any call with the same options and no larger size. A smaller
// call may need more than a larger one: it cuts its keys to keep every SM busy, or can afford to copy an 8-bit cache.
std::size_t workspace_bound(const rules::Problem& largest, const Target& target);

}  // namespace foveal::cuda
