// One tile of a dense mask, as biases to add to the scores.
#pragma once

#include "cpu/kernels/rows.h"
#include "rules/visibility.h"

namespace foveal::cpu::FOVEAL_ISA {

template <int kRows, int kKeys>
class MaskTile {
 public:
  // Reads the entries of `rows` rows from `query` on. Returns the keys without those at either end that no row sees.
  Range read(const Problem& p, int sequence, int kv_head, Query query, int rows, Range keys) {
    first_key_ = keys.begin;
    const int count = keys.size();
    for (int i = 0; i < count; i += kLanes) store(differences_ + i, Words{});
    const char* previous = nullptr;
    for (int row = 0, distinct = 0; row < rows; ++row, query = query.next(p, kv_head)) {
      const char* entries = rules::mask_entry(p, sequence, query.head, query.token, keys.begin);
      if (entries != previous) {  // as they are not along a broadcast axis
        float* biases = biases_[distinct++];
        read_row(p.features.mask, entries, p.mask.channel, count, biases);
        for (int i = 0; i < count; i += kLanes) {
          store(differences_ + i,
                load<Words>(differences_ + i) | (load<Words>(biases + i) ^ load<Words>(*biases_ + i)));
        }
      }
      previous = entries;
      row_[row] = biases_[distinct - 1];
    }

    while (!keys.empty() && cover(keys.begin) == rules::kHidden) ++keys.begin;
    while (!keys.empty() && cover(keys.end - 1) == rules::kHidden) --keys.end;
    u32 differences = 0, biases = 0;
    for (int i = keys.begin - first_key_; i < keys.end - first_key_; ++i) {
      differences |= differences_[i];
      biases |= load<u32>(*biases_ + i);
    }
    rows_agree_ = differences == 0;
    has_effect_ = (differences | biases) != 0;
    return keys;
  }

  // Both speak of the keys that `read` returned.
  bool has_effect() const { return has_effect_; }
  bool rows_agree() const { return rows_agree_; }

  // A whole vector may be loaded from any of those keys.
  const float* biases(int row, int key) const { return row_[row] + (key - first_key_); }

 private:
  rules::Cover cover(int key) const {
    return differences_[key - first_key_] ? rules::kMixed : rules::cover_of_bias(*biases(0, key));
  }

  alignas(64) float biases_[kRows][kKeys + kLanes];
  u32 differences_[kKeys];  // for each key, the bits in which any row's bias differs from the first row's
  const float* row_[kRows];
  int first_key_;
  bool has_effect_, rows_agree_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
