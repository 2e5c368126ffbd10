// Key lists, with features.listed(). A list's *places* count the keys of its entries in order, `keys` for each entry,
// and kernels walk places as they otherwise walk keys. With features.lists_slots(), a key here is a slot of the pool.
#pragma once

#include "rules/bias.h"
#include "rules/pattern.h"
#include "rules/sol.h"

namespace foveal::rules {

// The list of one query of one head, in a sequence that has this query.
class KeyList {
 public:
  static constexpr int kNoKey = -1;

  FOVEAL_INLINE KeyList(const Features& f, const Problem& p, const Sequence& s, int head, int row)
      : f_(f), rules_(p.list), s_(s) {
    if (!f.listed()) return;
    const int block = quotient(row, rules_.rows), list_head = quotient(head, rules_.heads);
    const int first_row = block * rules_.rows;
    entries_ = rules_.entries.row(s.index, block, list_head);
    if (f.list == ListOf::kSol) exact_ = &exact_word(p, s.index, head, block, 0);
    count_ =
        rules_.counts.data ? *reinterpret_cast<const int*>(rules_.counts.row(s.index, block, list_head)) : rules_.width;
    seen_ = f.lists_slots() ? Range{0, rules_.key_end}
                            : Band::of(p, s).seen_by_any(f, p, {first_row, min(first_row + rules_.rows, s.q_len)});
  }

  FOVEAL_INLINE int count() const { return count_; }
  FOVEAL_INLINE bool has_bad_count() const { return u32(count_) > u32(rules_.width); }
  FOVEAL_INLINE int entry_places() const { return has_bad_count() ? 0 : count_ * rules_.keys; }

  // With Sol, each block has one more place after the entries'. That holds its pooled key, unless the block is exact.
  FOVEAL_INLINE int places() const { return entry_places() + (f_.list == ListOf::kSol ? sol_blocks(s_.keys.end) : 0); }
  FOVEAL_INLINE bool holds_pooled_key(int place) const { return f_.list == ListOf::kSol && place >= entry_places(); }
  FOVEAL_INLINE int pooled_key_at(int place) const {
    const u32 block = place - entry_places();
    return exact_[block / 32] >> block % 32 & 1 ? kNoKey : kFirstPooledKey + int(block);
  }

  FOVEAL_INLINE int entry(int n) const { return *reinterpret_cast<const int*>(entries_ + n * rules_.entries.channel); }
  FOVEAL_INLINE const char* entry_at(int place) const {
    return entries_ + quotient(place, rules_.keys) * rules_.entries.channel;
  }
  FOVEAL_INLINE bool is_bad(int entry) const { return i64{entry} * rules_.keys >= rules_.key_end && entry >= 0; }

  // Those of an entry's keys that lie in the band of a query with this list. They take the entry's first places.
  FOVEAL_INLINE Range keys_of(int entry) const {
    if (entry < 0 || is_bad(entry)) return {0, 0};
    const int first = entry * rules_.keys, end = first + min(rules_.keys, rules_.key_end - first);
    return {max(key_from(first), seen_.begin), min(key_from(end), seen_.end)};
  }

  // kNoKey if the place is empty.
  FOVEAL_INLINE int key_at(int place, int& fault) const {
    if (holds_pooled_key(place)) return pooled_key_at(place);
    const int n = quotient(place, rules_.keys), given = entry(n), offset = place - n * rules_.keys;
    if (is_bad(given)) fault |= kBadEntry;
    const Range keys = keys_of(given);
    return offset < keys.size() ? keys.begin + offset : kNoKey;
  }

 private:
  // The first key whose Sequence::index_of is at least this index.
  FOVEAL_INLINE int key_from(int index) const {
    return f_.sink_tokens && index > s_.sink_end ? max(index - s_.skipped, s_.sink_end) : index;
  }

  Features f_;
  const ListRules& rules_;
  const Sequence& s_;
  const char* entries_ = nullptr;
  const u32* exact_ = nullptr;
  int count_ = 0;
  Range seen_{};
};

// The most places of any list.
constexpr int most_places(const Problem& p) {
  return int(min<i64>(i64{p.list.width} * (p.list.keys + (p.features.list == ListOf::kSol)), kMaxTokens));
}

// Whether ListedRow::term can be other than 0, pooled keys aside.
FOVEAL_INLINE constexpr bool has_terms(const Features& f) {
  return f.mask != Element::kNone || f.patterned() || f.biased();
}

// What the other masks and the biases do to one query's scores. Listed keys have no order, so each is asked about
// alone.
template <class Math>
class ListedRow {
 public:
  FOVEAL_INLINE ListedRow(const Features& f, const Problem& p, const Sequence& s, int head, int row)
      : f_(f),
        p_(p),
        s_(s),
        head_(head),
        row_(row),
        band_(f.list != ListOf::kKeys ? Range{0, 0x7fffffff} : Band::of(p, s).seen_by(f, p, row)) {}

  FOVEAL_INLINE Range band() const { return band_; }

  // What is added to the logit of a key in the band: -infinity if the key is hidden.
  FOVEAL_INLINE float term(int key) const {
    if (is_pooled(f_, key)) return pooled_term<Math>(f_, p_, s_.index, key - kFirstPooledKey);
    if (f_.patterned() && (Pattern(f_, p_, s_, head_).shown_from(row_, key) & 1) == 0) return -kInfinity;
    const float bias = f_.biased() ? RowBias<Math>(f_, p_, s_, head_, row_).at(key) : 0;
    if (f_.mask == Element::kNone) return bias;
    const char* entry = mask_entry(p_, s_.index, head_, row_, s_.index_of(f_, key));
    if (f_.mask == Element::kBool) return *entry ? bias : -kInfinity;
    return bias + Math::load(f_.mask, entry);
  }

 private:
  Features f_;
  const Problem& p_;
  const Sequence& s_;
  int head_, row_;
  Range band_;
};

}  // namespace foveal::rules
