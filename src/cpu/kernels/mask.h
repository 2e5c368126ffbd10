// One tile of all that is added to the scores: the dense mask, ALiBi and T5's bias, and -infinity where a pattern hides
// a key. So the kernels know of one mask, whatever the call combines.
#pragma once

#include "cpu/kernels/bias.h"
#include "rules/key_list.h"

namespace foveal::cpu::FOVEAL_ISA {

// These three make one row of a tile, in whole vectors.

inline void read_dense_mask(const Problem& p, const Sequence& s, Query query, Range keys, float* biases) {
  if (p.features.mask == Element::kNone) {
    for (int i = 0; i < keys.size(); i += kLanes) store(biases + i, Floats{});
    return;
  }
  const auto read = [&](Range run) {
    const char* entries = rules::mask_entry(p, s.index, query.head, query.token, s.index_of(p.features, run.begin));
    read_row(p.features.mask, entries, p.mask.channel, run.size(), biases + (run.begin - keys.begin));
  };
  const int gap = p.features.sink_tokens && keys.contains(s.sink_end) ? s.sink_end : keys.end;
  read({keys.begin, gap});
  if (gap < keys.end) read({gap, keys.end});
}

FOVEAL_INLINE void add_biases(const float* terms, int count, float* biases) {
  for (int i = 0; i < count; i += kLanes) store(biases + i, load(biases + i) + load(terms + i));
}

inline void apply_pattern(const Problem& p, const Sequence& s, Query query, Range keys, float* biases) {
  const rules::Pattern pattern(p.features, p, s, query.head);
  const Words lane_bits = (Words{} + 1) << Words(lane_numbers());
  u32 shown = 0;
  for (int i = 0; i < keys.size(); i += kLanes, shown >>= kLanes) {
    if (i % 32 == 0) shown = pattern.shown_from(query.token, keys.begin + i);
    store(biases + i, (lane_bits & shown) != 0 ? load(biases + i) : splat(-kInfinity));
  }
}

// As far as the rules can tell without looking at each score.
inline rules::Coverage pattern_coverage(const Problem& p, const Sequence& s, const Rows& rows, Range keys) {
  int coverage = 0;
  Query query = rows.first;
  for (int i = 0; i < min(rows.count, p.group) && coverage != rules::kPartial; ++i, query = rows.map.after(query)) {
    coverage |= rules::Pattern(p.features, p, s, query.head).coverage(rows.tokens, keys);
  }
  return rules::both(rules::Coverage(coverage),
                     p.features.bits == rules::BitLayout::kNone ? rules::kFull : rules::kPartial);
}

template <int kRows, int kKeys>
class MaskTile {
 public:
  // Returns the keys without those at either end that no row sees.
  FOVEAL_INLINE Range read(const Problem& p, const Task& task, const Rows& rows, Range keys) {
    const Sequence& s = task.sequence;
    has_effect_ = false;
    if (p.features.listed()) return read_listed(p, s, rows, keys, task.listed + keys.begin);
    const rules::Coverage coverage = p.features.patterned() ? pattern_coverage(p, s, rows, keys) : rules::kFull;
    if (coverage == rules::kEmpty) return {};
    if (coverage == rules::kFull && p.features.mask == Element::kNone && !p.features.biased()) return keys;
    make_rows(p, s, rows, keys, coverage == rules::kPartial);
    return trim(keys);
  }

  // Both speak of the keys that `read` returned.
  bool has_effect() const { return has_effect_; }
  bool rows_agree() const { return rows_agree_; }

  // A whole vector may be loaded from any of those keys.
  const float* biases(int row, int key) const { return row_[row] + (key - first_key_); }

 private:
  void make_rows(const Problem& p, const Sequence& s, const Rows& rows, Range keys, bool patterned) {
    begin_tile(keys);
    const int count = keys.size();
    const char* previous = nullptr;
    Query query = rows.first;
    for (int row = 0, distinct = 0; row < rows.count; ++row, query = rows.map.after(query)) {
      // Along an axis that a lone dense mask broadcasts, rows are shared.
      const char* entries =
          patterned || p.features.biased() ? nullptr : rules::mask_entry(p, s.index, query.head, query.token, 0);
      if (!entries || entries != previous) {
        float* biases = biases_[distinct++];
        read_dense_mask(p, s, query, keys, biases);
        if (p.features.biased()) add_biases(bias_.biases(p, s, row, query, keys), count, biases);
        if (patterned) apply_pattern(p, s, query, keys, biases);
        add_differences(biases, count);
      }
      previous = entries;
      row_[row] = biases_[distinct - 1];
    }
  }

  [[gnu::noinline]] Range read_listed(const Problem& p, const Sequence& s, const Rows& rows, Range keys,
                                      const int* listed) {
    const rules::Features& f = p.features;
    const int count = keys.size();
    const Range seen_by_all = rules::Band::of(p, s).seen_by_all(f, p, rows.tokens);
    bool is_plain = !rules::has_terms(f);
    for (int i = 0; i < count; ++i) is_plain &= seen_by_all.contains(listed[i]);
    if (is_plain || f.lists_slots()) return keys;

    begin_tile(keys);
    const bool heads_agree = !f.biased() && rules::has_same_masks_for_all_heads(p);
    const bool tokens_agree = !f.left_bound && !f.right_bound && !f.patterned() && p.mask.token == 0;
    Query query = rows.first;
    for (int row = 0, distinct = 0; row < rows.count; ++row, query = rows.map.after(query)) {
      if (row == 0 || !heads_agree || (query.head == rows.map.heads.begin && !tokens_agree)) {
        const rules::ListedRow<Math> rule(f, p, s, query.head, query.token);
        float* biases = biases_[distinct++];
        for (int i = 0; i < count; ++i) biases[i] = rule.band().contains(listed[i]) ? rule.term(listed[i]) : -kInfinity;
        add_differences(biases, count);
      }
      row_[row] = biases_[distinct - 1];
    }
    return trim(keys);
  }

  FOVEAL_INLINE void begin_tile(Range keys) {
    first_key_ = keys.begin;
    for (int i = 0; i < keys.size(); i += kLanes) store(differences_ + i, Words{});
  }

  FOVEAL_INLINE void add_differences(const float* biases, int count) {
    for (int i = 0; i < count; i += kLanes) {
      store(differences_ + i, load<Words>(differences_ + i) | (load<Words>(biases + i) ^ load<Words>(*biases_ + i)));
    }
  }

  Range trim(Range keys) {
    while (!keys.empty() && coverage(keys.begin) == rules::kEmpty) ++keys.begin;
    while (!keys.empty() && coverage(keys.end - 1) == rules::kEmpty) --keys.end;
    u32 differences = 0, biases = 0;
    for (int i = keys.begin - first_key_; i < keys.end - first_key_; ++i) {
      differences |= differences_[i];
      biases |= load<u32>(*biases_ + i);
    }
    rows_agree_ = differences == 0;
    has_effect_ = (differences | biases) != 0;
    return keys;
  }

  rules::Coverage coverage(int key) const {
    return differences_[key - first_key_] ? rules::kPartial : rules::coverage_of_bias(*biases(0, key));
  }

  alignas(64) float biases_[kRows][kKeys + kLanes];
  u32 differences_[kKeys];  // for each key, the bits in which any row's bias differs from the first row's
  BiasTile<kRows, kKeys> bias_;
  const float* row_[kRows];
  int first_key_;
  bool has_effect_, rows_agree_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
