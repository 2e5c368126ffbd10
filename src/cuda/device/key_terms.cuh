// What the loaders of a packed kernel tell its consumers of each listed key.
#pragma once

#include "cuda/device/elements.cuh"
#include "cuda/device/pipeline.cuh"
#include "rules/key_list.h"

namespace foveal::cuda {

// A list's entries come from memory once each, and a loader that waited for them would hold up every tile.
template <class T>
FOVEAL_INLINE void prefetch_entry(const rules::KeyList& list, int place) {
  if (T::kFeatures.listed() && place < list.entry_places()) ptx::prefetch_l1(list.entry_at(place));
}

// What a key adds to the scores of all rows of a work tile: its entry of the mask, or a pooled key's weight.
template <class T>
FOVEAL_INLINE float term_of_key(const PersistentParams& params, const WorkTile& work, int key) {
  if (T::kVariant.key_mask == Element::kNone && T::kFeatures.list != rules::ListOf::kSol) return 0;
  rules::Features masked = T::kFeatures;
  masked.mask = T::kVariant.key_mask;
  const int token = params.packed.by_heads.divide(max(work.first_row, 0));
  return rules::ListedRow<Math<T::kType>>(masked, params.problem, work.sequence, work.head, token).term(key);
}

}  // namespace foveal::cuda
