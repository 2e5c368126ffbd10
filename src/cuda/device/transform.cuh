// rules/inputs.h for a slice of one head of one token: bias, norm, RoPE and logn. Prepare and decode both use this, so
// they write the same bits to the cache.
//
// `of` and `load` only start loads, and `apply` does the arithmetic. One Transform serves every head of its token.
#pragma once

#include "cuda/device/slice.cuh"
#include "rules/inputs.h"

namespace foveal::cuda {

// Which slice of which kind of row. One past the row's end is harmless: it reads something, and counts for nothing.
struct Part {
  Operand operand;
  int slice;
};

// One head of one token, as the caller gave it.
struct InputRow {
  const char* data;
  i64 channel_stride;
  int head;
  i64 head_stride;  // read only under features.across_heads
};

// T has kTransforms, the features to apply, and kPairs.
template <class T>
struct Transform {
  static constexpr int kPairs = T::kPairs;

  using RowSlice = Slice<T>;
  using Weights = Slice<T, Element::kFloat32>;
  using CosSin = typename RowSlice::CosSin;
  using Floats = typename RowSlice::Floats;

  struct Input {
    RowSlice slice, bias;
    Weights weights;  // of a norm across heads
  };

  CosSin cos_sin;
  Weights weights;    // of a norm within each head
  float token_scale;  // of a norm across heads: see `measured`
  float factor;       // logn
  bool bad_position;  // the result holds NaN, and the caller reports kBadPosition

  FOVEAL_INLINE static SlicePlace place_of(const rules::Problem& p, Part part) {
    return RowSlice::place_of(p, part.slice, part.operand != kV);
  }
  FOVEAL_INLINE static int channels_of(const rules::Problem& p, Part part) {
    return part.operand == kV ? p.v_dim : p.dim;
  }

  // `position` is from rules/inputs.h, so it is -1 or lies within the tables; `token` is as in rules::rope_row.
  FOVEAL_INLINE static Transform of(const rules::Problem& p, const rules::Sequence& s, Part part, int position,
                                    int token) {
    const SlicePlace place = place_of(p, part);
    Transform t{.cos_sin = {}, .weights = {}, .token_scale = 0, .factor = 1, .bad_position = false};
    if constexpr (T::kTransforms.rope != rules::RopeStyle::kNone) {
      t.load_cos_sin(p, s, place.rotates ? part.slice : 0, position, token);
      t.bad_position &= place.rotates;
    }
    if (const rules::View norm = norm_of(p, part); norm.data && !kAcrossHeads) {
      t.weights = Weights::load(norm.data, norm.channel, place, normed_channels(p, part));
    }
    if (T::kTransforms.logn && part.operand == kQ) t.factor = rules::logn_factor(p, position);
    if (T::kTransforms.tree && part.operand == kQ && position < 0) {
      t.factor = kNan;
      t.bad_position = true;
    }
    return t;
  }

  FOVEAL_INLINE static Input load(const rules::Problem& p, Part part, InputRow row) {
    const SlicePlace place = place_of(p, part);
    Input input{
        .slice = RowSlice::load(row.data, row.channel_stride, place, channels_of(p, part)), .bias = {}, .weights = {}};
    if (const rules::View bias = bias_of(p, part); bias.data) {
      input.bias = RowSlice::load(bias.row(0, 0, row.head), bias.channel, place, channels_of(p, part));
    }
    if (const rules::View norm = norm_of(p, part); norm.data && kAcrossHeads) {
      input.weights = Weights::load(norm.row(0, 0, row.head), norm.channel, place, channels_of(p, part));
    }
    return input;
  }

  // With features.across_heads, `apply` needs this first: it reads all heads of the row's token. Lanes call it as they
  // do `apply`.
  FOVEAL_INLINE Transform measured(const rules::Problem& p, Part part, InputRow row, int row_lanes) const {
    constexpr int kInFlight = 4;
    const int heads = !norm_of(p, part).data ? 0 : part.operand == kQ ? p.heads : p.kv_heads;
    const int slices = ceil_div(channels_of(p, part), 2 * kPairs);
    float sum = 0;
    FOVEAL_NO_UNROLL
    for (Part own{part.operand, slices > 32 ? ptx::lane() : part.slice}; own.slice < slices; own.slice += 32) {
      FOVEAL_NO_UNROLL
      for (int first = 0; first < heads; first += kInFlight) {
        Input inputs[kInFlight];
        FOVEAL_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          const int head = min(first + i, heads - 1);
          inputs[i] = load(p, own, {row.data + (head - row.head) * row.head_stride, row.channel_stride, head, 0});
        }
        FOVEAL_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          Floats y;
          add_bias(y, p, own, inputs[i]);
          if (first + i < heads) sum += add_squares(0, y, p, own);
        }
      }
    }
    Transform t = *this;
    const float count = float(heads) * float(channels_of(p, part));
    t.token_scale = rules::norm_factor<Math<T::kTransforms.element>>(p, sum_over_row(sum, row_lanes), count);
    return t;
  }

  // Under features.shift a key is left unrotated, as it is stored. RowSlice::rotate(cos_sin) then finishes it.
  //
  // With features.norm all 32 lanes call this together. A row's slices lie on adjacent lanes from a multiple of
  // `row_lanes`, which is a power of two from norm_lanes(the slices of a normed row) up to 32. A row's other lanes are
  // past the row's end.
  FOVEAL_INLINE RowSlice apply(const rules::Problem& p, Part part, InputRow row, Input input, int row_lanes) const {
    const bool rotates = place_of(p, part).rotates && !(T::kTransforms.shift && part.operand == kK);
    if constexpr (!T::kTransforms.input_bias && !T::kTransforms.norm && !kScales) {
      if (rotates) input.slice.rotate(cos_sin);
      return input.slice;
    } else {
      Floats x;
      add_bias(x, p, part, input);
      if constexpr (kAcrossHeads) {
        if (norm_of(p, part).data) weigh(x, token_scale, input.weights);
      } else if constexpr (T::kTransforms.norm) {
        normalise(x, p, part, row, row_lanes);
      }
      if (rotates) RowSlice::rotate(x, cos_sin);
      FOVEAL_UNROLL
      for (float& value : x) value = kScales ? value * factor : value;
      return RowSlice::pack(x);
    }
  }

 private:
  static constexpr bool kScales = T::kTransforms.logn || T::kTransforms.tree;
  static constexpr bool kAcrossHeads = T::kTransforms.across_heads;

  FOVEAL_INLINE static rules::View bias_of(const rules::Problem& p, Part part) {
    if (!T::kTransforms.input_bias) return {};
    return rules::View::either(part.operand == kQ, p.inputs.q_bias,
                               rules::View::either(part.operand == kK, p.inputs.k_bias, p.inputs.v_bias));
  }
  FOVEAL_INLINE static rules::View norm_of(const rules::Problem& p, Part part) {
    if (!T::kTransforms.norm || (part.operand == kV && !T::kTransforms.value_norm)) return {};
    const rules::View of_kv =
        rules::View::either(T::kTransforms.value_norm && part.operand == kV, p.v_norm, p.inputs.k_norm);
    return rules::View::either(part.operand == kQ, p.inputs.q_norm, of_kv);
  }
  FOVEAL_INLINE static int normed_channels(const rules::Problem& p, Part part) {
    return T::kTransforms.value_norm ? channels_of(p, part) : p.dim;
  }

  FOVEAL_INLINE void load_cos_sin(const rules::Problem& p, const rules::Sequence& s, int slice, int position,
                                  int token) {
    const auto row_of = [&](int pair) {
      const int row = rules::rope_row(T::kTransforms, p, s, position, token, pair);
      bad_position |= (T::kTransforms.own_positions || T::kTransforms.tree) && row < 0;
      return bad_position ? 0 : row;
    };
    if constexpr (T::kTransforms.cos_and_sin == Element::kNone) {
      load_from_table(p, s, slice * kPairs, row_of);
    } else {
      load_from_two_tensors(p, s, slice * kPairs, row_of);
    }
  }

  template <class RowOf>
  FOVEAL_INLINE void load_from_table(const rules::Problem& p, const rules::Sequence& s, int first, RowOf row_of) {
    const auto address_of = [&](int pair) {
      return reinterpret_cast<const char*>(rules::rope_cos_sin(T::kTransforms, p, s, row_of(pair)) + 2 * pair);
    };
    if (T::kTransforms.own_positions && p.rope.axes) {
      FOVEAL_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const auto turn = Channels<Element::kFloat32, 2>::load(address_of(first + i));
        cos_sin.words[2 * i] = turn.words[0];
        cos_sin.words[2 * i + 1] = turn.words[1];
      }
    } else {
      cos_sin = CosSin::load(address_of(first));
    }
    FOVEAL_UNROLL
    for (u32& word : cos_sin.words) word = bad_position ? rules::bits_of(kNan) : word;
  }

  template <class RowOf>
  FOVEAL_INLINE void load_from_two_tensors(const rules::Problem& p, const rules::Sequence& s, int first, RowOf row_of) {
    constexpr Element kType = T::kTransforms.cos_and_sin;
    constexpr int kBits = 8 * rules::bytes_of(kType);
    const auto entry = [&](const rules::View& entries, int row, int pair) {
      return rules::rope_entry(T::kTransforms, entries, s, row, pair);
    };
    if (T::kTransforms.own_positions && p.rope.axes) {
      FOVEAL_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const int row = row_of(first + i), word = i * kBits / 32, shift = i * kBits % 32;
        cos_sin.cos.words[word] |= Channels<kType, 1>::load(entry(p.rope_cos, row, first + i)).words[0] << shift;
        cos_sin.sin.words[word] |= Channels<kType, 1>::load(entry(p.rope_sin, row, first + i)).words[0] << shift;
      }
    } else {
      const int row = row_of(first);
      cos_sin.cos = Channels<kType, kPairs>::load(entry(p.rope_cos, row, first));
      cos_sin.sin = Channels<kType, kPairs>::load(entry(p.rope_sin, row, first));
    }
    FOVEAL_UNROLL
    for (u32& word : cos_sin.cos.words) word = bad_position ? ~0U : word;  // NaN in every type
  }

  FOVEAL_INLINE static void add_bias(Floats& x, const rules::Problem& p, Part part, const Input& input) {
    input.slice.unpack(x);
    if (!bias_of(p, part).data) return;
    Floats bias;
    input.bias.unpack(bias);
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) x[i] += bias[i];
  }

  FOVEAL_INLINE static float add_squares(float sum, const Floats& x, const rules::Problem& p, Part part) {
    const SlicePlace place = place_of(p, part);
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      if ((i < kPairs ? place.first : place.second) < normed_channels(p, part)) sum = ptx::fma(x[i], x[i], sum);
    }
    return sum;
  }

  // The order of the sum is fixed by the slices alone, and more lanes only add zeros to it.
  FOVEAL_INLINE void normalise(Floats& x, const rules::Problem& p, Part part, InputRow row, int row_lanes) const {
    const int slices = ceil_div(normed_channels(p, part), 2 * kPairs);
    float sum = slices <= 32 ? add_squares(0, x, p, part) : 0;
    if (slices > 32 && norm_of(p, part).data) {  // the warp holds only some of the row, and reads it all again
      FOVEAL_NO_UNROLL
      for (Part other{part.operand, ptx::lane()}; other.slice < slices; other.slice += 32) {
        Floats y;
        add_bias(y, p, other, load(p, other, row));
        sum = add_squares(sum, y, p, other);
      }
    }
    sum = sum_over_row(sum, row_lanes);
    if (!norm_of(p, part).data) return;
    weigh(x, rules::norm_factor<Math<T::kTransforms.element>>(p, sum, float(normed_channels(p, part))), weights);
  }

  FOVEAL_INLINE static float sum_over_row(float sum, int row_lanes) {
    FOVEAL_UNROLL
    for (int lanes = 1; lanes < 32; lanes *= 2) {
      if (lanes < row_lanes) sum += ptx::shfl_xor(sum, lanes);
    }
    return sum;
  }

  FOVEAL_INLINE static void weigh(Floats& x, float scale, const Weights& weights) {
    Floats weight;
    weights.unpack(weight);
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) x[i] = x[i] * scale * weight[i];
  }
};

}  // namespace foveal::cuda
