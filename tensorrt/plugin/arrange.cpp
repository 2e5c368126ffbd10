#include "plugin/arrange.h"

#include "core/tensor_checks.h"
#include "reference/elements.h"

namespace foveal::cuda {

KernelSource source_of(const ArrangeVariant& variant) {
  return variant_source("arrange", "ArrangeVariant", {{"sums", variant.sums}});
}

}  // namespace foveal::cuda

namespace foveal::trt {
namespace {

using cuda::ArrangeOperand;
using cuda::ArrangeParams;
using rules::Element;

struct HostFloats {
  static Tensor number_at(Element element, const char* data) {
    const DType half = element == Element::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
    return contiguous(data, element == Element::kFloat32 ? DType::kFloat32 : half, {1});
  }
  static float load(Element element, const char* from) { return float(reference::load(number_at(element, from), {})); }
  static void store(Element element, char* to, float x) { reference::store(number_at(element, to), {}, x); }
};

// Rows that are contiguous and aligned go 16 bytes at a time.
ArrangeParams widened(ArrangeParams p) {
  constexpr int kWide = 16;
  const auto suits = [&](const ArrangeOperand& x) {
    const auto address = reinterpret_cast<i64>(x.data);
    return !x.data || (x.strides[3] == p.bytes && (address | x.strides[0] | x.strides[1] | x.strides[2]) % kWide == 0);
  };
  if (p.bytes == 0 || p.shape[3] * p.bytes % kWide != 0 || !suits(p.to) || !suits(p.from)) return p;
  p.shape[3] = p.shape[3] * p.bytes / kWide;
  p.to.strides[3] = p.from.strides[3] = p.bytes = kWide;
  return p;
}

void sum_up_on_host(const ArrangeParams& p) {
  u32 sum = 0;
  for (i64 i = 0; i < p.shape[3]; ++i) {
    if (i > 0) sum += *reinterpret_cast<const u32*>(p.from.at({0, 0, 0, i - 1}));
    *reinterpret_cast<u32*>(p.to.at({0, 0, 0, i})) = sum;
  }
}

}  // namespace

ArrangeOperand operand_of(const Tensor& tensor) {
  ArrangeOperand operand{.data = static_cast<char*>(tensor.data),
                         .strides = {},
                         .element = tensor.dtype == DType::kFloat32    ? Element::kFloat32
                                    : tensor.dtype == DType::kFloat16  ? Element::kFloat16
                                    : tensor.dtype == DType::kBFloat16 ? Element::kBFloat16
                                                                       : Element::kNone};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const i64 stride = tensor.shape[axis] == 1 ? 0 : tensor.strides[axis];
    operand.strides[4 - tensor.rank + axis] = stride * core::bytes_of(tensor.dtype);
  }
  return operand;
}

ArrangeParams plain_copy(const Tensor& to, const Tensor& from) {
  ArrangeParams params{};
  for (int axis = 0; axis < 4; ++axis) params.shape[axis] = core::size_of(to, axis - 4);
  params.to = operand_of(to);
  params.from = operand_of(from);
  params.bytes = core::bytes_of(to.dtype);
  return params;
}

void arrange(const cuda::ArrangeVariant& variant, const ArrangeParams& given, cuda::Gpu* gpu, void* stream) {
  const ArrangeParams params = variant.sums ? given : widened(given);
  if (params.count() == 0) return;
  if (!gpu) {
    if (variant.sums) return sum_up_on_host(params);
    for (i64 flat = 0; flat < params.count(); ++flat) cuda::arrange_element<HostFloats>(params, flat);
    return;
  }
  constexpr i64 kMostCtas = 1 << 16;
  const auto ctas = static_cast<u32>(min(ceil_div<i64>(params.count(), cuda::kArrangeThreads), kMostCtas));
  const cuda::Launch launch{.grid = {variant.sums ? 1 : ctas, 1, 1},
                            .threads = variant.sums ? 32 : cuda::kArrangeThreads};
  gpu->launch(cuda::kernel_of(*gpu, variant), launch, &params, stream);
}

}  // namespace foveal::trt
