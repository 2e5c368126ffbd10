// Reads and writes single elements of any dtype as float64.
#pragma once

#include <array>
#include <cstdint>

#include "foveal/tensor.h"

namespace foveal::reference {

// Lines up with a tensor's last axes. An entry is ignored if the tensor lacks its axis, or that axis has size 1. So one
// index serves packed and unpacked tensors, and masks broadcast.
using Index = std::array<std::int64_t, Tensor::kMaxRank>;

double load(const Tensor& tensor, const Index& index);

// The two numbers in an element of kFloat4E2M1x2.
std::array<double, 2> load_pair(const Tensor& tensor, const Index& index);

// Rounds once, to nearest even. 8 bits saturate.
void store(const Tensor& tensor, const Index& index, double value);

// The same for the two numbers in an element of kFloat4E2M1x2.
void store_pair(const Tensor& tensor, const Index& index, double even, double odd);

}  // namespace foveal::reference
