// ALiBi and T5's bias, for one tile.
#pragma once

#include "cpu/kernels/inputs.h"
#include "rules/bias.h"

namespace foveal::cpu::FOVEAL_ISA {

// Most biases depend only on the distance between query and key. A token's are then those of the token before it, moved
// one key on, so each head has one strip of them, and each further row puts one more in front.
template <int kRows, int kKeys>
class BiasTile {
 public:
  // Rows must be asked for in order. The result lasts until the next call, and is followed by a vector of slack.
  const float* biases(const Problem& p, const Sequence& s, int row, Query query, Range keys) {
    const rules::Features& f = p.features;
    const rules::RowBias<Math> bias(f, p, s, query.head, query.token);
    const bool by_distance = !f.tree && !f.sink_tokens && (f.relative == Element::kNone || f.buckets);
    float* biases = strips_[row % p.group] + kRows - row / p.group;
    if (by_distance && row >= p.group) {
      *biases = bias.at(keys.begin);
    } else {
      for (int key = keys.begin; key < keys.end; key += kLanes) {
        store(biases + (key - keys.begin), vector_of(bias, {key, min(key + kLanes, keys.end)}));
      }
    }
    return biases;
  }

 private:
  static FOVEAL_INLINE Floats vector_of(const rules::RowBias<Math>& bias, Range keys) {
    if (bias.is_linear(keys)) {
      const auto [first, slope] = bias.linear_from(keys.begin);
      return fma(splat(slope), __builtin_convertvector(lane_numbers(), Floats), splat(first));
    }
    float each[kLanes];
    for (int i = 0; i < kLanes; ++i) each[i] = bias.at(keys.begin + i);
    return load(each);
  }

  float strips_[kRows][kRows + kKeys + kLanes];
};

}  // namespace foveal::cpu::FOVEAL_ISA
