// The Hopper kernel with packed rows, whose CTAs plan their work from the lengths on the device.
#pragma once

#include "cuda/kernels/hopper/variant.h"
#include "cuda/target.h"

namespace foveal::cuda {

// `gathers` is as in HopperVariant.
const char* packing_unsupported(const rules::Problem& problem, bool gathers);

PackedRows packed_rows_of(const rules::Problem& problem, const HopperVariant& variant, const GpuInfo& gpu);
int packed_ctas(const rules::Problem& problem, const HopperVariant& variant, const GpuInfo& gpu);

// The most keys that a query can visit.
int most_visited_keys(const rules::Problem& problem);

// The packed rows that share a key list.
i64 rows_of_a_list(const rules::Problem& problem);

// The queries of all sequences together.
double most_tokens(const rules::Problem& problem);

}  // namespace foveal::cuda
