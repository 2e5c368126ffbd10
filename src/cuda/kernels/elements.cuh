// Single elements of a tensor, and the arithmetic that rules ask for.
#pragma once

#include "cuda/kernels/ptx/math.cuh"
#include "rules/score.h"

namespace foveal::cuda {

using rules::Element;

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
  static float exp2(float x) { return ptx::exp2(x); }
  static float log2(float x) { return ptx::log2(x); }
  static float rsqrt(float x) { return ptx::rsqrt(x); }

  static float load(Element element, const char* from) {
    return element == Element::kFloat32   ? load_element<Element::kFloat32>(from)
           : element == Element::kFloat16 ? load_element<Element::kFloat16>(from)
                                          : load_element<Element::kBFloat16>(from);
  }

  // A cap of 50 would magnify the hardware's error of 2^-11 to 2% of a weight. The quotient is good to 2^-22.
  static float tanh(float x) {
    if constexpr (kType == Element::kFloat32) return ptx::tanh(x);
    return ptx::fma(ptx::reciprocal(ptx::exp2(x * (2 * kLog2E)) + 1), -2, 1);
  }
};

}  // namespace foveal::cuda
