// Where a call's results go, and how those of 8 and 4 bits are rounded.
#pragma once

#include "foveal/options.h"
#include "reference/heads.h"

namespace foveal::reference {

struct Results {
  const Tensor &out, &lse;
  const Quantization& quantization;

  Int channels() const { return channels_of(out) * (out.dtype == DType::kFloat4E2M1x2 ? 2 : 1); }
  void write(Token token, Int head, const Vector& x, double log_sum) const;
};

}  // namespace foveal::reference
