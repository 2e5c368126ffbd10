#include "core/c_api/boundary.h"

#include <new>
#include <string>

#include "core/tensors.h"

namespace foveal::c_api {
namespace {

static_assert(FOVEAL_FLOAT16 == int(DType::kFloat16) && FOVEAL_BFLOAT16 == int(DType::kBFloat16) &&
              FOVEAL_FLOAT32 == int(DType::kFloat32) && FOVEAL_FLOAT64 == int(DType::kFloat64) &&
              FOVEAL_INT32 == int(DType::kInt32) && FOVEAL_BOOL == int(DType::kBool) &&
              FOVEAL_FLOAT8_E4M3 == int(DType::kFloat8E4M3) && FOVEAL_INT8 == int(DType::kInt8) &&
              FOVEAL_FLOAT4_E2M1X2 == int(DType::kFloat4E2M1x2) && FOVEAL_INT64 == int(DType::kInt64) &&
              FOVEAL_FLOAT8_E5M2 == int(DType::kFloat8E5M2) && FOVEAL_UINT8 == int(DType::kUInt8));
static_assert(FOVEAL_CPU == int(Device::Kind::kCpu) && FOVEAL_CUDA == int(Device::Kind::kCuda));
static_assert(FOVEAL_BAD_LENGTH == int{kBadLength} && FOVEAL_BAD_PAGE == int{kBadPage} &&
              FOVEAL_BAD_POSITION == int{kBadPosition} && FOVEAL_BAD_BEAM == int{kBadBeam} &&
              FOVEAL_BAD_SCALE == int{kBadScale} && FOVEAL_BAD_ENTRY == int{kBadEntry});
static_assert(FOVEAL_MAX_RANK == Tensor::kMaxRank && FOVEAL_STATE_BYTES == kStateBytes &&
              FOVEAL_MAX_PARTIALS == kMaxPartials);

thread_local std::string last_error;

foveal_status_code fail(foveal_status_code code, const char* message) noexcept {
  try {
    last_error = message;
    return code;
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";  // short enough to need none
    return FOVEAL_OUT_OF_MEMORY;
  }
}

}  // namespace

foveal_status_code status_of_exception() noexcept {
  try {
    throw;
  } catch (const BadHandle& error) {
    return fail(FOVEAL_BAD_HANDLE, error.what());
  } catch (const TypeError& error) {
    return fail(FOVEAL_TYPE_ERROR, error.what());
  } catch (const std::invalid_argument& error) {
    return fail(FOVEAL_INVALID_ARGUMENT, error.what());
  } catch (const Cancelled& error) {
    return fail(FOVEAL_CANCELLED, error.what());
  } catch (const std::bad_alloc&) {
    return fail(FOVEAL_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return fail(FOVEAL_RUNTIME_ERROR, error.what());
  } catch (...) {
    return fail(FOVEAL_RUNTIME_ERROR, "a callback threw an exception");
  }
}

std::size_t index_of(std::string_view name, const char* value, std::span<const char* const> choices) {
  const auto found = std::ranges::find(choices, std::string_view(value ? value : ""));
  if (found != choices.end()) return found - choices.begin();
  std::string list;
  for (const char* choice : choices) list += core::join(list.empty() ? "" : ", ", choice);
  refuse(name, " is ", value ? core::join('"', value, '"') : "null", "; it must be one of ", list);
}

Tensor to_tensor(const foveal_tensor& tensor) {
  return {tensor.data, DType(tensor.dtype),         {Device::Kind(tensor.device.kind), tensor.device.index},
          tensor.rank, std::to_array(tensor.shape), std::to_array(tensor.strides)};
}

}  // namespace foveal::c_api

using namespace foveal::c_api;

const char* foveal_last_error() { return last_error.c_str(); }
const char* foveal_version() { return FOVEAL_VERSION; }

foveal_status_code foveal_contiguous(const void* data, foveal_dtype dtype, int32_t rank, const int64_t* shape,
                                     foveal_device device, foveal_tensor* tensor) {
  return guarded([&] {
    if (rank < 0) refuse("rank is ", rank, "; it must be from 1 to 4");
    const foveal::Tensor made = foveal::core::row_major({not_null("shape", shape), std::size_t(rank)});
    *not_null("tensor", tensor) = {const_cast<void*>(data), dtype, device, rank, {}, {}};
    std::ranges::copy(made.shape, tensor->shape);
    std::ranges::copy(made.strides, tensor->strides);
  });
}
