// Single elements of a tensor, and the arithmetic that rules ask for.
#pragma once

#include "cuda/device/ptx/math.cuh"
#include "rules/score.h"

namespace foveal::cuda {

using rules::Element;

// std::conditional_t, since kernels include no standard header.
template <bool kFirst, class First, class Second>
struct Selection {
  using Type = First;
};
template <class First, class Second>
struct Selection<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Select = typename Selection<kFirst, First, Second>::Type;

template <Element kType>
float load_element(const char* from) {
  if constexpr (kType == Element::kFloat32) {
    return *reinterpret_cast<const float*>(from);
  } else {
    return ptx::unpack<kType>(*reinterpret_cast<const u16*>(from)).x;
  }
}

template <Element kType>
void store_element(char* to, float x) {
  if constexpr (kType == Element::kFloat32) {
    *reinterpret_cast<float*>(to) = x;
  } else {
    *reinterpret_cast<u16*>(to) = static_cast<u16>(ptx::pack<kType>(x, 0));
  }
}

// The `Math` of rules, for results of type kType.
template <Element kType>
struct Math {
  static float fma(float a, float b, float c) { return ptx::fma(a, b, c); }
  static float max(float a, float b) { return ptx::fmax(a, b); }
  static float exp2(float x) { return ptx::ex2(x); }
  static float log2(float x) { return ptx::lg2(x); }
  static float reciprocal(float x) { return ptx::rcp(x); }
  static float rsqrt(float x) { return ptx::rsqrt(x); }

  static float load(Element element, const char* from) {
    return element == Element::kFloat32   ? load_element<Element::kFloat32>(from)
           : element == Element::kFloat16 ? load_element<Element::kFloat16>(from)
                                          : load_element<Element::kBFloat16>(from);
  }

  // The hardware's is as good as a logit that is rounded to 16 bits, and takes half the time of an exact one.
  static float tanh(float x) { return kType == Element::kFloat32 ? ptx::tanh(x) : ptx::tanh_approx(x); }
};

}  // namespace foveal::cuda
