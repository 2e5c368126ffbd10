#include "core/validate/tensor_checks.h"

#include <algorithm>
#include <string>
#include <vector>

#include "core/errors.h"

namespace foveal::core {
namespace {

struct Expected {
  std::span<const Axis> shape;
};

std::ostream& operator<<(std::ostream& out, Expected expected) {
  const char* separator = "[";
  for (const Axis& axis : expected.shape) {
    out << separator << axis.name;
    if (axis.size != Axis::kAnySize) out << " = " << axis.size;
    if (axis.or_one && axis.size != 1) out << " or 1";
    separator = ", ";
  }
  return out << ']';
}

std::string list_of(DTypes dtypes) {
  std::vector<DType> members;
  for (const DType dtype :
       {DType::kBool, DType::kInt32, DType::kInt64, DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64,
        DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kInt8, DType::kFloat4E2M1x2, DType::kUInt8}) {
    if (dtypes.contains(dtype)) members.push_back(dtype);
  }
  std::string text = join(members.front());
  for (std::size_t i = 1; i < members.size(); ++i) text += join(i + 1 < members.size() ? ", " : " or ", members[i]);
  return text;
}

void check_rank(const char* name, const Tensor& tensor, std::span<const Axis> shape) {
  if (!tensor) refuse(name, " is missing; it must be a tensor of shape ", Expected{shape});
  if (tensor.rank < 0 || tensor.rank > Tensor::kMaxRank) {
    refuse(name, " has rank ", tensor.rank, "; it must have shape ", Expected{shape});
  }
}

bool fits(std::int64_t size, Axis axis) {
  return axis.size == Axis::kAnySize ? size >= 0 : size == axis.size || (axis.or_one && size == 1);
}

}  // namespace

TensorChecks::TensorChecks(const char* first_name, Device device, Backend backend, Purpose purpose)
    : first_name_(first_name), device_(device), takes_float64_(backend == Backend::kReference), purpose_(purpose) {
  check_enumerator("the kind of a device", device.kind, Device::Kind::kCuda, "kCpu or kCuda");
  if (device.index < 0) refuse(first_name, " is on ", device, "; the index of a device must be at least 0");
}

void TensorChecks::check(const char* name, const Tensor& tensor, DTypes dtypes, std::span<const Axis> shape) const {
  check_rank(name, tensor, shape);
  check_dtype(name, tensor, dtypes);
  bool matches = tensor.rank == int(shape.size());
  for (int axis = 0; matches && axis < tensor.rank; ++axis) matches = fits(tensor.shape[axis], shape[axis]);
  if (!matches) refuse(name, " has shape ", shape_of(tensor), "; it must be ", Expected{shape});
  check_memory(name, tensor);
}

void TensorChecks::check_broadcast(const char* name, const Tensor& tensor, DTypes dtypes,
                                   std::span<const Axis> shape) const {
  check_rank(name, tensor, shape);
  check_dtype(name, tensor, dtypes);
  bool matches = tensor.rank <= int(shape.size());
  for (int axis = -tensor.rank; matches && axis < 0; ++axis) {
    matches = size_of(tensor, axis) == 1 || fits(size_of(tensor, axis), shape.end()[axis]);
  }
  if (!matches) refuse(name, " has shape ", shape_of(tensor), "; it must broadcast to ", Expected{shape});
  check_memory(name, tensor);
}

void TensorChecks::check_dtype(const char* name, const Tensor& tensor, DTypes dtypes) const {
  const bool float64 = tensor.dtype == DType::kFloat64;
  if (dtypes.contains(tensor.dtype) && (takes_float64_ || !float64)) return;
  if (dtypes.contains(tensor.dtype)) {
    refuse<TypeError>(name, " has dtype float64, which only the reference backend takes; convert it to ",
                      dtypes.contains(DType::kFloat32) ? "float32" : "q's dtype", " or name that backend");
  }
  refuse<TypeError>(name, " has dtype ", tensor.dtype, "; it must be ",
                    list_of(takes_float64_ ? dtypes : dtypes.without(DType::kFloat64)));
}

void TensorChecks::check_memory(const char* name, const Tensor& tensor) const {
  if (tensor.device != device_) {
    refuse(name, " is on ", tensor.device, "; it must be on ", device_, ", like ", first_name_);
  }
  if (tensor.data == nullptr && purpose_ == Purpose::kRun && !is_empty(tensor)) {
    refuse(name, " has a null data pointer and shape ", shape_of(tensor), "; only an empty tensor may have no memory");
  }
  const int bytes = bytes_of(tensor.dtype);
  if ((reinterpret_cast<std::uintptr_t>(tensor.data) & (bytes - 1)) != 0) {
    refuse(name, " starts at address ", tensor.data, "; ", tensor.dtype, " must be aligned to ", bytes, " bytes");
  }
  const Footprint footprint = footprint_of(name, tensor);
  if (purpose_ == Purpose::kRun) footprints_.at(count_++) = footprint;
}

void TensorChecks::check_apart(const Tensor& written, std::initializer_list<const Tensor*> sharers) const {
  const std::span checked(footprints_.data(), count_);
  const auto own = std::ranges::find(checked, &written, &Footprint::tensor);
  if (own == checked.end()) return;
  for (const Footprint& other : checked) {
    if (!own->meets(other) || other.tensor == &written || std::ranges::count(sharers, other.tensor) > 0) continue;
    if (!overlap(*own, other)) continue;
    refuse(own->name, " overlaps ", other.name, ", from the addresses ", written.data, " and ", other.tensor->data,
           "; ", own->name, " must have memory of its own");
  }
}

void TensorChecks::exempt(const Tensor& tensor) const {
  for (Footprint& footprint : std::span(footprints_.data(), count_)) {
    if (footprint.tensor == &tensor) footprint.begin = footprint.end = 0;
  }
}

void check_range(const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value < least || value > most) refuse(name, " is ", value, "; it must be from ", least, " to ", most);
}

void check_count(const char* name, std::int64_t count, const char* unit, std::int64_t least, std::int64_t most) {
  if (count < least || count > most) {
    refuse(name, " has ", count, " ", unit, "; it must have from ", least, " to ", most);
  }
}

void check_extents(const char* name, const Tensor& tensor) {
  check_count(name, size_of(tensor, -4), "sequences", 0, kMaxCount);
  check_count(name, size_of(tensor, kTokenAxis), "tokens", 0, kMaxCount);
  check_count(name, size_of(tensor, kHeadAxis), "heads", 0, kMaxCount);
  check_count(name, size_of(tensor, kChannelAxis), "channels per head", 1, kMaxHeadSize);
}

void check_optional_bound(const char* name, std::optional<std::int64_t> bound, std::int64_t least) {
  if (bound && *bound < least)
    refuse(name, " is ", *bound, "; it must be at least ", least, ", or absent for no bound");
}

void check_companion(const char* name, const Tensor& tensor, const char* needed_name, const Tensor& needed) {
  if (tensor && !needed) refuse(name, " is given without ", needed_name, "; pass both, or leave it out");
}

void check_contiguous(const char* name, const Tensor& tensor, int last_axes) {
  if (is_empty(tensor)) return;
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= max(tensor.rank - last_axes, 0); --axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) {
      refuse(name, " has shape ", shape_of(tensor), " and strides ", strides_of(tensor), "; it must be contiguous");
    }
    stride *= tensor.shape[axis];
  }
}

// Each stride must exceed the span of all axes with smaller strides.
void check_writable(const char* name, const Tensor& tensor) {
  if (is_empty(tensor)) return;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const std::int64_t stride = tensor.strides[axis];
    std::int64_t span = 0;
    for (int inner = 0; inner < tensor.rank; ++inner) {
      if (inner != axis && tensor.strides[inner] <= stride) span += (tensor.shape[inner] - 1) * tensor.strides[inner];
    }
    if (stride <= 0 || stride <= span) {
      refuse(name, " has shape ", shape_of(tensor), " and strides ", strides_of(tensor),
             "; it is written, so its strides must be positive and its elements must not overlap");
    }
  }
}

}  // namespace foveal::core
