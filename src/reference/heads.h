// Tensors that are [batch, token, head, channel], or packed, read and written a head at a time.
#pragma once

#include <cstdint>
#include <vector>

#include "reference/elements.h"

namespace foveal::reference {

using Int = std::int64_t;
using Vector = std::vector<double>;

inline Int batch_of(const Tensor& tensor) { return tensor.rank == 4 ? tensor.shape[0] : 1; }
inline Int tokens_of(const Tensor& tensor) { return tensor.shape[tensor.rank - 3]; }
inline Int heads_of(const Tensor& tensor) { return tensor.shape[tensor.rank - 2]; }
inline Int channels_of(const Tensor& tensor) { return tensor.shape[tensor.rank - 1]; }

inline Int entry(const Tensor& indices, Int i) { return Int(load(indices, {0, 0, 0, i})); }

// The first two indices of such a tensor.
struct Token {
  Int batch, row;
};

inline Vector load_head(const Tensor& tensor, Token token, Int head) {
  Vector x(channels_of(tensor));
  for (Int c = 0; c < channels_of(tensor); ++c) x[c] = load(tensor, {token.batch, token.row, head, c});
  return x;
}

// `scales` broadcasts to [batch, head].
inline double scale_of(const Tensor& scales, Int batch, Int head) {
  return scales ? load(scales, {0, 0, batch, head}) : 1;
}

inline Vector scaled(Vector x, double factor) {
  for (double& value : x) value *= factor;
  return x;
}

inline void store_head(const Tensor& tensor, Token token, Int head, const Vector& x) {
  for (Int c = 0; c < channels_of(tensor); ++c) store(tensor, {token.batch, token.row, head, c}, x[c]);
}

}  // namespace foveal::reference
