// The host side of the passes that turn Q, K and V into the operands of a prefill in 8 bits.
#pragma once

#include "cuda/family.h"
#include "cuda/kernels/quantize/variant.h"

namespace foveal::cuda {

struct QuantizePlan {
  QuantizeVariant variant;  // of the second pass
  Range q_lens;
  TileSlots query_slots, key_slots;
  Statistics statistics;  // all but its address
  u32 statistics_ctas, quantize_ctas;

  // Where each array starts in the workspace, after the queries.
  std::size_t keys_at, values_at, value_scales_at, statistics_at;
  std::size_t workspace_bytes;  // a multiple of 16, which holds the operands until the prefill has run
};

// Why a call that permits 8-bit products does not get them, or null.
const char* quantize_unsupported(const rules::Problem& problem);

// The problem is what prepare has left. It writes no output row, and reports bad pages.
QuantizePlan plan_quantize(const rules::Problem& problem, const Target& target, Range q_lens);
Quantized run(const QuantizePlan& plan, const rules::Problem& problem, const Runtime& runtime);
std::string describe(const QuantizePlan& plan);
KernelSource source_of(const QuantizeVariant& variant);

// What a GPU's tensor cores can do of the products that a problem permits.
struct Arithmetic {
  rules::Element codes, values;  // as in QuantizeVariant, or kNone

  static Arithmetic of(const rules::Features& features, const Target& target);
};

}  // namespace foveal::cuda
