// The units of work that the planner hands to the kernels.
#pragma once

#include "rules/visibility.h"

namespace foveal::cpu {

FOVEAL_INLINE Range overlap(Range a, Range b) { return {max(a.begin, b.begin), min(a.end, b.end)}; }

struct Query {
  int token, head;
};

// The queries that share their keys are the *rows* of one matrix, token by token, and head by head within a token. So
// whoever reads a key uses it for all of them.
struct RowMap {
  Range heads;  // a whole group, or one head that has its own key list

  FOVEAL_INLINE Query at(i64 row) const { return {int(row / heads.size()), heads.begin + int(row % heads.size())}; }

  FOVEAL_INLINE Query after(Query query) const {
    return query.head + 1 < heads.end ? Query{query.token, query.head + 1} : Query{query.token + 1, heads.begin};
  }
};

// Consecutive rows of one KV head.
struct Rows {
  RowMap map;
  int count;
  Query first;
  Range tokens;

  FOVEAL_INLINE static Rows of(RowMap map, i64 first_row, int count) {
    const Query first = map.at(first_row);
    return {map, count, first, {first.token, map.at(first_row + count - 1).token + 1}};
  }
};

// Attends some rows of one sequence to some of its keys. One thread does all of it.
struct Task {
  enum class Kernel { kPrefill, kDecode };

  Kernel kernel;
  rules::Sequence sequence;
  Range kv_heads;  // only decode takes more than one
  Range members;   // the heads of each group that it takes
  i64 first_row;
  int rows;
  i64 partial;  // the partial result of its first row, in [KV head, row] order; or kUnsplit, to write the output

  // With a key list the planner counts the list's places here, and the kernels the elements of `listed`.
  Range keys;
  const int* listed = nullptr;

  FOVEAL_INLINE RowMap row_map(const rules::Problem& p, int kv_head) const {
    return {{kv_head * p.group + members.begin, kv_head * p.group + members.end}};
  }

  // For listed keys, MaskTile applies the band.
  FOVEAL_INLINE Range seen_by(const rules::Problem& p, int token) const {
    return p.features.listed() ? keys : rules::Band::of(p, sequence).seen_by(p.features, p, token);
  }
};
constexpr i64 kUnsplit = -1;

// Combines the partial results of a KV head whose keys were split among tasks.
struct Join {
  rules::Sequence sequence;
  RowMap map;
  i64 first_row;
  int rows, splits;
  i64 partial, split_rows;  // the partial result of the first row in the first split, and how many each split has
};

// A partial result is a row's accumulator O, then its row max, then its row sum.
FOVEAL_INLINE i64 partial_floats(const rules::Problem& p) { return p.v_dim + 2; }

// A ring's new tokens may overwrite keys that the same call sees, so kernels read them from new_k and new_v.
FOVEAL_INLINE bool appends_last(const rules::Problem& p) { return p.features.cyclic && p.new_k.data != nullptr; }

FOVEAL_INLINE rules::Element output_element(rules::Features f) {
  return f.output != rules::Element::kNone ? f.output : f.element;
}

// What the kernels can hold at once.
constexpr int kDecodeRows = 64;           // over all the KV heads of a task
constexpr int kPrefillRows = 384;         // at any head size
constexpr int kPrefillFloats = 64 << 10;  // of queries and outputs, which should stay in a core's L2 cache
constexpr int kChannelStep = 32;          // buffers round a head size up to this

FOVEAL_INLINE bool needs_statistics(rules::Features f) {
  return f.products != rules::Element::kNone && f.input == rules::Element::kNone;
}

// What prefill must know of a KV head before it rounds its operands to 8 bits. Each array has a number for each
// channel, and then zeros up to a multiple of kChannelStep.
template <class Float>
struct Statistics {
  Float *key_means, *value_factors, *value_scales;

  FOVEAL_INLINE static i64 floats(const rules::Problem& p) {
    return round_up(p.dim, kChannelStep) + 2 * round_up(p.v_dim, kChannelStep);
  }
  FOVEAL_INLINE static Statistics of(const rules::Problem& p, Float* all, int sequence, int kv_head) {
    Float* means = all + (i64(sequence) * p.kv_heads + kv_head) * floats(p);
    Float* factors = means + round_up(p.dim, kChannelStep);
    return {means, factors, factors + round_up(p.v_dim, kChannelStep)};
  }
};

// A thread's buffers. Kernels assume nothing of what it holds.
struct alignas(64) Scratch {
  char bytes[1 << 20];
};

}  // namespace foveal::cpu
