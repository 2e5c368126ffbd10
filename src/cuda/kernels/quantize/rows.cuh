// How a CTA reads a tile of 128 rows of Q, K or V.
//
// Each warp takes 16 rows. An octet of lanes takes four of those, and a lane 8 channels in each column of 64.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/device/ptx/thread.cuh"
#include "cuda/kernels/quantize/variant.h"
#include "rules/cache_format.h"
#include "rules/sol.h"

namespace foveal::cuda::quantize {

using rules::Kv;

using Variant = QuantizeVariant;
using Params = QuantizeParams;

template <const Variant& kOf>
struct Traits {
  static constexpr Variant kVariant = kOf;
  static constexpr rules::Features kFeatures = kOf.features;
  static constexpr Element kQueryType = kFeatures.given_element(), kKeyType = kFeatures.stored_element();  // and V's
  static constexpr int kValuePanels = rules::bytes_of(kOf.values);
  static constexpr int kSliceChannels = kOf.slice_channels(), kCountIndex = kOf.slices() * kSliceChannels;
  // Otherwise every live key counts. A bad page makes the count NaN.
  static constexpr bool kCountsKeys = kFeatures.paged || kFeatures.mask != Element::kNone;

  static constexpr int kThreads = Variant::kThreads;
  static constexpr int kCtasPerSm = kOf.aligned          ? (kOf.widest() * rules::bytes_of(kQueryType) <= 256 ? 3 : 2)
                                    : kOf.widest() > 256 ? 1
                                                         : 2;
};

constexpr int kColumnChannels = Variant::kColumnChannels;
constexpr int kOctetRows = 4, kLaneChannels = 8;

FOVEAL_INLINE int warp() { return u32(ptx::thread()) / 32; }
FOVEAL_INLINE int octet() { return u32(ptx::lane()) / 8; }
FOVEAL_INLINE int lane_in_octet() { return u32(ptx::lane()) % 8; }
FOVEAL_INLINE int first_channel_in(int column) { return column * kColumnChannels + lane_in_octet() * kLaneChannels; }

// An octet's rows of a tile are those that lie side by side in the order of value_column.
FOVEAL_INLINE int row_in_tile(int row) { return 16 * warp() + 2 * octet() + row / 2 * 8 + row % 2; }

// A lane's channels of one row and column, as they are stored.
template <class T, Element kType>
struct Chunk {
  static constexpr int kBytes = rules::bytes_of(kType), kWords = kLaneChannels * kBytes / 4;

  u32 words[kWords];

  // Channels from `count` on are zeros.
  FOVEAL_INLINE static Chunk load(const char* from, i64 stride, int count) {
    Chunk chunk{};
    if constexpr (T::kVariant.aligned) {
      if (count > 0) chunk.load_whole(from);
    } else {
      FOVEAL_UNROLL
      for (int i = 0; i < kLaneChannels; ++i) {
        if (i < count) chunk.words[i * kBytes / 4] |= bits_at(from + i * stride) << i * kBytes % 4 * 8;
      }
    }
    return chunk;
  }

  FOVEAL_INLINE float operator[](int i) const {
    const u32 word = words[i * kBytes / 4];
    const auto pick = [&](float2 pair) { return i % 2 ? pair.y : pair.x; };
    if constexpr (kBytes == 4) {
      return ptx::as_float(word);
    } else if constexpr (kBytes == 2) {
      return pick(ptx::unpack<kType>(word));
    } else if constexpr (kType == Element::kE4M3 && T::kVariant.values == Element::kE4M3) {
      const uint2 pairs = ptx::unpack_e4m3(word);
      return pick(ptx::unpack<Element::kFloat16>(i % 4 < 2 ? pairs.x : pairs.y));
    } else if constexpr (kType == Element::kE5M2) {
      return unpack_code<kType>(word, i % 4);
    } else {
      return rules::from_code(kType, u8(word >> i % 4 * 8));
    }
  }

 private:
  FOVEAL_INLINE static u32 bits_at(const char* from) {
    return kBytes == 4   ? *reinterpret_cast<const u32*>(from)
           : kBytes == 2 ? *reinterpret_cast<const u16*>(from)
                         : u8(*from);
  }

  // What the second pass has read leaves L2 first, so that what the first pass left there stays until it is read.
  FOVEAL_INLINE void load_whole(const char* from) {
    if constexpr (kWords == 2) {
      const uint2 x = *reinterpret_cast<const uint2*>(from);
      words[0] = x.x, words[1] = x.y;
    } else {
      FOVEAL_UNROLL
      for (int i = 0; i < kWords; i += 4) {
        const uint4* at = reinterpret_cast<const uint4*>(from) + i / 4;
        const uint4 x = T::kVariant.takes_statistics ? *at : ptx::ld_cs(at);
        words[i] = x.x, words[i + 1] = x.y, words[i + 2] = x.z, words[i + 3] = x.w;
      }
    }
  }
};

// Where an octet's rows start. One that is not `present` is not read, and counts as zeros.
struct RowStarts {
  const char* start[kOctetRows];
  bool present[kOctetRows];
  i64 channel_stride;
};

// A thread's share of its octet's rows. If it fits in registers, all of it is requested at once.
template <class T, Element kType, int kMostChannels>
class Rows {
 public:
  using Column = Chunk<T, kType>[kOctetRows];

  FOVEAL_INLINE Rows(const RowStarts& starts, Range channels) : starts_(starts), channels_(channels) {
    FOVEAL_UNROLL
    for (int column = 0; kHeld && column < kColumns; ++column) load(held_[column], column);
  }

  // Calls visit(column, chunks) for each column.
  template <class Visit>
  FOVEAL_INLINE void sweep(Visit visit) {
    if constexpr (kHeld) {
      FOVEAL_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        pin(held_[column]);  // or the floats of one sweep would be kept for the next
        visit(column, held_[column]);
      }
    } else {
      FOVEAL_NO_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        load(held_[0], column);
        visit(column, held_[0]);
      }
    }
  }

 private:
  static constexpr int kColumns = ceil_div(kMostChannels, kColumnChannels);
  static constexpr bool kHeld = kColumns * kOctetRows * Chunk<T, kType>::kWords <= QuantizeVariant::kMostHeldWords;

  FOVEAL_INLINE void load(Column& to, int column) const {
    const int channel = channels_.begin + first_channel_in(column);
    const i64 stride = T::kVariant.aligned ? Chunk<T, kType>::kBytes : starts_.channel_stride;
    FOVEAL_UNROLL
    for (int row = 0; row < kOctetRows; ++row) {
      const int count = starts_.present[row] ? channels_.end - channel : 0;
      to[row] = Chunk<T, kType>::load(starts_.start[row] + channel * stride, stride, count);
    }
  }

  FOVEAL_INLINE static void pin(Column& chunks) {
    FOVEAL_UNROLL
    for (Chunk<T, kType>& chunk : chunks) {
      FOVEAL_UNROLL
      for (u32& word : chunk.words) ptx::fence_operand(word);
    }
  }

  const RowStarts& starts_;
  Range channels_;
  Column held_[kHeld ? kColumns : 1];
};

// The keys and values of one sequence and KV head.
template <class T>
struct KeyHead {
  const rules::Problem& p;
  rules::Sequence s;
  int kv_head;
  Range live;

  FOVEAL_INLINE static KeyHead of(const rules::Problem& p, int sequence, int kv_head) {
    const rules::Sequence s = rules::sequence_of(T::kFeatures, p, sequence);
    return {p, s, kv_head, rules::live_keys(T::kFeatures, p, s)};
  }

  FOVEAL_INLINE int tiles() const {
    return live.empty() ? 0 : quotient(live.end - 1, kQuantizedKeys) - quotient(live.begin, kQuantizedKeys) + 1;
  }
  FOVEAL_INLINE int pooled_tiles() const {
    return T::kFeatures.list == rules::ListOf::kSol ? ceil_div(rules::sol_blocks(s.keys.end), kQuantizedKeys) : 0;
  }
  // `tile` counts from the first with a live key.
  FOVEAL_INLINE int first_key(int tile) const { return (quotient(live.begin, kQuantizedKeys) + tile) * kQuantizedKeys; }

  // A key's two pages count as one.
  FOVEAL_INLINE bool has_bad_page(int key) const {
    const auto is_missing = [&](Kv kv) {
      return !rules::exists(T::kFeatures, p, rules::slot_of(T::kFeatures, p, s, key, kv));
    };
    return T::kFeatures.paged && live.contains(key) &&
           (is_missing(Kv::kKey) || (T::kFeatures.two_tables && is_missing(Kv::kValue)));
  }

  // The variant has a mask only if that is the same for every row.
  FOVEAL_INLINE bool is_padding(int key) const {
    return rules::is_padding<Math<Element::kFloat32>>(T::kFeatures, p, s, kv_head, key);
  }

  // `key_of(row)` is the key of each of the octet's rows.
  template <class KeyOf>
  FOVEAL_INLINE RowStarts find(Kv kv, KeyOf key_of) const {
    if (T::kFeatures.list == rules::ListOf::kSol && key_of(0) >= first_pooled_code(s)) return find_pooled(kv, key_of);
    RowStarts starts;
    starts.channel_stride = kv == Kv::kKey ? p.k.channel : p.v.channel;
    FOVEAL_UNROLL
    for (int row = 0; row < kOctetRows; ++row) {
      const int key = clamp(key_of(row), live.begin, live.end - 1);
      starts.start[row] = rules::stored_row(T::kFeatures, p, rules::slot_of(T::kFeatures, p, s, key, kv), kv_head, kv);
      starts.present[row] = !(has_bad_page(key) | is_padding(key)) && key == key_of(row);
    }
    return starts;
  }

  template <class KeyOf>
  FOVEAL_INLINE RowStarts find_pooled(Kv kv, KeyOf key_of) const {
    const rules::View& pooled = kv == Kv::kKey ? p.sol.keys : p.sol.values;
    RowStarts starts;
    starts.channel_stride = pooled.channel;
    FOVEAL_UNROLL
    for (int row = 0; row < kOctetRows; ++row) {
      const int block = key_of(row) - first_pooled_code(s);
      starts.start[row] = pooled.row(s.index, block, kv_head);
      starts.present[row] = block < rules::sol_blocks(s.keys.end) && rules::log_size(p, s.index, block) > -kInfinity;
    }
    return starts;
  }

  // What the stored numbers are multiplied by.
  FOVEAL_INLINE float given_scale(Kv kv) const {
    if (rules::bytes_of(T::kKeyType) > 1) return 1;
    return T::kFeatures.stored != Element::kNone
               ? rules::stored_scale(p, kv_head, kv)
               : rules::scale_of(kv == Kv::kKey ? p.scales.k : p.scales.v, s.index, kv_head);
  }
};

}  // namespace foveal::cuda::quantize
