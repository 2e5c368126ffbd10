// The steps between S = Q K^T and the softmax: softcap and scale, the dense mask, biases, patterns and the band.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/device/row_map.h"
#include "rules/key_list.h"

namespace foveal::cuda {

struct NoStep {
  FOVEAL_INLINE void operator()() const {}
};

// The order of the steps, in every kernel. Each step works on the caller's tile. `needs_mask` is false for a tile that
// the dense mask and the pattern leave whole. Hiding comes last, so that no bias can undo it. The band may be applied
// at any point after the bias, so each kernel does that where its own tile needs it.
template <class T, class ToLogits, class AddDenseMask, class AddBias, class HideByPattern, class WaitForMask = NoStep>
FOVEAL_INLINE void apply_score_steps(bool needs_mask, ToLogits to_logits, AddDenseMask add_dense_mask, AddBias add_bias,
                                     HideByPattern hide_by_pattern, WaitForMask wait_for_mask = {}) {
  if (T::kFeatures.mask != Element::kNone && needs_mask) {
    wait_for_mask();
    to_logits();  // in both branches, so that the scale and the mask make one FMA
    add_dense_mask();
  } else {
    to_logits();
  }
  if constexpr (T::kFeatures.biased()) add_bias();
  if (T::kFeatures.patterned() && needs_mask) hide_by_pattern();
}

template <class T, int kCount>
FOVEAL_INLINE void to_logits(float (&s)[kCount], const rules::Problem& p) {
  if constexpr (T::kFeatures.logits) {
    FOVEAL_UNROLL
    for (float& score : s) score = rules::logit<Math<T::kFeatures.element>>(T::kFeatures, p, score);
  }
}

// The rest is for MmaLayout.

// Sets the scores outside the band to -infinity, whatever they were. `unmasked` is the keys that all the warp's rows
// see, so that a tile inside that range costs two comparisons.
template <int kCount, Packing kPacking>
FOVEAL_INLINE void hide_outside_band(float (&s)[kCount], const rules::Features& f, const rules::Problem& p,
                                     const rules::Band& band, Range unmasked, RowMap<kPacking> rows, int first_key) {
  const auto seen = [&](int row) { return band.seen_by(f, p, rows.at(MmaLayout::row(row)).token); };
  const int key = first_key + MmaLayout::first_column();
  if ((f.left_bound || f.ragged) && first_key < unmasked.begin) {
    const int begin[2] = {seen(0).begin - key, seen(1).begin - key};
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) s[i] = MmaLayout::column_of(i) < begin[MmaLayout::row_of(i)] ? -kInfinity : s[i];
  }
  if (first_key + 2 * kCount > unmasked.end) {
    const int end[2] = {seen(0).end - key, seen(1).end - key};
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) s[i] = MmaLayout::column_of(i) >= end[MmaLayout::row_of(i)] ? -kInfinity : s[i];
  }
}

// The bias of a thread's two rows in a tile, as linear functions of the column. Without features.biased() it is zero.
struct LinearBiases {
  bool exist = true;  // in all the warp's rows
  rules::LinearBias of_row[2] = {};
};

// The bias of a thread's two rows.
template <Element kType>
class ThreadBias {
 public:
  using RowBias = rules::RowBias<Math<kType>>;

  FOVEAL_INLINE ThreadBias(const RowBias& upper, const RowBias& lower) : rows_{upper, lower} {}

  FOVEAL_INLINE LinearBiases linear(Range tile) const {
    const int key = tile.begin + MmaLayout::first_column();
    return {rows_[0].is_always_linear() || !ptx::vote_any(!rows_[0].is_linear(tile) || !rows_[1].is_linear(tile)),
            {rows_[0].linear_from(key), rows_[1].linear_from(key)}};
  }

  template <int kCount>
  FOVEAL_INLINE void add_to(float (&s)[kCount], int first_key, const LinearBiases& linear) const {
    if (linear.exist) {
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) s[i] += linear.of_row[MmaLayout::row_of(i)].at(MmaLayout::column_of(i));
    } else {
      const int key = first_key + MmaLayout::first_column();
      FOVEAL_NO_UNROLL  // which keeps the kernel quick to compile
      for (int first = 0; first < kCount; first += 8) {
        float some[8];
        FOVEAL_UNROLL
        for (int i = 0; i < 8; ++i) some[i] = rows_[MmaLayout::row_of(i)].at(key + 2 * first + MmaLayout::column_of(i));
        FOVEAL_UNROLL
        for (int i = 0; i < kCount; ++i) s[i] = i / 8 * 8 == first ? s[i] + some[i % 8] : s[i];
      }
    }
  }

 private:
  RowBias rows_[2];
};

// `shown_from(row, key)` is a word of rules::Pattern for one of the warp's 16 rows. Each of a row's four lanes computes
// one word, and shares it with the other three.
template <int kCount, class ShownFrom>
FOVEAL_INLINE void hide_by_pattern(float (&s)[kCount], int first_key, ShownFrom shown_from) {
  static_assert(2 * kCount <= 4 * 32);
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const u32 own_word = shown_from(MmaLayout::row(row), first_key + ptx::lane() % 4 * 32);
    FOVEAL_UNROLL
    for (int first = 0; first < kCount; first += 16) {
      const u32 word = ptx::shfl(own_word, ptx::lane() / 4 * 4 + first / 16) >> MmaLayout::first_column();
      FOVEAL_UNROLL
      for (int i = first; i < min(first + 16, kCount); ++i) {
        if (MmaLayout::row_of(i) == row) s[i] = word >> MmaLayout::column_of(i - first) & 1 ? s[i] : -kInfinity;
      }
    }
  }
}

// Adds terms[c] to column c. A term of -infinity belongs to a key of zeros, unless kAnyKeys.
template <bool kAnyKeys, int kCount>
FOVEAL_INLINE void add_key_terms(float (&s)[kCount], const float* terms) {
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; i += 4) {
    const float2 pair = *reinterpret_cast<const float2*>(terms + MmaLayout::first_column() + MmaLayout::column_of(i));
    const auto add = [](float& score, float term) { score = kAnyKeys && term == -kInfinity ? term : score + term; };
    add(s[i], pair.x), add(s[i + 1], pair.y), add(s[i + 2], pair.x), add(s[i + 3], pair.y);
  }
}

// The steps after to_logits for a tile of listed keys, whose column c is keys[c]. `rows` are the thread's two.
template <class T, int kCount, class Math>
FOVEAL_INLINE void apply_listed_rows(float (&s)[kCount], const int* keys, const rules::ListedRow<Math> (&rows)[2]) {
  // Patterns and biases take much code for each score, so they run in a loop.
  constexpr int kStep = T::kFeatures.patterned() || T::kFeatures.biased() ? 4 : kCount;
  FOVEAL_NO_UNROLL
  for (int first = 0; first < kCount; first += kStep) {
    FOVEAL_UNROLL
    for (int own = 0; own < kStep; ++own) {
      const rules::ListedRow<Math>& row = rows[MmaLayout::row_of(own)];
      const int key = keys[MmaLayout::first_column() + 2 * first + MmaLayout::column_of(own)];
      const float term = row.band().contains(key) ? row.term(key) : -kInfinity;
      FOVEAL_UNROLL
      for (int i = own; i < kCount; i += kStep)
        s[i] = i - own != first ? s[i] : term == -kInfinity ? term : s[i] + term;
    }
  }
}

}  // namespace foveal::cuda
