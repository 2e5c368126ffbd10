#include "plugin/run.h"

#include <cstring>

#include "core/errors.h"
#include "core/lower.h"
#include "cuda/workspace_bound.h"
#include "plugin/arrange.h"
#include "plugin/memory.h"

namespace foveal::trt {
namespace {

using core::refuse;
using core::shape_of;

constexpr std::size_t kScratchAlignment = 256;

// An engine may run on another GPU than it was built on, and is never asked again. So this covers the largest Hopper,
// and any other GPU of up to 256 SMs, among which those without FP8 keep wider operands.
std::size_t workspace_bound(const core::Call& call, Device device, Backend backend) {
  static const cuda::GpuInfo hopper{.name = "", .arch = 90, .sms = 144}, other{.name = "", .arch = 80, .sms = 256};
  const core::Sizes sizes = core::validate(call, backend, core::Purpose::kPlan);
  const bool emulated = backend == Backend::kCudaPortable || backend == Backend::kCudaHopper;
  if ((device.kind == Device::Kind::kCpu && !emulated) || core::is_empty(call.tensors.out)) return 0;
  const rules::Problem problem = core::lower(call, sizes);
  return max(cuda::workspace_bound(problem, cuda::Target::of(hopper)),
             cuda::workspace_bound(problem, cuda::Target::of(other)));
}

void check_broadcast(const Tensor& to, const Tensor& from) {
  for (int axis = -Tensor::kMaxRank; axis < 0; ++axis) {
    if (core::size_of(from, axis) == 1 || core::size_of(from, axis) == core::size_of(to, axis)) continue;
    refuse("an input has shape ", shape_of(from), "; it must broadcast to ", shape_of(to));
  }
}

}  // namespace

Run Run::rehearsal(Device device, Backend backend, std::size_t& most_bytes) {
  Run run = Run(device, {.backend = backend}).dry();
  run.most_bytes_ = &most_bytes;
  return run;
}

Run Run::dry() const {
  Run run = *this;
  run.writes_ = false;
  return run;
}

cuda::Gpu* Run::gpu() const {
  return device_.kind == Device::Kind::kCuda ? &cuda::open_gpu(device_, context_.state, stream()) : nullptr;
}

Tensor Run::scratch(DType dtype, Axes shape) {
  Tensor tensor = contiguous(nullptr, dtype, shape, device_);
  const std::size_t first = taken_bytes_;
  taken_bytes_ += round_up<std::size_t>(tensor.shape[0] * tensor.strides[0] * core::bytes_of(dtype), kScratchAlignment);
  if (rehearses()) {
    *most_bytes_ = max(*most_bytes_, taken_bytes_);
    return tensor;
  }
  if (taken_bytes_ > context_.workspace_size) {
    if (!writes_) return tensor;  // `fits` will say no
    refuse("the workspace has ", context_.workspace_size, " bytes, but these shapes need at least ", taken_bytes_);
  }
  tensor.data = static_cast<char*>(context_.workspace) + first;
  return tensor;
}

void Run::attend(const Tensors& tensors, const Options& options) { attend(tensors, nullptr, options); }

void Run::attend(const Tensors& tensors, const KVCache& cache, const Options& options) {
  attend(tensors, &cache, options);
}

void Run::attend(const Tensors& tensors, const KVCache* cache, const Options& options) {
  if (rehearses()) {
    *most_bytes_ =
        max(*most_bytes_, taken_bytes_ + workspace_bound({tensors, cache, options}, device_, context_.backend));
    return;
  }
  if (!writes_) {
    core::validate({tensors, cache, options}, context_.backend, core::Purpose::kRun);
    return;
  }
  Context rest = context_;
  rest.workspace = static_cast<char*>(rest.workspace) + taken_bytes_;
  rest.workspace_size -= taken_bytes_;
  return cache ? cached_attention(tensors, *cache, options, rest) : attention(tensors, options, rest);
}

bool Run::fits(const Tensors& tensors, const KVCache* cache, const Options& options) const {
  const std::size_t bytes =
      cache ? workspace_bytes(tensors, *cache, options, context_) : workspace_bytes(tensors, options, context_);
  return rehearses() || taken_bytes_ + bytes <= context_.workspace_size;
}

void Run::merge(std::span<const Partial> parts, const Partial& result) {
  if (writes_) foveal::merge(parts, result, context_);
}

void Run::copy(const Tensor& to, const Tensor& from, int addend, int step) {
  if (rehearses()) return;
  check_broadcast(to, from);
  cuda::ArrangeParams params = plain_copy(to, from);
  if (addend != 0 || step != 0 || (from && from.dtype != to.dtype)) {
    const auto suits = [&](DType dtype) {
      return dtype == DType::kInt32 || (core::kFloats.contains(dtype) && to.dtype != DType::kInt32);
    };
    if (!suits(to.dtype) || (from && !suits(from.dtype))) refuse<TypeError>(from.dtype, " cannot become ", to.dtype);
    params.bytes = 0;
    params.addend = addend;
    params.step = step;
  }
  if (writes_) arrange({.sums = false}, params, gpu(), stream());
}

void Run::copy_rows(const Tensor& to, const Tensor& from, const Rows& rows) {
  if (!writes_) return;
  const Tensor& at = rows.at;
  cuda::ArrangeParams params = plain_copy(to, from);
  params.row_count = to.shape[1];
  params.shape[0] = at.shape[0];
  params.shape[1] = at.shape[1];
  params.rows = {static_cast<char*>(at.data), {at.strides[0] * 4, at.strides[1] * 4, 0, 0}, rules::Element::kNone};
  params.addend = rows.addend;
  params.step = rows.step;
  arrange({.sums = false}, params, gpu(), stream());
}

void Run::running_sums(const Tensor& to, const Tensor& from) {
  if (rehearses()) return;
  if (from.rank != 1 || from.shape[0] != to.shape[0] - 1) {
    refuse("lengths have shape ", shape_of(from), "; they must be [", to.shape[0] - 1, "]");
  }
  if (writes_) arrange({.sums = true}, plain_copy(to, from), gpu(), stream());
}

void Run::copy_unless_same(const Buffer& to, const Buffer& from) {
  if (rehearses() || to.data == from.data || from.bytes() == 0) return;
  if (to.bytes() != from.bytes())
    refuse(to.name, " has ", to.bytes(), " bytes, but ", from.name, " has ", from.bytes());
  if (!writes_) return;
  if (device_.kind == Device::Kind::kCuda) return copy_on_stream(to.data, from.data, to.bytes(), stream());
  std::memcpy(to.data, from.data, to.bytes());
}

}  // namespace foveal::trt
