// Masks that hide keys inside the band, with features.patterned(). Kernels know them only as words of 32 bits, one for
// each key, and as coverages that let them skip a tile or its words.
#pragma once

#include "rules/visibility.h"

namespace foveal::rules {

constexpr u32 kAllKeys = ~0U;

// The first `count` bits, for any count.
FOVEAL_INLINE u32 low_bits(int count) { return count <= 0 ? 0 : count >= 32 ? kAllKeys : (1U << count) - 1; }

// The 32 bits from `first` on of a row of `count` words. Those outside the row are unspecified.
template <class WordAt>
FOVEAL_INLINE u32 bits_from(int first, int count, WordAt word_at) {
  const int word = first >> 5;  // rounds down
  const u64 low = word_at(clamp(word, 0, count - 1)), high = word_at(clamp(word + 1, 0, count - 1));
  return u32((high << 32 | low) >> (first & 31));
}

FOVEAL_INLINE u32 word_of_row(const View& view, i64 batch, int token, int head, int word) {
  return *reinterpret_cast<const u32*>(view.row(batch, token, head) + word * view.channel);
}

// TensorRT-LLM lays out 64 rows by 64 keys as the 128 threads of a warpgroup hold them.
FOVEAL_INLINE u32 word_of_fragments(const Problem& p, i64 row, int word) {
  const u32* four = reinterpret_cast<const u32*>(p.pattern.bits.data) +
                    128 * (row / 64 * (p.pattern.bit_words / 2) + word / 2) + row % 64 / 16 * 32 + row % 8 * 4;
  u32 bits = 0;
  for (int thread = 0; thread < 4; ++thread) {
    u32 pairs = four[thread] >> (word % 2 * 16 + row % 16 / 8 * 2) & 0x3333;
    pairs = (pairs | pairs << 8) & 0x00330033;
    pairs = (pairs | pairs << 4) & 0x03030303;
    bits |= pairs << 2 * thread;
  }
  return bits;
}

// A word of the caller's bit mask.
FOVEAL_INLINE u32 word_of_bits(const Features& f, const Problem& p, int sequence, int head, int row, int word) {
  if (f.bits == BitLayout::kRows) return word_of_row(p.pattern.bits, sequence, row, head, word);
  return word_of_fragments(p, clamp<i64>(first_bit_row(p, sequence) + row, 0, p.pattern.bit_rows - 1), word);
}

// The rules of one head of one sequence that has queries. Any row or key may be asked about, but outside the band the
// answer means nothing.
class Pattern {
 public:
  FOVEAL_INLINE Pattern(const Features& f, const Problem& p, const Sequence& s, int head)
      : f_(f), p_(p), s_(s), head_(head) {}

  // Bit i says whether the row sees first_key + i.
  FOVEAL_INLINE u32 shown_from(int any_row, int first_key) const {
    const int row = clamp(any_row, 0, s_.q_len - 1);
    const u32 bits = shown_from_index(row, s_.index_of(f_, first_key));
    if (!f_.sink_tokens || first_key >= s_.sink_end) return bits;
    const u32 sinks = low_bits(s_.sink_end - first_key);
    return (bits & sinks) | (shown_from_index(row, first_key + s_.skipped) & ~sinks);
  }

  // The result may be kPartial for a full or empty tile. The bit mask is left out: only a scan can tell its coverage.
  FOVEAL_INLINE Coverage coverage(Range any_rows, Range keys) const {
    if (f_.sink_tokens && keys.begin < s_.sink_end && s_.sink_end < keys.end) return kPartial;
    const Range rows{clamp(any_rows.begin, 0, s_.q_len - 1), clamp(any_rows.end, 1, s_.q_len)};
    const int first = s_.index_of(f_, keys.begin);
    const Range indices{first, first + max(min(keys.end, s_.keys.end) - keys.begin, 1)};
    const Range queries =
        f_.tree ? Range{diagonal(), diagonal() + s_.q_len} : Range{diagonal() + rows.begin, diagonal() + rows.end};

    Coverage coverage = f_.tree && indices.end > diagonal() ? kPartial : kFull;
    if (has_edges() && keys.begin >= s_.sink_end && indices.begin < edge(queries.end - 1)) {
      coverage = indices.end <= edge(queries.begin) ? kEmpty : kPartial;
    }
    if (f_.block_sparse) coverage = both(coverage, sparse_coverage(queries, indices));
    if (f_.block_map) coverage = both(coverage, map_coverage(rows, indices));
    return coverage;
  }

 private:
  FOVEAL_INLINE int diagonal() const { return p_.top_left ? 0 : s_.first_new_key() + s_.skipped; }  // an index
  FOVEAL_INLINE bool has_edges() const { return f_.left_bound && (f_.sink_tokens || f_.tree); }
  FOVEAL_INLINE int edge(int query) const { return left_edge(f_, p_, s_.keys.begin, query); }

  FOVEAL_INLINE u32 shown_from_index(int row, int first) const {
    const PatternRules& rules = p_.pattern;
    const int query = diagonal() + max(depth_of(f_, p_, s_, row), 0);
    u32 bits = kAllKeys;
    if (has_edges()) bits = ~low_bits(edge(query) - first) | (f_.sink_tokens ? low_bits(s_.sink_end - first) : 0);
    if (f_.block_sparse) {
      const int own = sparse_block(query);
      bits &= by_blocks(first - s_.keys.begin, rules.block_size, [&](int block) { return sparse_shows(own, block); });
    }
    if (f_.tree) {  // among the queries' own keys, the tree takes the place of the rules that go by position
      const u32 earlier = low_bits(diagonal() - first);
      const auto word_at = [&](int word) { return word_of_row(rules.tree, s_.index, s_.q_start + row, 0, word); };
      bits = (bits & earlier) | (bits_from(first - diagonal(), rules.tree_words, word_at) & ~earlier);
    }
    if (f_.block_map) {
      const int own = quotient(row, rules.map_rows), last = map_block(s_.keys.end + s_.skipped - 1);
      bits &= by_blocks(first, rules.map_keys, [&](int block) { return map_shows(own, min(block, last)); });
    }
    if (f_.bits != BitLayout::kNone) {
      bits &=
          bits_from(first, rules.bit_words, [&](int word) { return word_of_bits(f_, p_, s_.index, head_, row, word); });
    }
    return bits;
  }

  template <class Shows>
  FOVEAL_INLINE static u32 by_blocks(int first, int size, Shows shows) {
    u32 bits = 0;
    for (int block = quotient(max(first, 0), size); block * size < first + 32; ++block) {
      if (shows(block)) bits |= low_bits((block + 1) * size - first) & ~low_bits(block * size - first);
    }
    return bits;
  }

  FOVEAL_INLINE int sparse_block(int index) const {
    return quotient(max(index - s_.keys.begin, 0), p_.pattern.block_size);
  }
  FOVEAL_INLINE bool sparse_shows(int own, int block) const {
    const PatternRules& rules = p_.pattern;
    return own - block < rules.local_blocks ||
           u32(block + head_ * rules.head_step + 1) % u32(rules.vertical_stride) == 0;
  }
  FOVEAL_INLINE Coverage sparse_coverage(Range queries, Range indices) const {
    const int first = sparse_block(queries.begin), last = sparse_block(queries.end - 1);
    int coverage = 0;
    for (int block = sparse_block(indices.begin); block <= sparse_block(indices.end - 1) && coverage != kPartial;
         ++block) {
      coverage |= coverage_of_flag(sparse_shows(first, block)) | coverage_of_flag(sparse_shows(last, block));
    }
    return f_.tree && indices.end > diagonal() ? kPartial : Coverage(coverage);
  }

  FOVEAL_INLINE int map_block(int index) const { return quotient(max(index, 0), p_.pattern.map_keys); }
  FOVEAL_INLINE bool map_shows(int own, int block) const {
    const View& map = p_.pattern.block_map;
    return map.row(s_.index, own, head_)[block * map.channel] != 0;
  }
  FOVEAL_INLINE Coverage map_coverage(Range rows, Range indices) const {
    const int last = map_block(min(indices.end, s_.keys.end + s_.skipped) - 1);
    int coverage = 0;
    for (int own = quotient(rows.begin, p_.pattern.map_rows); own * p_.pattern.map_rows < rows.end; ++own) {
      for (int block = min(map_block(indices.begin), last); block <= last && coverage != kPartial; ++block) {
        coverage |= coverage_of_flag(map_shows(own, block));
      }
    }
    return Coverage(coverage);
  }

  Features f_;
  const Problem& p_;
  const Sequence& s_;
  int head_;
};

}  // namespace foveal::rules
