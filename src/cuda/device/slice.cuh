// A thread's share of a row of q, k or v.
#pragma once

#include "cuda/device/channels.cuh"
#include "cuda/device/slice.h"
#include "rules/rope.h"

namespace foveal::cuda {

// Where the two runs of a slice begin. A run that begins past the row's last channel does not exist.
struct SlicePlace {
  int first, second;
  bool rotates;
};

// The cosines and sines of some pairs, from two tensors. They unpack in the order of the table.
template <Element kType, int kPairs>
struct SeparateCosSin {
  Channels<kType, kPairs> cos, sin;

  FOVEAL_INLINE void unpack(float* x) const {
    float cosines[kPairs], sines[kPairs];
    cos.unpack(cosines);
    sin.unpack(sines);
    FOVEAL_UNROLL
    for (int i = 0; i < kPairs; ++i) x[2 * i] = cosines[i], x[2 * i + 1] = sines[i];
  }
};

// A slice is two runs of kPairs channels, which between them hold whole RoPE pairs. The slices that rotate come first.
// kPairs divides rope_dim / 2 and rope.first_channel.
template <class T, Element kType = T::kTransforms.element>
struct Slice {
  static constexpr int kPairs = T::kPairs;

  using Run = Channels<kType, kPairs>;
  // The cosine and the sine of each pair.
  using CosSin = Select<T::kTransforms.cos_and_sin == Element::kNone, Channels<Element::kFloat32, 2 * kPairs>,
                        SeparateCosSin<T::kTransforms.cos_and_sin, kPairs>>;
  using Place = SlicePlace;
  template <Element kOther>
  using As = Slice<T, kOther>;
  using Floats = float[2 * kPairs];

  Run first, second;

  FOVEAL_INLINE static Place place_of(const rules::Problem& p, int slice, bool row_rotates) {
    const int pair = slice * kPairs, start = p.rope.first_channel;
    if (T::kTransforms.rope == rules::RopeStyle::kNone || !row_rotates) return {2 * pair, 2 * pair + kPairs, false};
    if (2 * pair >= p.rope_dim) {
      const auto around_rope = [&](int channel) {
        return channel - p.rope_dim < start ? channel - p.rope_dim : channel;
      };
      return {around_rope(2 * pair), around_rope(2 * pair + kPairs), false};
    }
    const rules::ChannelPair channels = rules::rope_channels(T::kTransforms, p, pair);
    const int second = T::kTransforms.rope == rules::RopeStyle::kGptj ? channels.first + kPairs : channels.second;
    return {start + channels.first, start + second, true};
  }

  // A run that does not exist reads the row's first instead, so that no load waits behind a branch.
  FOVEAL_INLINE static Slice load(const char* row, i64 stride, Place place, int channels) {
    const auto run = [&](int channel) { return Run::load(row + offset(channel < channels ? channel : 0, stride)); };
    return {run(place.first), run(place.second)};
  }

  FOVEAL_INLINE void store(char* row, i64 stride, Place place, int channels) const {
    if (place.first < channels) first.store(row + offset(place.first, stride));
    if (place.second < channels) second.store(row + offset(place.second, stride));
  }

  FOVEAL_INLINE static Slice pack(const Floats& x) { return {Run::pack(x), Run::pack(x + kPairs)}; }
  FOVEAL_INLINE void unpack(Floats& x) const {
    first.unpack(x);
    second.unpack(x + kPairs);
  }

  FOVEAL_INLINE static Slice filled_with(float value) {
    Floats x;
    FOVEAL_UNROLL
    for (float& entry : x) entry = value;
    return pack(x);
  }

  FOVEAL_INLINE static void rotate(Floats& x, const CosSin& cos_sin) {
    Floats pairs;
    cos_sin.unpack(pairs);
    FOVEAL_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const bool adjacent = T::kTransforms.rope == rules::RopeStyle::kGptj;
      const int a = adjacent ? 2 * pair : pair, b = adjacent ? a + 1 : a + kPairs;
      rules::rotate<Math<kType>>(x[a], x[b], pairs[2 * pair], pairs[2 * pair + 1]);
    }
  }

  FOVEAL_INLINE void rotate(const CosSin& cos_sin) {
    Floats x;
    unpack(x);
    rotate(x, cos_sin);
    *this = pack(x);
  }

 private:
  // Runs of several channels are contiguous.
  FOVEAL_INLINE static i64 offset(int channel, i64 stride) {
    return kPairs > 1 ? u32(channel) * rules::bytes_of(kType) : channel * stride;
  }
};

}  // namespace foveal::cuda
