// A validated tensor, in each of the forms that a Problem holds.
#pragma once

#include "core/validate/tensor_checks.h"
#include "rules/problem.h"

namespace foveal::core {

inline rules::Element element_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return rules::Element::kFloat16;
    case DType::kBFloat16:
      return rules::Element::kBFloat16;
    case DType::kFloat32:
      return rules::Element::kFloat32;
    case DType::kBool:
      return rules::Element::kBool;
    case DType::kFloat8E4M3:
      return rules::Element::kE4M3;
    case DType::kInt8:
      return rules::Element::kInt8;
    case DType::kFloat4E2M1x2:
      return rules::Element::kNvfp4;
    default:
      return rules::Element::kNone;
  }
}

// Along a negative axis, in elements.
inline i64 stride_of(const Tensor& tensor, int axis) {
  return size_of(tensor, axis) > 1 ? tensor.strides[tensor.rank + axis] : 0;
}

// In a Problem null means absent, but a tensor that is only planned with may be given and yet have no memory.
inline char* address_if_given(const Tensor& tensor) {
  alignas(256) static char stand_in;
  return !tensor ? nullptr : tensor.data != nullptr ? static_cast<char*>(tensor.data) : &stand_in;
}

// Takes the tensor's negative axis for each of the view's. kNoAxis is one that every tensor lacks.
constexpr int kNoAxis = -Tensor::kMaxRank - 1;
inline rules::View view_of(const Tensor& tensor, int batch, int token, int head, int channel) {
  if (!tensor) return {};
  const i64 bytes = bytes_of(tensor.dtype);
  return {address_if_given(tensor), stride_of(tensor, batch) * bytes, stride_of(tensor, token) * bytes,
          stride_of(tensor, head) * bytes, stride_of(tensor, channel) * bytes};
}

inline rules::View lse_view(const Tensor& lse) { return view_of(lse, -3, -1, -2, kNoAxis); }

inline rules::View optional_tokens_view(const Tensor& tensor) {
  rules::View view = view_of(tensor, -4, kTokenAxis, kHeadAxis, kChannelAxis);
  if (tensor && size_of(tensor, kChannelAxis) == 1) view.channel = bytes_of(tensor.dtype);
  return view;
}

inline rules::View tokens_view(const Tensor& tensor) {
  rules::View view = optional_tokens_view(tensor);
  view.data = static_cast<char*>(tensor.data);
  return view;
}

inline rules::Indices indices_of(const Tensor& tensor) {
  return {reinterpret_cast<const int*>(address_if_given(tensor)), stride_of(tensor, -1)};
}

// The last axes are [B, S], or [T] if packed. One more may stand before them.
inline rules::TokenIndices token_indices_of(const Tensor& tensor, bool packed) {
  return {indices_of(tensor).data, packed ? 0 : stride_of(tensor, -2), stride_of(tensor, -1),
          stride_of(tensor, packed ? -2 : -3)};
}

inline rules::View scores_view(const Tensor& mask) { return view_of(mask, -4, -2, -3, -1); }
inline rules::View heads_view(const Tensor& tensor) {
  return view_of(tensor, kNoAxis, kNoAxis, kHeadAxis, kChannelAxis);
}
inline rules::View per_head_view(const Tensor& tensor) { return view_of(tensor, -2, kNoAxis, -1, kNoAxis); }

// An empty mask limits every sequence to no scores, and kernels must not read it.
inline bool has_entries(const Tensor& mask) { return mask && !is_empty(mask); }

}  // namespace foveal::core
