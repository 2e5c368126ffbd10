// The host side of the passes that turn Q, K and V into the operands of a prefill in 8 bits.
#pragma once

#include "cuda/kernels/quantize/variant.h"
#include "cuda/plan.h"

namespace foveal::cuda {

struct QuantizeStep final : Step {
  QuantizeVariant variant;  // of the second pass
  Range q_lens;
  TileSlots query_slots, key_slots;
  Statistics statistics;  // all but its address
  u32 statistics_ctas, quantize_ctas;

  // Where each array starts in the workspace, after the queries.
  std::size_t keys_at, values_at, value_scales_at, statistics_at;

  void run(Runtime& runtime) const override;
  std::string describe() const override;
  std::vector<KernelSource> kernels() const override;
};

// Why a call that permits 8-bit products does not get them, or null.
const char* quantize_unsupported(const rules::Problem& problem, const Target& target);

// These take the problem that prepare leaves. The step writes no output row, and reports bad pages.
QuantizeStep plan_quantize(const rules::Problem& problem, const Target& target, Range q_lens);
std::size_t quantize_bound(const rules::Problem& largest, const Target& target);

// What a GPU's tensor cores can do of the products that a problem permits.
struct Arithmetic {
  rules::Element codes, values;  // as in QuantizeVariant, or kNone

  static Arithmetic of(const rules::Features& features, const Target& target);
};

}  // namespace foveal::cuda
