// Everything that can be refused without reading a tensor's memory.
#pragma once

#include <cstdint>
#include <span>

#include "core/backend.h"
#include "core/validate/tensor_checks.h"

namespace foveal::core {

// What a call's tensors agree on. Each is as in rules::Problem.
struct Sizes {
  std::int64_t batch, heads, kv_heads, dim, v_dim;
  std::int64_t q_rows, kv_rows, new_rows;
  std::int64_t ring_start, ring_size;
  bool own_new_len, latent;
};

Sizes validate(const Call& call, Backend backend, Purpose purpose);
void validate_merge(std::span<const Partial> parts, const Partial& result, Backend backend);

}  // namespace foveal::core
