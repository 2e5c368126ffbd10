// Rounds the operands of prefill as rules/eight_bit.h says, and leaves them in floats. That gains no speed: it lets a
// caller see the error of the GPU's 8-bit kernels with no GPU.
#pragma once

#include "cpu/kernels/source.h"
#include "rules/eight_bit.h"

namespace foveal::cpu::FOVEAL_ISA {

// Takes the statistics of one KV head.
inline void survey(const Problem& p, const Sequence& s, int kv_head, float* all_statistics) {
  const Source k(p, s, Kv::kKey), v(p, s, Kv::kValue);
  const Range live = rules::live_keys(p.features, p, s);
  Channels sums{}, largest{}, x;
  int count = 0;
  for (int key = live.begin; key < live.end; ++key) {
    if (is_padding(p, s, kv_head, key)) continue;
    k.read_floats(key, kv_head, x);
    for (int c = 0; c < p.dim; c += kLanes) store(sums.at + c, load(sums.at + c) + load(x.at + c));
    v.read_floats(key, kv_head, x);
    for (int c = 0; c < p.v_dim; c += kLanes) {
      store(largest.at + c, larger_magnitude(load(largest.at + c), load(x.at + c)));
    }
    ++count;
  }

  const auto statistics = Statistics<float>::of(p, all_statistics, s.index, kv_head);
  for (int c = 0; c < p.dim; ++c) statistics.key_means[c] = sums.at[c] / float(max(count, 1));
  for (int c = 0; c < p.v_dim; ++c) {
    const auto [factor, scale] = rules::Scaling::to_fit<Math>(largest.at[c], Element::kE4M3);
    statistics.value_factors[c] = factor;
    statistics.value_scales[c] = scale;
  }
}

// Rows of floats, of which the first belongs to a tile's first key.
struct FloatRows {
  float* first;
  int pitch;

  float* of(int key) const { return first + i64(key % rules::kCodeTileKeys) * pitch; }
};

// For a problem that needs_statistics. Every row must be whole vectors, with zeros past its last channel.
class Rounder {
 public:
  Rounder(const Problem& p, const Sequence& s, int kv_head, const float* all_statistics)
      : p_(p),
        s_(s),
        kv_head_(kv_head),
        statistics_(Statistics<const float>::of(p, all_statistics, s.index, kv_head)) {}

  // Returns what the query's products lack, since the keys have lost their mean.
  float round_query(Channels& q) const {
    if (p_.features.transforms()) round_to_element(q);
    Floats shift{}, largest{};
    for (int c = 0; c < p_.dim; c += kLanes) {
      shift = fma(load(q.at + c), load(statistics_.key_means + c), shift);
      largest = larger_magnitude(largest, load(q.at + c));
    }
    round_row(q.at, scaling_to_fit(largest));
    return sum_of_lanes(shift);
  }

  // `keys` are all the live keys of a tile.
  void round_tile(Range keys, FloatRows k, FloatRows v) const {
    const auto group_of = [](int key) { return rules::key_scale_index(key % rules::kCodeTileKeys); };
    Floats largest[rules::kKeyScalesPerTile] = {};
    for (int key = keys.begin; key < keys.end; ++key) {
      if (is_padding(p_, s_, kv_head_, key)) {
        fill(k.of(key), p_.dim, 0);
        fill(v.of(key), p_.v_dim, 0);
      } else {
        largest[group_of(key)] = larger_magnitude(largest[group_of(key)], centre_key(k.of(key)));
        round_value(v.of(key));
      }
    }
    rules::Scaling scalings[rules::kKeyScalesPerTile];
    for (int i = 0; i < rules::kKeyScalesPerTile; ++i) scalings[i] = scaling_to_fit(largest[i]);
    for (int key = keys.begin; key < keys.end; ++key) round_row(k.of(key), scalings[group_of(key)]);
  }

 private:
  // A GPU stores a transformed query before it quantises it.
  void round_to_element(Channels& q) const {
    char stored[sizeof(Channels)];
    const int bytes = rules::bytes_of(p_.features.element);
    write_row(p_.features.element, q.at, 1, p_.dim, stored, bytes);
    read_row(p_.features.element, stored, bytes, p_.dim, q.at);
  }

  // Returns the largest magnitude in each lane.
  Floats centre_key(float* key) const {
    Floats largest{};
    for (int c = 0; c < p_.dim; c += kLanes) {
      const Floats centred = load(key + c) - load(statistics_.key_means + c);
      store(key + c, centred);
      largest = larger_magnitude(largest, centred);
    }
    return largest;
  }

  rules::Scaling scaling_to_fit(Floats largest) const {
    const Floats of_all = across_lanes(largest, [](Floats a, Floats b) { return larger_magnitude(a, b); });
    return rules::Scaling::to_fit<Math>(of_all[0], p_.features.products);
  }

  void round_row(float* row, rules::Scaling scaling) const {
    const bool in_integers = p_.features.products == Element::kInt8;
    for (int c = 0; c < p_.dim; c += kLanes) {
      const Floats x = load(row + c) * scaling.factor;
      store(row + c, (in_integers ? from_int8(to_int8(x)) : from_e4m3(to_e4m3(x))) * scaling.scale);
    }
  }

  void round_value(float* value) const {
    for (int c = 0; c < p_.v_dim; c += kLanes) {
      const Ints codes = to_e4m3(load(value + c) * load(statistics_.value_factors + c));
      store(value + c, from_e4m3(codes) * load(statistics_.value_scales + c));
    }
  }

  const Problem& p_;
  const Sequence& s_;
  int kv_head_;
  Statistics<const float> statistics_;
};

// About 2^exponent, where the exponent is a scaled score less the maximum of its row and tile.
FOVEAL_INLINE Floats coded_weight(Floats exponent) {
  const Floats code = higher(Floats{}, fma(exponent, splat(rules::kCodesPerPowerOfTwo), splat(rules::kTopWeightCode)));
  return is_nan(code) ? code : from_e4m3(nearest_integer(code)) * (1 / rules::kLargestE4M3);
}

}  // namespace foveal::cpu::FOVEAL_ISA
