// The conversions of each rules::CacheFormat. A kernel reads and writes a cache only through its `Cache` type.
#pragma once

#include "cuda/device/channels.cuh"
#include "cuda/device/fragment.cuh"

namespace foveal::cuda {

constexpr u32 in_both_halves(u32 half) { return half * 0x10001; }

// Each byte becomes the low byte of a number whose last place is 1, and that number's base is then subtracted. float16
// has room for a value plus 128. bfloat16 has seven bits, so the sign bit, which counts -128, joins what is subtracted.
template <Element kTo>
FOVEAL_INLINE uint2 upcast_int8(u32 four) {
  const auto pair = [](u32 low_bytes) {
    const auto with = [&](u32 bits, u32 base) {
      return ptx::lop3_and_xor(low_bytes, in_both_halves(bits), in_both_halves(base));
    };
    if constexpr (kTo == Element::kFloat16) {
      constexpr u32 kOne = in_both_halves(0x3c00), kMinus1152 = in_both_halves(0xe480);
      return ptx::fma_x2<kTo>(with(0xff, 0x6480), kOne, kMinus1152);
    } else {
      constexpr u32 kOne = in_both_halves(0x3f80);
      return ptx::fma_x2<kTo>(with(0x7f, 0x4300), kOne, with(0x80, 0xc300));
    }
  };
  return {pair(four), pair(four >> 8)};
}

// The codes are the high bytes. Moved down a bit, they are float16 numbers 256 times too small, subnormals included.
// Only a NaN's seven ones carry into the top bit of the exponent.
FOVEAL_INLINE u32 pair_of_e4m3(u32 codes) {
  constexpr u32 k256 = in_both_halves(0x5c00), kSigns = in_both_halves(0x8000);
  const u32 size = codes >> 1 & in_both_halves(0x3f80);
  const u32 nan = (size + in_both_halves(0x80)) & in_both_halves(0x4000);
  return ptx::fma_x2<Element::kFloat16>((codes & kSigns) | size | nan, k256, kSigns);
}

// No instruction leads from 8 bits to bfloat16, which is the top half of a float.
FOVEAL_INLINE u32 tops_of(float low, float high) { return ptx::prmt(ptx::as_bits(low), ptx::as_bits(high), 0x7632); }

// Four 8-bit values as two 16-bit pairs, exactly and with no exchange between lanes: x has bytes 0 and 2, and y bytes 1
// and 3.
template <Element kCode, Element kTo>
FOVEAL_INLINE uint2 upcast(u32 four) {
  if constexpr (kCode == Element::kInt8) {
    return upcast_int8<kTo>(four);
  } else if constexpr (kCode == Element::kE5M2 && kTo == Element::kFloat16) {  // whose high byte it is
    return {four << 8 & in_both_halves(0xff00), four & in_both_halves(0xff00)};
  } else if constexpr (kTo == Element::kFloat16) {
    if (ptx::converts_e4m3()) return ptx::unpack_e4m3(ptx::prmt(four, 0, 0x3120));
    return {pair_of_e4m3(four << 8), pair_of_e4m3(four)};
  } else {
    const bool in_order = kCode == Element::kE4M3 && ptx::converts_e4m3();
    const uint2 halves = in_order ? ptx::unpack_e4m3(four) : upcast<kCode, Element::kFloat16>(four);
    const float2 a = ptx::unpack<Element::kFloat16>(halves.x), b = ptx::unpack<Element::kFloat16>(halves.y);
    return in_order ? uint2{tops_of(a.x, b.x), tops_of(a.y, b.y)} : uint2{tops_of(a.x, a.y), tops_of(b.x, b.y)};
  }
}

// The same, with bytes 0 and 1 in x.
template <Element kCode, Element kTo>
FOVEAL_INLINE uint2 upcast_in_order(u32 four) {
  if (kCode == Element::kE4M3 && ptx::converts_e4m3()) {
    const uint2 halves = ptx::unpack_e4m3(four);
    const auto pair = [](u32 half) {
      const float2 x = ptx::unpack<Element::kFloat16>(half);
      return kTo == Element::kFloat16 ? half : tops_of(x.x, x.y);
    };
    return {pair(halves.x), pair(halves.y)};
  }
  return upcast<kCode, kTo>(ptx::prmt(four, 0, 0x3120));
}

// An E2M1 code's three bits of size, laid across the end of an exponent, are a tiny number of the same proportions:
// 2^-14 or 2^-126 times the code. Scales make up for all of that but this shortfall, which they could not hold.
constexpr float kNvfp4Shortfall = 0x1p8F;

template <Element kTo>
FOVEAL_INLINE u32 multiply_pairs(u32 a, u32 b) {
  return ptx::fma_x2<kTo>(a, b, in_both_halves(0x8000));
}

// Four E4M3 scales for upcast_e2m1, in the order of upcast.
template <Element kTo>
FOVEAL_INLINE uint2 upcast_block_scales(u32 four) {
  constexpr u32 kBoost = in_both_halves(kTo == Element::kFloat16 ? (15 + 6) << 10 : (127 + 118) << 7);
  const uint2 scales = upcast<Element::kE4M3, kTo>(four);
  return {multiply_pairs<kTo>(scales.x, kBoost), multiply_pairs<kTo>(scales.y, kBoost)};
}

// Pair i has codes i and i + 4, times the pair of `scales`.
template <Element kTo>
FOVEAL_INLINE uint4 upcast_e2m1(u32 eight, u32 scales) {
  const auto scaled = [&](u32 bits) {
    return multiply_pairs<kTo>(bits & in_both_halves(kTo == Element::kFloat16 ? 0x8e00 : 0x81c0), scales);
  };
  if constexpr (kTo == Element::kFloat16) {  // each byte first becomes the high byte of a number
    constexpr u32 kSigns = 0x80808080;
    const u32 even = (eight << 4 & kSigns) | (eight << 1 & ~kSigns), odd = (eight & kSigns) | (eight >> 3 & ~kSigns);
    return {scaled(even << 8), scaled(odd << 8), scaled(even), scaled(odd)};
  } else {  // one product moves a code to both the sign and the size
    const auto of = [&](u32 word, int shift) {
      return scaled((word & in_both_halves(15 << shift)) * (0x1040 >> shift));
    };
    return {of(eight, 0), of(eight, 4), of(eight >> 8, 0), of(eight >> 8, 4)};
  }
}

// Turns two pairs of channels (0, 1) and (2, 3) into (0, 2) and (1, 3), and back.
FOVEAL_INLINE uint2 interleave(u32 first, u32 second) {
  return {ptx::prmt(first, second, 0x5410), ptx::prmt(first, second, 0x7632)};
}

// The cache holds q's own type.
template <Element kType>
struct NativeCache {
  static constexpr Element kStored = kType;
  static constexpr bool kQuantized = false;

  FOVEAL_INLINE static float scale(const rules::Problem&, int /*kv_head*/, rules::Kv) { return 1; }
  FOVEAL_INLINE static bool is_valid(float /*scale*/) { return true; }

  template <class RowSlice>
  FOVEAL_INLINE static RowSlice encode(const RowSlice& slice, float /*scale*/) {
    return slice;
  }
};

// E4M3, E5M2 or INT8, with a scale for each head. A kernel may leave that scale to the score and the output.
template <Element kValue, Element kType>
struct PerHeadScaledCache {
  static constexpr Element kStored = kValue;
  static constexpr bool kQuantized = true;

  FOVEAL_INLINE static float scale(const rules::Problem& p, int kv_head, rules::Kv kv) {
    return rules::stored_scale(p, kv_head, kv);
  }
  FOVEAL_INLINE static bool is_valid(float scale) { return rules::is_stored_scale(scale); }

  template <class RowSlice>
  FOVEAL_INLINE static auto encode(const RowSlice& slice, float scale) {
    typename RowSlice::Floats x;
    decode(slice, rules::exact_reciprocal<Math<kType>>(scale), x);
    return RowSlice::template As<kStored>::pack(x);
  }

  // `stored` is a Slice or Channels.
  template <class Stored, int kCount>
  FOVEAL_INLINE static void decode(const Stored& stored, float scale, float (&x)[kCount]) {
    stored.unpack(x);
    FOVEAL_UNROLL
    for (float& value : x) value = ptx::mul_rn(value, scale);
  }

  // To an MMA's operands, without the scale.
  FOVEAL_INLINE static uint2 to_operands(u32 four) { return upcast<kStored, kType>(four); }
};

// A format of rules/block_format.h. Prefill converts its rows in shared memory, and treats those rows as a native
// cache.
template <Element kBlocks, Element kType>
struct BlockScaledCache : NativeCache<kType> {
  using Format = Select<kBlocks == Element::kNvfp4, rules::Nvfp4Format,
                        Select<kBlocks == Element::kRecord656, rules::Record656Format, rules::Record584Format>>;
  static constexpr int kScaleBytes =
      Format::kCodedChannels / Format::kBlock * int{sizeof(typename Format::Scale)};  // of a record
  using RunChannels = Channels<kType, rules::kRunChannels>;

  FOVEAL_INLINE static float scale(const rules::Problem& p, int kv_head, rules::Kv kv) {
    return rules::stored_scale(p, kv_head, kv);
  }
  FOVEAL_INLINE static bool is_valid(float scale) { return rules::is_stored_scale(scale); }

  // Four 8-bit codes times their block's scale, in order.
  FOVEAL_INLINE static uint2 upcast_scaled(u32 four, float scale) {
    const uint2 halves = upcast_in_order<Format::kCode, Element::kFloat16>(four);
    const float2 a = ptx::unpack<Element::kFloat16>(halves.x), b = ptx::unpack<Element::kFloat16>(halves.y);
    return {ptx::pack<kType>(a.x * scale, a.y * scale), ptx::pack<kType>(b.x * scale, b.y * scale)};
  }

  // Where a block has several runs, all lanes call this. Such a format has one head, so its runs lie on aligned lanes.
  FOVEAL_INLINE static rules::Run<Format> encode_run(const char* from, int channel, float scale) {
    const float factor = rules::exact_reciprocal<Math<kType>>(scale);
    float y[rules::kRunChannels], largest = 0;
    RunChannels::load(from).unpack(y);
    FOVEAL_UNROLL
    for (float& value : y) largest = rules::larger_magnitude(largest, value = ptx::mul_rn(value, factor));
    largest = reduce_lanes<1, Format::kBlock / rules::kRunChannels>(
        largest, [](float a, float b) { return rules::larger_magnitude(a, b); });
    return rules::Run<Format>::encode(channel, y, largest);
  }

  FOVEAL_INLINE static void decode(const rules::Run<Format>& run, float scale, float (&x)[rules::kRunChannels]) {
    const auto word = [&](int i) { return u32(run.words[i / 2] >> i % 2 * 32); };
    const float block_scale = Format::value_of(run.scale);
    FOVEAL_UNROLL
    for (int i = 0; i < rules::kRunChannels; ++i) {
      if constexpr (Format::kCode == Element::kNvfp4) {
        // At the top of a float16's fraction, an E2M1 code is 2^14 times too small. Two codes convert at once.
        const u32 codes = word(i / 8) >> i % 4 * 4;
        const float2 pair =
            ptx::unpack<Element::kFloat16>((codes & in_both_halves(7)) << 9 | (codes & in_both_halves(8)) << 12);
        x[i] = ptx::mul_rn((i % 8 < 4 ? pair.x : pair.y) * (0x1p14F * block_scale), scale);
      } else {
        const float2 tail = ptx::unpack<Element::kBFloat16>(word(i / 2));
        x[i] = run.is_tail ? (i % 2 ? tail.y : tail.x) : unpack_code<Format::kCode>(word(i / 4), i % 4) * block_scale;
      }
    }
  }
};

template <class T>
using Cache =
    Select<rules::CacheFormat::of(T::kFeatures).has_blocks(),
           BlockScaledCache<T::kFeatures.stored, T::kFeatures.element>,
           Select<rules::CacheFormat::of(T::kFeatures).quantized(),
                  PerHeadScaledCache<T::kFeatures.stored, T::kFeatures.element>, NativeCache<T::kFeatures.element>>>;

}  // namespace foveal::cuda
