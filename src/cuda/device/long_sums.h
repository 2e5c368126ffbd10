#pragma once

#include "rules/problem.h"

namespace foveal::cuda {

// How many additions an accumulator of P V takes before its error would near the epsilon of the output's type. Tensor
// cores truncate each sum, so on an H100 a 16-bit product loses 7e-8 of its accumulator. float32 rounds to nearest.
// Longer rows are cut into *segments* of this many, whose results are added in a Carry.
constexpr int longest_sum(rules::Element element) {
  return element == rules::Element::kFloat32 ? 256 : element == rules::Element::kFloat16 ? 1 << 12 : 1 << 15;
}

}  // namespace foveal::cuda
