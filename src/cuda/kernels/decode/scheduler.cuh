// Which steps a CTA takes. Both schedulers number the CTA's steps from 0.
#pragma once

#include "cuda/kernels/decode/row_block.cuh"

namespace foveal::cuda::decode {

// The consecutive steps of one CTA in one sequence.
struct KvSplit {
  rules::Sequence sequence;
  int first_key, steps;
  int first_cta, ctas;  // that have a split of the sequence
  bool takes_new;       // this split also attends to the new tokens
};

// Where a step begins. The key may lie past the sequence's end.
struct Position {
  rules::Sequence sequence;
  int key;
};

// Tiles begin at multiples of their size, so that they lie within a page.
inline int tile_start(int key) { return key & -kTileKeys; }

// kSplits CTAs take the steps of one sequence in turn. Without a window the steps count from key 0, so where they lie
// does not depend on the length. Nothing here depends on another sequence, which features.invariant relies on.
template <class T>
class FixedSplitScheduler {
 public:
  static constexpr int kKeyStride = T::kSplits * T::kStepKeys;

  FOVEAL_INLINE FixedSplitScheduler(const RowBlock<T>& block, Shared<T>& /*shared*/)
      : block_(block), sequence_(block.sequence(sequence_index(block))) {}

  static int sequence_index(const RowBlock<T>& block) {
    return ptx::cta(2) + (T::kFeatures.invariant ? block.params.first_sequence : 0);
  }
  static int keys_before(int step) { return ptx::cta(0) * T::kStepKeys + step * kKeyStride; }

  Range sequences() const { return {sequence_.index, sequence_.index + 1}; }
  bool has_rows_to_fill() const { return block_.needs_fill(sequence_); }
  bool idle() const { return !block_.attends(sequence_); }
  bool goes_on_at(int /*step*/) const { return false; }

  Position position(int step) const {
    const int origin = T::kFeatures.left_bound && !T::kListed ? tile_start(block_.stored_keys(sequence_).begin) : 0;
    return {sequence_, origin + keys_before(step)};
  }

  KvSplit split(int step) const {
    const Range keys{position(step).key, block_.stored_keys(sequence_).end};
    return {.sequence = sequence_,
            .first_key = keys.begin,
            .steps = static_cast<int>(ceil_div<u32>(keys.size(), kKeyStride)),
            .first_cta = 0,
            .ctas = T::kSplits,
            .takes_new = T::kAppends && ptx::cta(0) == T::kSplits - 1};
  }

 private:
  const RowBlock<T>& block_;
  rules::Sequence sequence_;
};

// The steps of a chunk of sequences are laid end to end, and cut into one share of equal cost for each CTA. Every CTA
// computes this for itself. CTAs that have the same share of different row blocks read the same pages at about the same
// time.
template <class T>
class StreamKScheduler {
 public:
  static constexpr int kKeyStride = T::kStepKeys;

  FOVEAL_INLINE StreamKScheduler(const RowBlock<T>& block, Shared<T>& shared) : block_(block), plan_(shared.plan) {
    const Range chunk = sequences();
    const int first = ptx::thread() * kPerThread;
    Span spans[kPerThread], own{};
    bool needs_fill = false;
    FOVEAL_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      const rules::Sequence s = block.sequence(min(chunk.begin + first + i, chunk.end - 1));
      spans[i] = first + i < chunk.size() && block.attends(s) ? span_of(block.stored_keys(s)) : Span{};
      own = plus(own, spans[i]);
      needs_fill |= block.needs_fill(s);
    }

    const Span in_warp = inclusive_sum(own);
    if (ptx::lane() == 31) plan_.of_warp[warp()] = in_warp;
    ptx::syncthreads();
    Span before{in_warp.steps - own.steps, in_warp.cost - own.cost}, total{};
    FOVEAL_UNROLL
    for (int w = 0; w < T::kWarps; ++w) {
      total = plus(total, plan_.of_warp[w]);
      if (w < warp()) before = plus(before, plan_.of_warp[w]);
    }
    quota_ = ceil_div<u32>(max(total.cost - kSwitchCost, 1), ptx::ctas(0));

    // The thread that holds an edge of this CTA's share publishes it.
    FOVEAL_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      FOVEAL_UNROLL
      for (int side = 0; side < 2; ++side) {
        const int inside = edge_cost(side) - before.cost;
        if (Range{0, spans[i].cost}.contains(inside)) {
          plan_.edges[side] = {first + i, before.steps + min(inside, spans[i].steps)};
        }
      }
      before = plus(before, spans[i]);
      plan_.before[first + i + 1] = before;
    }
    if (ptx::thread() == 0) plan_.before[0] = {};
    if (ptx::thread() < 2 && edge_cost(ptx::thread()) >= total.cost) {
      plan_.edges[ptx::thread()] = {chunk.size() - 1, total.steps};
    }
    has_rows_to_fill_ = ptx::syncthreads_or(needs_fill);
    first_step_ = plan_.edges[0].step;
    steps_ = plan_.edges[1].step - first_step_;
  }

  Range sequences() const {
    const int first = ptx::cta(2) * block_.params.chunk;
    return {first, min(first + block_.params.chunk, block_.p.batch)};
  }
  bool has_rows_to_fill() const { return has_rows_to_fill_; }
  bool idle() const { return steps_ == 0; }
  bool goes_on_at(int step) const { return step < steps_; }

  FOVEAL_INLINE Position position(int step) const {
    const int entry = entry_at(step);
    const rules::Sequence s = block_.sequence(sequences().begin + entry);
    const int key = key_at(s, entry, step);
    return {s, step < steps_ ? key : kMaxTokens};
  }

  FOVEAL_INLINE KvSplit split(int step) const {
    const int entry = entry_at(step);
    const Span before = plan_.before[entry];
    const int end = plan_.before[entry + 1].steps;
    const int first_cta = before.cost / quota_, last_cta = (before.cost + end - before.steps - 1) / quota_;
    const rules::Sequence s = block_.sequence(sequences().begin + entry);
    return {.sequence = s,
            .first_key = key_at(s, entry, step),
            .steps = min(end - first_step_, steps_) - step,
            .first_cta = first_cta,
            .ctas = last_cta - first_cta + 1,
            .takes_new = T::kAppends && first_step_ + step == before.steps};
  }

 private:
  static constexpr int kPerThread = T::kVariant.stream_k_sequences() / T::kThreads;
  // Moving on to another sequence takes as long as 2 steps of 8 warps, or 4 that have half the bytes.
  static constexpr int kSwitchCost = (T::kNvfp4Cache ? 48 : T::k8BitCache ? 32 : 16) / T::kWarps;

  static Span plus(Span a, Span b) { return {a.steps + b.steps, a.cost + b.cost}; }

  // A sequence with no stored key still needs a step, to write its output.
  static Span span_of(Range keys) {
    const int steps = ceil_div<u32>(max(keys.end - tile_start(keys.begin), 1), T::kStepKeys);
    return {steps, steps + kSwitchCost};
  }

  static Span inclusive_sum(Span x) {
    FOVEAL_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      const int from = (ptx::lane() - distance) & 31;
      const Span lower{ptx::shfl(x.steps, from), ptx::shfl(x.cost, from)};
      if (ptx::lane() >= distance) x = plus(x, lower);
    }
    return x;
  }

  int edge_cost(int side) const { return (ptx::cta(0) + side) * quota_; }

  // The last sequence of the chunk that begins at or before a step, which passes over those that have no steps.
  int entry_at(int step) const {
    int found = plan_.edges[0].sequence;
    FOVEAL_NO_UNROLL
    for (u32 count = plan_.edges[1].sequence - found + 1; count > 1; count -= count / 2) {
      if (plan_.before[found + count / 2].steps <= first_step_ + step) found += count / 2;
    }
    return found;
  }

  int key_at(const rules::Sequence& s, int entry, int step) const {
    return tile_start(block_.stored_keys(s).begin) + (first_step_ + step - plan_.before[entry].steps) * T::kStepKeys;
  }

  const RowBlock<T>& block_;
  StreamKPlan<T>& plan_;
  u32 quota_;
  int first_step_, steps_;
  bool has_rows_to_fill_;
};

template <class T>
using Scheduler = Select<(T::kSplits > 1), FixedSplitScheduler<T>, StreamKScheduler<T>>;

}  // namespace foveal::cuda::decode
