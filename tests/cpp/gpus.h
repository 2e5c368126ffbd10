// The GPUs that tests plan for.
#pragma once

#include "cuda/families.h"

namespace foveal::cuda {

inline const GpuInfo kH100{.name = "H100", .arch = 90, .sms = 132, .shared_bytes = 227 << 10, .l2_bytes = 50 << 20};
inline const GpuInfo kSmall{.name = "RTX 4060", .arch = 89, .sms = 24, .shared_bytes = 99 << 10, .l2_bytes = 24 << 20};
inline const Target kHopper = Target::of(kH100), kPortable = Target::portable(kH100), kConsumer = Target::of(kSmall);

}  // namespace foveal::cuda
