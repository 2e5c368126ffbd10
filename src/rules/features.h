// Which rules apply to a call. On a GPU these are constants that select a kernel variant; a CPU tests them once a tile.
//
// Features come in groups. A pass keeps only the groups that it reads, so calls that differ elsewhere share its
// variant.
#pragma once

#include "rules/basics.h"

namespace foveal::rules {

enum class Element : u8 {
  kNone,
  kBool,
  kFloat16,
  kBFloat16,
  kFloat32,
  kE4M3,
  kInt8,
  kNvfp4,
  kE5M2,
  kRecord656,
  kRecord584
};

// A byte of NVFP4 holds two channels.
FOVEAL_INLINE constexpr int bytes_of(Element element) {
  const bool is_half = element == Element::kFloat16 || element == Element::kBFloat16;
  return element == Element::kFloat32 ? 4 : is_half ? 2 : element == Element::kNone ? 0 : 1;
}

enum class RopeStyle : u8 { kNone, kNeox, kGptj };
enum class BitLayout : u8 { kNone, kRows, kFragments };
enum class ListOf : u8 { kNone, kKeys, kSlots, kSol };  // a key list. With kSlots there is no other mask and no bias.
// Whether a head's gate is one value, or has adjacent channels in aligned runs of four. No bit depends on it.
enum class GateLayout : u8 { kAny, kPerHead, kQuads };
enum CheckedTable : u8 { kRopeTable = 1, kLognTable = 2, kBiasTable = 4, kBitMaskRows = 8 };

struct TypeFeatures {
  Element element = Element::kNone;  // of q, k, v and out, unless `input`, `stored` or `output` says otherwise
  Element input =
      Element::kNone;  // kE4M3: of q, k and v. Lowering then sets `products` to kE4M3, and there is no cache.

  FOVEAL_FIELDS(element, input)
  bool operator==(const TypeFeatures&) const = default;
};

// What decides a sequence's lengths, positions and faults.
struct LengthFeatures {
  bool ragged = false;       // lengths are in memory: offsets, lengths, prefixes or a cache
  bool own_new_len = false;  // a sequence's new keys need not be as many as its queries
  bool prefix = false;
  bool sink_tokens = false;  // keys are renumbered, as Sequence says. There may be 0 sink tokens. Implies left_bound.
  bool tree = false;
  u8 checked_tables = 0;  // a CheckedTable bit for each table that must be long enough for every sequence

  FOVEAL_FIELDS(ragged, own_new_len, prefix, sink_tokens, tree, checked_tables)
  bool operator==(const LengthFeatures&) const = default;
};

// The band of keys around the diagonal.
struct BandFeatures {
  bool left_bound = false;   // Problem::reach_left or a chunk limits the keys
  bool right_bound = false;  // Problem::reach_right limits the keys; causal attention is a reach of 0
  bool chunked = false;

  FOVEAL_FIELDS(left_bound, right_bound, chunked)
  bool operator==(const BandFeatures&) const = default;
};

// Masks inside the band.
struct MaskFeatures {
  Element mask = Element::kNone;  // of the dense mask
  bool block_sparse = false;
  bool block_map = false;
  BitLayout bits = BitLayout::kNone;
  ListOf list = ListOf::kNone;

  FOVEAL_FIELDS(mask, block_sparse, block_map, bits, list)
  bool operator==(const MaskFeatures&) const = default;
};

struct ScoreFeatures {
  // Scores become logits before the softmax, which otherwise applies a positive scale itself. A softcap, a bias and a
  // float mask imply this.
  bool logits = false;
  bool softcap = false;
  bool alibi = false;
  bool symmetric = false;             // ALiBi falls on both sides of the query
  Element relative = Element::kNone;  // of the relative bias's table
  bool buckets = false;               // that table is indexed by bucket

  FOVEAL_FIELDS(logits, softcap, alibi, symmetric, relative, buckets)
  bool operator==(const ScoreFeatures&) const = default;
};

// Transforms of q, k and v before the scores.
struct InputFeatures {
  RopeStyle rope = RopeStyle::kNone;
  bool own_positions = false;  // RoPE has positions, offsets or a table per sequence
  bool input_bias = false;     // q, k or v has a bias
  bool norm = false;           // q, k or v has a norm
  bool logn = false;
  Element cos_and_sin = Element::kNone;  // of Problem::rope_cos and rope_sin, which take the place of the table
  bool value_norm = false;               // v has one
  bool across_heads = false;             // the norms span a token's heads, and each head has its own weights

  FOVEAL_FIELDS(rope, own_positions, input_bias, norm, logn, cos_and_sin, value_norm, across_heads)
  bool operator==(const InputFeatures&) const = default;
};

struct CacheFeatures {
  Element stored = Element::kNone;  // of a quantised cache: see CacheFormat
  bool paged = false;               // there is a page table
  bool latent = false;              // V is the first channels of K
  bool two_tables = false;
  bool two_pools = false;
  bool cyclic = false;
  bool shift = false;
  bool beams = false;
  bool staged = false;         // k and v are a copy of the live keys, in order and ready for the scores; see Sequence
  bool by_slots = false;       // write_cache: CacheRules::slots place the new tokens, and there are no lengths
  bool borrows_pages = false;  // a sequence has the row of the page table that Problem::table_rows names

  FOVEAL_FIELDS(stored, paged, latent, two_tables, two_pools, cyclic, shift, beams, staged, by_slots, borrows_pages)
  bool operator==(const CacheFeatures&) const = default;
};

struct ArithmeticFeatures {
  Element products = Element::kNone;  // kInt8 or kE4M3: q and k may be rounded to this, and P and v to kE4M3
  Element output = Element::kNone;    // kE4M3 or kNvfp4: of a quantised output
  bool invariant = false;
  Element gate = Element::kNone;  // of Problem::gate
  GateLayout gate_layout = GateLayout::kAny;

  FOVEAL_FIELDS(products, output, invariant, gate, gate_layout)
  bool operator==(const ArithmeticFeatures&) const = default;
};

template <class... Groups>
struct FeatureGroups : Groups... {
  template <class Visit>
  auto visit_groups(Visit visit) const {
    return visit(static_cast<const Groups&>(*this)...);
  }
  bool operator==(const FeatureGroups&) const = default;
};

// Pass Features by reference: NVRTC spends a fifth of its time on copies otherwise.
struct Features : FeatureGroups<TypeFeatures, LengthFeatures, BandFeatures, MaskFeatures, ScoreFeatures, InputFeatures,
                                CacheFeatures, ArithmeticFeatures> {
  // These groups, with all others off.
  template <class... Groups>
  FOVEAL_INLINE static constexpr Features of(const Groups&... groups) {
    Features all{};
    ((static_cast<Groups&>(all) = groups), ...);
    return all;
  }

  bool operator==(const Features&) const = default;

  // Of the call's own q, k and v; of Problem::k and v; and of the output.
  FOVEAL_INLINE constexpr Element given_element() const { return input != Element::kNone ? input : element; }
  FOVEAL_INLINE constexpr Element stored_element() const { return stored != Element::kNone ? stored : given_element(); }
  FOVEAL_INLINE constexpr Element output_element() const { return output != Element::kNone ? output : element; }

  // Whether rules/key_list.h says which keys a query visits.
  FOVEAL_INLINE constexpr bool listed() const { return list != ListOf::kNone; }
  FOVEAL_INLINE constexpr bool lists_slots() const { return list == ListOf::kSlots; }
  // Whether rules/pattern.h hides keys inside the band.
  FOVEAL_INLINE constexpr bool patterned() const {
    return sink_tokens || block_sparse || block_map || bits != BitLayout::kNone || tree;
  }
  // Whether rules/bias.h adds anything.
  FOVEAL_INLINE constexpr bool biased() const { return alibi || relative != Element::kNone; }
  // Whether rules/inputs.h changes anything.
  FOVEAL_INLINE constexpr bool transforms() const { return rope != RopeStyle::kNone || input_bias || norm || logn; }

  // The value of checked_tables. Positions that a caller gives are checked one by one instead.
  constexpr u8 tables_to_check() const {
    return (rope != RopeStyle::kNone && !own_positions ? kRopeTable : 0) | (logn ? kLognTable : 0) |
           (relative != Element::kNone && !buckets ? kBiasTable : 0) |
           (bits == BitLayout::kFragments ? kBitMaskRows : 0);
  }
};

}  // namespace foveal::rules
