// One tile of all that is added to the scores: the dense mask, ALiBi and T5's bias, and -infinity where a pattern hides
// a key. So the kernels know of one mask, whatever the call combines.
#pragma once

#include "cpu/kernels/inputs.h"
#include "rules/bias.h"
#include "rules/pattern.h"

namespace foveal::cpu::FOVEAL_ISA {

// The steps that make one row of a tile. Each writes whole vectors.
class MaskRow {
 public:
  MaskRow(const Problem& p, const Sequence& s, Query query, Range keys, float* biases)
      : p_(p), s_(s), query_(query), keys_(keys), biases_(biases) {}

  void read_dense() const {
    if (p_.features.mask == Element::kNone) return fill(biases_, round_up(keys_.size(), kLanes), 0);
    const int gap = p_.features.sink_tokens ? clamp(s_.sink_end, keys_.begin, keys_.end) : keys_.end;
    read_run({keys_.begin, gap});
    read_run({gap, keys_.end});
  }

  void add_bias() const {
    const rules::RowBias<Math> bias(p_.features, p_, s_, query_.head, query_.token);
    const Floats steps = __builtin_convertvector(lane_numbers(), Floats);
    for (int key = keys_.begin; key < keys_.end; key += kLanes) {
      float* to = biases_ + (key - keys_.begin);
      if (bias.is_line({key, min(key + kLanes, keys_.end)})) {
        const auto [first, slope] = bias.line_from(key);
        store(to, load(to) + fma(splat(slope), steps, splat(first)));
      } else {
        for (int i = 0; i < kLanes; ++i) to[i] += bias.at(key + i);
      }
    }
  }

  void apply_pattern() const {
    const rules::Pattern pattern(p_.features, p_, s_, query_.head);
    const Words lane_bits = (Words{} + 1) << Words(lane_numbers());
    u32 shown = 0;
    for (int i = 0; i < keys_.size(); i += kLanes, shown >>= kLanes) {
      if (i % 32 == 0) shown = pattern.shown_from(query_.token, keys_.begin + i);
      store(biases_ + i, (lane_bits & shown) != 0 ? load(biases_ + i) : splat(-kInfinity));
    }
  }

 private:
  void read_run(Range run) const {
    if (run.empty()) return;
    const char* entries =
        rules::mask_entry(p_, s_.index, query_.head, query_.token, s_.index_of(p_.features, run.begin));
    read_row(p_.features.mask, entries, p_.mask.channel, run.size(), biases_ + (run.begin - keys_.begin));
  }

  const Problem& p_;
  const Sequence& s_;
  Query query_;
  Range keys_;
  float* biases_;
};

// As far as the rules can tell without looking at each score.
inline rules::Cover pattern_cover(const Problem& p, const Sequence& s, const Rows& rows, Range keys) {
  int cover = 0;
  Query query = rows.first;
  for (int i = 0; i < min(rows.count, p.group) && cover != rules::kMixed; ++i, query = query.next(p, rows.kv_head)) {
    cover |= rules::Pattern(p.features, p, s, query.head).cover(rows.tokens, keys);
  }
  return rules::both(rules::Cover(cover), p.features.bits == rules::BitLayout::kNone ? rules::kShown : rules::kMixed);
}

template <int kRows, int kKeys>
class MaskTile {
 public:
  // Returns the keys without those at either end that no row sees.
  FOVEAL_INLINE Range read(const Problem& p, const Sequence& s, const Rows& rows, Range keys) {
    has_effect_ = false;
    const rules::Cover cover = p.features.patterned() ? pattern_cover(p, s, rows, keys) : rules::kShown;
    if (cover == rules::kHidden) return {};
    if (cover == rules::kShown && p.features.mask == Element::kNone && !p.features.biased()) return keys;
    make_rows(p, s, rows, keys, cover == rules::kMixed);
    return trim(keys);
  }

  // Both speak of the keys that `read` returned.
  bool has_effect() const { return has_effect_; }
  bool rows_agree() const { return rows_agree_; }

  // A whole vector may be loaded from any of those keys.
  const float* biases(int row, int key) const { return row_[row] + (key - first_key_); }

 private:
  void make_rows(const Problem& p, const Sequence& s, const Rows& rows, Range keys, bool patterned) {
    first_key_ = keys.begin;
    const int count = keys.size();
    for (int i = 0; i < count; i += kLanes) store(differences_ + i, Words{});
    const char* previous = nullptr;
    Query query = rows.first;
    for (int row = 0, distinct = 0; row < rows.count; ++row, query = query.next(p, rows.kv_head)) {
      // Along an axis that a lone dense mask broadcasts, rows are shared.
      const char* entries =
          patterned || p.features.biased() ? nullptr : rules::mask_entry(p, s.index, query.head, query.token, 0);
      if (!entries || entries != previous) {
        float* biases = biases_[distinct++];
        const MaskRow made(p, s, query, keys, biases);
        made.read_dense();
        if (p.features.biased()) made.add_bias();
        if (patterned) made.apply_pattern();
        for (int i = 0; i < count; i += kLanes) {
          store(differences_ + i,
                load<Words>(differences_ + i) | (load<Words>(biases + i) ^ load<Words>(*biases_ + i)));
        }
      }
      previous = entries;
      row_[row] = biases_[distinct - 1];
    }
  }

  Range trim(Range keys) {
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
