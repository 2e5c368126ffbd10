#include "plugin/launcher.h"

#include "plugin/errors.h"

namespace foveal::trt {
namespace {

constexpr std::size_t kScratchAlignment = 256;

// An engine may run on another GPU than it was built on, and is never asked again. So its workspace covers the largest
// Hopper, and any other GPU of up to 256 SMs, among which those without FP8 keep wider operands.
constexpr GpuSpec kLargestGpus[] = {{.arch = 90, .sms = 144}, {.arch = 80, .sms = 256}};

constexpr std::string_view kKernelSource =
#include "kernels.inc"
    ;

// The tensor's axes are the last of four, and those before them have size 1.
std::int64_t size_of(const Tensor& tensor, int axis) {
  return axis < 4 - tensor.rank ? 1 : tensor.shape[axis - (4 - tensor.rank)];
}

// Axes of size 1 broadcast.
Strided strided(const Tensor& tensor) {
  Strided operand{.data = static_cast<char*>(tensor.data), .strides = {}};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const i64 stride = tensor.shape[axis] == 1 ? 0 : tensor.strides[axis];
    operand.strides[4 - tensor.rank + axis] = stride * bytes_of(tensor.dtype);
  }
  return operand;
}

Copy copy_of(const Tensor& to, const Tensor& from) {
  Copy copy{};
  for (int axis = 0; axis < 4; ++axis) {
    copy.shape[axis] = size_of(to, axis);
    if (size_of(from, axis) == 1 || size_of(from, axis) == size_of(to, axis)) continue;
    refuse("an input has shape ", shape_text(from), "; it must broadcast to ", shape_text(to));
  }
  copy.to = strided(to);
  copy.from = strided(from);
  copy.bytes = bytes_of(to.dtype);
  return copy;
}

// Rows that are contiguous and aligned go 16 bytes at a time.
Copy vectorized(Copy copy) {
  constexpr int kVector = 16;
  const auto suits = [&](const Strided& x) {
    const i64 offsets = reinterpret_cast<i64>(x.data) | x.strides[0] | x.strides[1] | x.strides[2];
    return !x.data || (x.strides[3] == copy.bytes && offsets % kVector == 0);
  };
  const bool adds = !copy.rows.data && (copy.addend != 0 || copy.step != 0);
  if (adds || copy.shape[3] * copy.bytes % kVector != 0 || !suits(copy.to) || !suits(copy.from)) return copy;
  copy.shape[3] = copy.shape[3] * copy.bytes / kVector;
  copy.to.strides[3] = copy.from.strides[3] = copy.bytes = kVector;
  return copy;
}

}  // namespace

ForEachKernel kernel_named(std::string_view functor) { return {kKernelSource, join("foveal::trt::", functor)}; }

Launcher Launcher::for_sizing(Device device, Backend backend, std::size_t& most_bytes) {
  Launcher launcher = Launcher(device, {.backend = backend}).dry_run();
  launcher.most_bytes_ = &most_bytes;
  return launcher;
}

Launcher Launcher::dry_run() const {
  Launcher launcher = *this;
  launcher.launches_ = false;
  return launcher;
}

Tensor Launcher::scratch(DType dtype, Axes shape) {
  Tensor tensor = contiguous(nullptr, dtype, shape, device_);
  const std::size_t first = taken_bytes_;
  taken_bytes_ += round_up<std::size_t>(tensor.shape[0] * tensor.strides[0] * bytes_of(dtype), kScratchAlignment);
  if (is_sizing()) {
    *most_bytes_ = max(*most_bytes_, taken_bytes_);
    return tensor;
  }
  if (taken_bytes_ > context_.workspace_size) {
    if (!launches_) return tensor;  // `fits` will say no
    refuse("the workspace has ", context_.workspace_size, " bytes, but these shapes need at least ", taken_bytes_);
  }
  tensor.data = static_cast<char*>(context_.workspace) + first;
  return tensor;
}

void Launcher::attend(const Tensors& tensors, const KVCache* cache, const Options& options) const {
  if (is_sizing()) {
    const bool on_cpu = device_.kind == Device::Kind::kCpu && context_.backend == Backend::kAuto;
    for (const GpuSpec& gpu : kLargestGpus) {
      const Context context{.gpu = on_cpu ? std::nullopt : std::optional(gpu)};
      const std::size_t bytes =
          cache ? workspace_bound(tensors, *cache, options, context) : workspace_bound(tensors, options, context);
      *most_bytes_ = max(*most_bytes_, taken_bytes_ + bytes);
    }
  }
  if (!launches_) return;
  Context rest = context_;
  rest.workspace = static_cast<char*>(rest.workspace) + taken_bytes_;
  rest.workspace_size -= taken_bytes_;
  return cache ? cached_attention(tensors, *cache, options, rest) : attention(tensors, options, rest);
}

bool Launcher::fits(const Tensors& tensors, const KVCache* cache, const Options& options) const {
  const std::size_t bytes =
      cache ? workspace_bytes(tensors, *cache, options, context_) : workspace_bytes(tensors, options, context_);
  return is_sizing() || taken_bytes_ + bytes <= context_.workspace_size;
}

void Launcher::merge(std::span<const Partial> parts, const Partial& result) const {
  if (launches_) foveal::merge(parts, result, context_);
}

void Launcher::copy(const Tensor& to, const Tensor& from, int addend, int step) const {
  if (is_sizing()) return;
  Copy copy = copy_of(to, from);
  copy.addend = addend;
  copy.step = step;
  copy = vectorized(copy);
  for_each(copy.count(), copy);
}

void Launcher::copy_rows(const Tensor& to, const Tensor& from, const Rows& rows) const {
  const Tensor& at = rows.at;
  Copy copy = copy_of(to, from);
  copy.row_count = to.shape[1];
  copy.shape[0] = at.shape[0];
  copy.shape[1] = at.shape[1];
  copy.rows = {static_cast<char*>(at.data), {at.strides[0] * 4, at.strides[1] * 4, 0, 0}};
  copy.addend = rows.addend;
  copy.step = rows.step;
  copy = vectorized(copy);
  for_each(copy.count(), copy);
}

void Launcher::copy_unless_same(const Buffer& to, const Buffer& from) const {
  if (is_sizing() || to.data == from.data || from.bytes() == 0) return;
  if (to.bytes() != from.bytes())
    refuse(to.name, " has ", to.bytes(), " bytes, but ", from.name, " has ", from.bytes());
  copy(to.view({to.elements()}), from.view({from.elements()}));
}

}  // namespace foveal::trt
