// Which keys a query sees. Rows and keys count from the start of their sequence.
#pragma once

#include "rules/sequence.h"

namespace foveal::rules {

// A band along the diagonal, within the keys that exist. A pattern or a dense mask may hide more.
struct Band {
  Range keys;
  int diagonal;  // the key that row 0 lines up with
  int padding = 0, prefix_end = 0;

  FOVEAL_INLINE static Band of(const Problem& p, const Sequence& s) {
    return {s.keys, p.top_left ? 0 : s.first_new_key(), s.keys.begin, s.prefix_end};
  }

  // Neither end of this range falls as the row grows. It may be empty.
  FOVEAL_INLINE Range seen_by(const Features& f, const Problem& p, int row) const {
    const int own = diagonal + row, reach = own + p.reach_right + 1;
    // Sink tokens and trees leave the rows' own left edges to the pattern.
    const int edge = left_edge(f, p, padding, f.tree ? diagonal : own);
    return {f.left_bound && !f.sink_tokens ? max(keys.begin, edge) : keys.begin,
            f.right_bound ? min(keys.end, f.prefix ? max(reach, prefix_end) : reach) : keys.end};
  }

  // Tiles outside this range can be skipped.
  FOVEAL_INLINE Range seen_by_any(const Features& f, const Problem& p, Range rows) const {
    return {seen_by(f, p, rows.begin).begin, seen_by(f, p, rows.end - 1).end};
  }

  // Tiles inside this range need no test per score.
  FOVEAL_INLINE Range seen_by_all(const Features& f, const Problem& p, Range rows) const {
    return {seen_by(f, p, rows.end - 1).begin, seen_by(f, p, rows.begin).end};
  }
};

// The keys that a call may use. Every other slot may hold NaN and every other page id may be stale, as when a server
// has freed the pages behind a window.
FOVEAL_INLINE Range live_keys(const Features& f, const Problem& p, const Sequence& s) {
  return Band::of(p, s).seen_by_any(f, p, {0, s.q_len});
}

// The most keys that a query sees before its own, sink tokens aside. kMaxTokens if nothing bounds them.
FOVEAL_INLINE int most_earlier_keys(const Problem& p) {
  if (!p.features.left_bound || p.top_left) return kMaxTokens;
  return p.features.chunked ? min(p.reach_left, p.pattern.chunk - 1) : p.reach_left;
}

// `index` is Sequence::index_of the key.
FOVEAL_INLINE const char* mask_entry(const Problem& p, int sequence, int head, int row, int index) {
  return p.mask.row(sequence, row, head) + index * p.mask.channel;
}

FOVEAL_INLINE bool has_same_masks_for_all_heads(const Problem& p) {
  const PatternRules& pattern = p.pattern;
  return p.mask.head == 0 && pattern.bits.head == 0 && pattern.block_map.head == 0 && pattern.head_step == 0;
}

// What a mask does to a tile of scores. The coverage of a tile is the bitwise or of its entries' coverages.
enum Coverage : u8 { kFull = 1, kEmpty = 2, kPartial = 3 };

// Of two masks that both apply.
FOVEAL_INLINE Coverage both(Coverage a, Coverage b) { return a == kEmpty || b == kEmpty ? kEmpty : Coverage(a | b); }

FOVEAL_INLINE Coverage coverage_of_flag(u8 keeps) { return keeps ? kFull : kEmpty; }
FOVEAL_INLINE Coverage coverage_of_bias(float bias) {
  return bias == 0 ? kFull : bias == -kInfinity ? kEmpty : kPartial;
}

}  // namespace foveal::rules
