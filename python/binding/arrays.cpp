#include "arrays.h"

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "foveal/foveal.h"

namespace foveal::python {
namespace {

namespace nb = nanobind;
using nb::dlpack::dltensor;

// DLPack's exchange table, through which torch lends a view in tens of nanoseconds. __dlpack__ takes microseconds.
struct ExchangeTable {
  std::uint32_t major_version, minor_version;
  const void* previous_table;
  void (*allocate)();
  void (*export_owned)();
  void (*import_owned)();
  int (*lend)(void* array, dltensor* view);  // may be null
};

// A failed search for an attribute costs more than the rest of reading an array.
bool is_plain_ndarray(nb::handle array) { return std::string_view(Py_TYPE(array.ptr())->tp_name) == "numpy.ndarray"; }

bool is_torch_tensor(nb::handle array) { return nb::hasattr(array, "is_neg"); }

bool is_of_another_library(nb::handle array) {
  return !is_plain_ndarray(array) && nb::hasattr(array, "__dlpack__") && !is_torch_tensor(array) &&
         !nb::hasattr(array, "__array_finalize__");  // as a subclass of NumPy's array has
}

// Null if the array is no tensor, or its type has no table that lends. Tables live as long as the process.
const ExchangeTable* exchange_table(nb::handle array) {
  // The last type that had one. The GIL guards these, and the reference to the type keeps its address unique.
  static nb::handle known_type;
  static const ExchangeTable* known_table = nullptr;
  if (array.type().is(known_type)) return known_table;
  if (is_plain_ndarray(array) || !is_torch_tensor(array)) return nullptr;

  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(array.type(), "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName) == 0) return nullptr;
  const auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  if (table->major_version != 1 || table->lend == nullptr) return nullptr;

  known_type.dec_ref();
  known_type = array.type().inc_ref();
  return known_table = table;
}

std::optional<DType> dtype_of(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  constexpr Code kFloat8E4M3{10}, kFloat8E5M2{12}, kFloat4E2M1{17};  // from DLPack 1.1
  const auto is = [&](Code code, int bits) { return Code{dtype.code} == code && dtype.bits == bits; };
  if (is(Code::Bfloat, 16)) return DType::kBFloat16;
  if (is(Code::Float, 16)) return DType::kFloat16;
  if (is(Code::Float, 32)) return DType::kFloat32;
  if (is(Code::Float, 64)) return DType::kFloat64;
  if (is(Code::Int, 32)) return DType::kInt32;
  if (is(Code::Int, 64)) return DType::kInt64;
  if (is(Code::Bool, 8)) return DType::kBool;
  if (is(Code::Int, 8)) return DType::kInt8;
  if (is(kFloat8E4M3, 8)) return DType::kFloat8E4M3;
  if (is(kFloat8E5M2, 8)) return DType::kFloat8E5M2;
  if (is(Code::UInt, 8)) return DType::kUInt8;
  if (is(kFloat4E2M1, 4) && dtype.lanes == 2) return DType::kFloat4E2M1x2;
  return std::nullopt;
}

std::optional<Device> device_of(nb::dlpack::device device) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return Device{};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return Device::cuda(device.device_id);
    default:
      return std::nullopt;
  }
}

std::string attribute(nb::handle array, const char* name) {
  return nb::str(nb::getattr(array, name, nb::none())).c_str();
}

Tensor to_tensor(const dltensor& view, nb::handle array, std::string_view name) {
  const std::optional<DType> dtype = dtype_of(view.dtype);
  if (!dtype) {
    throw TypeError(std::string(name) + " has dtype " + attribute(array, "dtype") +
                    "; use float16, bfloat16 or float32 for values, float8_e4m3fn (in a cache also float8_e5m2 or "
                    "int8) for those of 8 bits, "
                    "bool for a mask, int32 for packed bits, and int32 or int64 for indices");
  }
  const std::optional<Device> device = device_of(view.device);
  if (!device) {
    throw std::invalid_argument(std::string(name) + " is on " + attribute(array, "device") +
                                "; move it to the CPU or to a CUDA device");
  }
  if (view.ndim > Tensor::kMaxRank) {
    throw std::invalid_argument(std::string(name) + " has shape " + attribute(array, "shape") +
                                "; it may have at most 4 axes");
  }

  // Rank 0 would mean "not given", so a scalar becomes one element.
  Tensor tensor{.data = static_cast<char*>(view.data) + view.byte_offset,
                .dtype = *dtype,
                .device = *device,
                .rank = view.ndim == 0 ? 1 : view.ndim,
                .shape = {1}};
  for (int axis = 0; axis < view.ndim; ++axis) {
    tensor.shape[axis] = view.shape[axis];
    tensor.strides[axis] = view.strides[axis];
  }
  return tensor;
}

// If a storage has no memory, as in torch's zero tensor or a freed FSDP shard, a view's address is just its offset.
bool has_no_memory(const dltensor& view, nb::handle array) {
  constexpr std::uintptr_t kBeyondOffsets = std::uintptr_t{1} << 40;  // real addresses are mostly higher
  static const nb::handle storage_offset = PyUnicode_InternFromString("storage_offset");
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(view.data) + view.byte_offset;
  return address < kBeyondOffsets && nb::hasattr(array.type(), storage_offset) &&
         address == nb::cast<std::uintptr_t>(array.attr(storage_offset)()) * view.dtype.bits * view.dtype.lanes / 8;
}

// DLPack drops a subclass and a lazy negation. _unusual.py refuses those, but it does not run if q is a NumPy array.
void require_plain(nb::handle array, std::string_view name) {
  const std::string type = nb::inst_name(array).c_str();
  if (type != "torch.Tensor" && type != "torch.nn.parameter.Parameter") {
    throw TypeError(std::string(name) + " is a " + type + " among NumPy arrays; pass a plain tensor or an array");
  }
  if (nb::cast<bool>(array.attr("is_neg")())) {
    throw std::invalid_argument(std::string(name) + " is a lazily negated view; pass its resolve_neg()");
  }
}

}  // namespace

std::optional<dltensor> lent_view(nb::handle array) {
  const ExchangeTable* table = exchange_table(array);
  if (dltensor view; table && table->lend(array.ptr(), &view) == 0) return view;
  PyErr_Clear();
  return std::nullopt;
}

Tensor Arrays::view(nb::handle array, std::string_view name, bool written) {
  if (array.is_none()) return {};

  dltensor view;
  if (const ExchangeTable* table = exchange_table(array)) {
    if (!imported_.empty()) require_plain(array, name);
    if (table->lend(array.ptr(), &view) != 0) throw nb::python_error();
    Tensor tensor = to_tensor(view, array, name);
    if (has_no_memory(view, array)) tensor.data = nullptr;  // which the core refuses
    return tensor;
  }

  if (!is_plain_ndarray(array) && nb::hasattr(array, "filled")) {
    throw TypeError(std::string(name) + " is a masked array; pass its filled() values, and hide keys with mask");
  }
  // nanobind would take an immutable JAX array for a writable one, and knows no streams. _dlpack.py imports those.
  if (is_of_another_library(array)) {
    throw TypeError(std::string(name) + " is a " + nb::inst_name(array).c_str() +
                    " among torch tensors or NumPy arrays; pass arrays of one library");
  }
  nb::ndarray<nb::ro>& imported = imported_.emplace_back();
  if (!nb::try_cast(array, imported, /*convert=*/false)) {
    throw TypeError(std::string(name) + " is a " + nb::inst_name(array).c_str() +
                    " that cannot be read in place; pass a torch tensor, or a NumPy array of native numbers");
  }
  if (written && !nb::isinstance<nb::ndarray<>>(array)) {
    throw std::invalid_argument(std::string(name) + " is read-only; pass an array that can be written");
  }
  view = {.data = const_cast<void*>(imported.data()),
          .device = {imported.device_type(), imported.device_id()},
          .ndim = static_cast<std::int32_t>(imported.ndim()),
          .dtype = imported.dtype(),
          .shape = const_cast<std::int64_t*>(imported.shape_ptr()),
          .strides = const_cast<std::int64_t*>(imported.stride_ptr())};
  return to_tensor(view, array, name);
}

}  // namespace foveal::python
