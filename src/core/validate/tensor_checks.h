// What is asked of each tensor: dtype, device, shape, alignment and, if it is written, memory of its own.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>

#include "core/errors.h"
#include "core/tensors.h"
#include "core/validate/footprint.h"
#include "foveal/foveal.h"
#include "rules/basics.h"

namespace foveal::core {

class DTypes {
 public:
  constexpr DTypes(std::initializer_list<DType> members) {
    for (const DType member : members) bits_ |= 1U << int(member);
  }
  constexpr bool contains(DType dtype) const { return unsigned(dtype) < 32 && ((bits_ >> int(dtype)) & 1U) != 0; }
  constexpr DTypes operator|(DTypes others) const {
    others.bits_ |= bits_;
    return others;
  }
  constexpr DTypes without(DType dtype) const {
    DTypes rest = *this;
    rest.bits_ &= ~(1U << int(dtype));
    return rest;
  }

 private:
  unsigned bits_ = 0;
};

// TensorChecks lets float64 pass only for the reference backend.
constexpr DTypes kFloats{DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
constexpr DTypes kWideFloats{DType::kFloat32, DType::kFloat64};
constexpr DTypes kIndexTypes{DType::kInt32};
constexpr DTypes kQuantizedInputs{DType::kFloat8E4M3};
constexpr DTypes kQuantizedCaches{DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kInt8, DType::kFloat4E2M1x2,
                                  DType::kUInt8};
constexpr DTypes kQuantizedOutputs{DType::kFloat8E4M3, DType::kFloat4E2M1x2};

// One axis of the shape that a tensor must have.
struct Axis {
  static constexpr std::int64_t kAnySize = -1;

  const char* name;
  std::int64_t size = kAnySize;
  bool or_one = false;  // it may broadcast
};

// The tensors of a call that only plans, as `explain` does, need no memory.
enum class Purpose { kRun, kPlan };

class TensorChecks {
 public:
  // Every tensor must be on `device`, where the tensor called `first_name` is.
  TensorChecks(const char* first_name, Device device, Backend backend, Purpose purpose);

  void check(const char* name, const Tensor& tensor, DTypes dtypes, std::span<const Axis> shape) const;
  void check(const char* name, const Tensor& tensor, DTypes dtypes, std::initializer_list<Axis> shape) const {
    check(name, tensor, dtypes, std::span(shape.begin(), shape.size()));
  }
  // The first axis is the batch, which a packed tensor lacks.
  void check_batched(bool packed, const char* name, const Tensor& tensor, DTypes dtypes,
                     std::initializer_list<Axis> shape) const {
    check(name, tensor, dtypes, std::span(shape.begin() + (packed ? 1 : 0), shape.end()));
  }
  // The tensor may lack leading axes, and any axis may have size 1.
  void check_broadcast(const char* name, const Tensor& tensor, DTypes dtypes, std::span<const Axis> shape) const;

  // A tensor that is written may overlap none that has been checked so far, but for `sharers`.
  void check_apart(const Tensor& written, std::initializer_list<const Tensor*> sharers = {}) const;

  // Leaves a checked tensor out of those comparisons.
  void exempt(const Tensor& tensor) const;

 private:
  void check_dtype(const char* name, const Tensor& tensor, DTypes dtypes) const;
  void check_memory(const char* name, const Tensor& tensor) const;

  const char* first_name_;
  Device device_;
  bool takes_float64_;
  Purpose purpose_;

  // One for each tensor that has been checked, if the call runs. A merge has the most tensors.
  mutable std::array<Footprint, 2 * (kMaxPartials + 1)> footprints_;
  mutable std::size_t count_ = 0;
};

constexpr std::int64_t kMaxCount = kMaxTokens - 1;

// check_range is for an option's value, and check_count for the size of a tensor's axis.
void check_range(const char* name, std::int64_t value, std::int64_t least, std::int64_t most);
void check_count(const char* name, std::int64_t count, const char* unit, std::int64_t least, std::int64_t most);
void check_optional_bound(const char* name, std::optional<std::int64_t> bound, std::int64_t least = 0);

// The limits on q, on the k of a write, and on a merge's result.
void check_extents(const char* name, const Tensor& tensor);

// `names` are those of an enumeration, the last of which is `last`.
template <class Enum>
void check_enumerator(const char* name, Enum value, Enum last, const char* names) {
  if (unsigned(value) > unsigned(last)) refuse(name, " is ", int(value), "; it must be ", names);
}

// Refuses `tensor` if it is given without `needed`.
void check_companion(const char* name, const Tensor& tensor, const char* needed_name, const Tensor& needed);

void check_contiguous(const char* name, const Tensor& tensor, int last_axes = Tensor::kMaxRank);

// No two elements of a tensor that is written may share an address.
void check_writable(const char* name, const Tensor& tensor);

}  // namespace foveal::core
