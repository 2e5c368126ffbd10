// A validated tensor, in each of the forms that a Problem holds.
#pragma once

#include "core/backend.h"
#include "core/validate/tensor_checks.h"

namespace foveal::core {

inline rules::Element element_of(DType dtype) {
  using enum rules::Element;
  constexpr std::array kInOrderOfDType{kFloat16, kBFloat16, kFloat32, kNone, kNone, kBool,
                                       kE4M3,    kInt8,     kNvfp4,   kNone, kE5M2};
  return kInOrderOfDType.at(std::size_t(dtype));
}

// The stride of a negative axis, in elements. It is 0 if the axis has size 1 or is missing.
inline i64 stride_of(const Tensor& tensor, int axis) {
  return size_of(tensor, axis) > 1 ? tensor.strides[tensor.rank + axis] : 0;
}

// In a Problem null means absent. A call that only plans may give a tensor with null data, so that gets a placeholder.
inline char* address_if_given(const Tensor& tensor) {
  alignas(256) static char placeholder;
  return !tensor ? nullptr : tensor.data != nullptr ? static_cast<char*>(tensor.data) : &placeholder;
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

// The last axes are [B, S], or [T] if packed. M-RoPE's axis A may come before them.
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

// lower/options.cpp. The tensors and the cache must have been lowered.
void lower_options(const Call& call, rules::Problem& problem);

}  // namespace foveal::core
