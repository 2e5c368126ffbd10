// A thread's share of a row of q, k or v on its way through RoPE. Prepare and decode both rotate with these, so they
// write the same bits to the cache.
#pragma once

#include "cuda/kernels/channels.cuh"
#include "rules/rope.h"

namespace foveal::cuda {

// A slice is two runs of kPairs channels, which between them hold whole pairs. kPairs divides rope_dim / 2.
template <rules::Features kFeatures, int kPairs>
struct Slice {
  using Run = Channels<kFeatures.element, kPairs>;
  using Turns = Channels<Element::kFloat32, 2 * kPairs>;  // the cosine and the sine of each pair

  // Where the two runs of a slice begin.
  struct Place {
    int first, second;
    bool rotates;
  };

  Run first, second;

  static Place place_of(const rules::Problem& p, int slice, bool row_rotates) {
    const int pair = slice * kPairs;
    const bool rotates = kFeatures.rope != rules::RopeStyle::kNone && row_rotates && 2 * pair < p.rope_dim;
    if (!rotates || kFeatures.rope == rules::RopeStyle::kGptj) return {2 * pair, 2 * pair + kPairs, rotates};
    const rules::ChannelPair channels = rules::rope_channels(kFeatures, p, pair);
    return {channels.first, channels.second, true};
  }

  static Turns turns_at(const rules::Problem& p, int position, int slice) {
    return Turns::load(reinterpret_cast<const char*>(rules::rope_turns(p, position) + 2 * kPairs * slice));
  }

  void rotate(const Turns& turns) {
    float x[2 * kPairs], cos_sin[2 * kPairs];
    first.unpack(x);
    second.unpack(x + kPairs);
    turns.unpack(cos_sin);
    FOVEAL_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const bool adjacent = kFeatures.rope == rules::RopeStyle::kGptj;
      const int a = adjacent ? 2 * pair : pair, b = adjacent ? a + 1 : a + kPairs;
      rules::rotate<Math<kFeatures.element>>(x[a], x[b], cos_sin[2 * pair], cos_sin[2 * pair + 1]);
    }
    first = Run::pack(x);
    second = Run::pack(x + kPairs);
  }
};

}  // namespace foveal::cuda
