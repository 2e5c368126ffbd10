// Rounds the operands of prefill as the GPU's 8-bit kernels do, and leaves them in floats. That gains no speed: it lets
// a caller see those kernels' error with no GPU.
#pragma once

#include "cpu/kernels/source.h"
#include "cuda/kernels/quantized.h"

namespace foveal::cpu::FOVEAL_ISA {

// Whether a key-padding mask hides a key from the whole group. Such a key may hold anything.
inline bool is_padding(const Problem& p, const Sequence& s, int kv_head, int key) {
  if (p.features.mask == Element::kNone || p.mask.token != 0) return false;
  for (int head = kv_head * p.group; head < (kv_head + 1) * p.group; ++head) {
    const char* entry = rules::mask_entry(p, s.index, head, 0, s.index_of(p.features, key));
    if (p.features.mask == Element::kBool ? *entry != 0 : Math::load(p.features.mask, entry) != -kInfinity)
      return false;
  }
  return true;
}

// Takes the statistics of one KV head.
inline void survey(const Problem& p, const Sequence& s, int kv_head, float* all_statistics) {
  float *mean = all_statistics + statistics_offset(p, s.index, kv_head), *largest = mean + p.dim;
  fill(mean, p.dim + p.v_dim, 0);
  const Source k(p, s, Half::kKey), v(p, s, Half::kValue);
  const Range live = rules::live_keys(p.features, p, s);
  int count = 0;
  for (int key = live.begin; key < live.end; ++key) {
    if (is_padding(p, s, kv_head, key)) continue;
    Channels x;
    k.read_floats(key, kv_head, x);
    for (int c = 0; c < p.dim; ++c) mean[c] += x.at[c];
    v.read_floats(key, kv_head, x);
    for (int c = 0; c < p.v_dim; ++c) largest[c] = rules::larger_magnitude(largest[c], x.at[c]);
    ++count;
  }
  for (int c = 0; c < p.dim; ++c) mean[c] /= float(max(count, 1));
}

// Rows of floats, of which the first belongs to a tile's first key.
struct FloatRows {
  float* first;
  int pitch;

  float* of(int key) const { return first + key % cuda::kQuantizedKeys * pitch; }
};

// For a problem that needs_statistics.
class Rounder {
 public:
  Rounder(const Problem& p, const Sequence& s, int kv_head, const float* all_statistics)
      : p_(p), s_(s), kv_head_(kv_head), mean_(all_statistics + statistics_offset(p, s.index, kv_head)) {}

  // Returns what the query's products lack, since the keys have lost their mean.
  float round_query(float* q) const {
    float shift = 0;
    for (int c = 0; c < p_.dim; ++c) shift += q[c] * mean_[c];
    round_row(q, largest_in(q));
    return shift;
  }

  // `keys` are all the live keys of a tile.
  void round_tile(Range keys, FloatRows k, FloatRows v) const {
    const auto group_of = [](int key) { return cuda::key_scale_index(key % cuda::kQuantizedKeys); };
    float largest[cuda::kQuantizedKeys / 16] = {};
    for (int key = keys.begin; key < keys.end; ++key) {
      float *key_row = k.of(key), *value_row = v.of(key);
      if (is_padding(p_, s_, kv_head_, key)) {
        fill(key_row, p_.dim, 0);
        fill(value_row, p_.v_dim, 0);
        continue;
      }
      for (int c = 0; c < p_.dim; ++c) key_row[c] -= mean_[c];
      largest[group_of(key)] = rules::larger_magnitude(largest[group_of(key)], largest_in(key_row));
      for (int c = 0; c < p_.v_dim; ++c) value_row[c] = rounded(Element::kE4M3, value_row[c], mean_[p_.dim + c]);
    }
    for (int key = keys.begin; key < keys.end; ++key) round_row(k.of(key), largest[group_of(key)]);
  }

 private:
  float largest_in(const float* row) const {
    float largest = 0;
    for (int c = 0; c < p_.dim; ++c) largest = rules::larger_magnitude(largest, row[c]);
    return largest;
  }

  void round_row(float* row, float largest) const {
    for (int c = 0; c < p_.dim; ++c) row[c] = rounded(p_.features.products, row[c], largest);
  }

  // On the scale that gives `largest` the top code.
  static FOVEAL_INLINE float rounded(Element element, float x, float largest) {
    const float scale = largest / rules::largest_of(element);
    return scale == 0 ? 0 : rules::from_code(element, rules::to_code(element, x / scale)) * scale;
  }

  const Problem& p_;
  const Sequence& s_;
  int kv_head_;
  const float* mean_;  // followed by the values' largest magnitudes
};

// About 2^octaves, for a score that many octaves from the highest of its row and tile. As in
// cuda/kernels/prefill/weight_codes.cuh, the weight's E4M3 code is a linear function of that.
FOVEAL_INLINE Floats coded_weight(Floats octaves) {
  constexpr float kTopCode = 126, kCodesPerOctave = 8, kRounder = 0x1p23F;
  const Floats code = higher(Floats{}, fma(octaves, splat(kCodesPerOctave), splat(kTopCode)));
  return code >= 0 ? from_e4m3(Words(code + kRounder) & 0xFF) * (1 / rules::kLargestE4M3) : code;  // keeps a NaN
}

}  // namespace foveal::cpu::FOVEAL_ISA
