// Views of memory that the caller owns.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace foveal {

enum class DType {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,  // the reference backend only
  kInt32,
  kBool,        // one byte; any value but zero is true
  kFloat8E4M3,  // with no infinities, and finite up to 448
  kInt8,
  kFloat4E2M1x2,  // an element is a byte of two channels, the even one in its low half
  kInt64,         // only for the slots of write_cache
  kFloat8E5M2,    // only for a cache
  kUInt8,         // only for a cache of DeepSeek's records
};

struct Device {
  enum class Kind { kCpu, kCuda };
  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cuda(int index = 0) { return {Kind::kCuda, index}; }
  bool operator==(const Device&) const = default;
};

// Strides count elements. An input's may be zero or negative. With rank 0 and no data, a tensor is "not given".
struct Tensor {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device{};
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  explicit operator bool() const { return rank != 0; }
};

// A row-major tensor with no gaps.
Tensor contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device = {});

}  // namespace foveal
