// How 8-bit products round their operands: which numbers share a scale, and what that scale is.
//
// A query has a scale of its own. Keys lose their mean and share one in groups, and values share one for each channel.
// Means and scales are those of a sequence's live keys, for one KV head, without the padding.
#pragma once

#include "rules/cache_format.h"
#include "rules/visibility.h"

namespace foveal::rules {

// Tiles start at multiples of this many keys.
constexpr int kCodeTileKeys = 128, kKeyScalesPerTile = 8;

// A key's scale is shared by the 16 keys that one GPU thread's accumulators hold in one half of a tile.
FOVEAL_INLINE constexpr int key_scale_index(int key_in_tile) { return key_in_tile / 64 * 4 + key_in_tile % 8 / 2; }

// A number times `factor` is its code, and that times `scale` is the number again.
struct Scaling {
  float factor = 1, scale = 1;

  // Gives the top code to a number of this magnitude.
  template <class Math>
  FOVEAL_INLINE static Scaling to_fit(float largest, Element codes) {
    const float top = largest_of(codes);
    return {top * Math::reciprocal(max(0x1p-118F, largest)), largest * (1 / top)};
  }
};

// Whether a dense mask, which must be the same for every row, hides a key from every head of the group. Such a key and
// its value may hold anything, and are taken as zeros.
template <class Math>
FOVEAL_INLINE bool is_padding(const Features& f, const Problem& p, const Sequence& s, int kv_head, int key) {
  if (f.mask == Element::kNone) return false;
  int head = kv_head * p.group;
  for (const int end = head + (p.mask.head ? p.group : 1); head < end; ++head) {
    const char* entry = mask_entry(p, s.index, head, 0, s.index_of(f, key));
    const Coverage coverage =
        f.mask == Element::kBool ? coverage_of_flag(*entry) : coverage_of_bias(Math::load(f.mask, entry));
    if (coverage != kEmpty) return false;
  }
  return true;
}

// An E4M3 code is nearly 8 log2(value) + 56, so the code of P is taken to be a linear function of its score, rounded.
// The highest score of a row in a tile gets the top code, and the row sum adds up the same rounded P.
constexpr float kTopWeightCode = 126, kCodesPerPowerOfTwo = 8;

}  // namespace foveal::rules
