#include "reference/elements.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace foveal::reference {
namespace {

// A 16-bit IEEE format: a sign, an exponent and a fraction.
class Format {
 public:
  constexpr explicit Format(int fraction_bits)
      : fraction_bits_(fraction_bits),
        bias_((1 << (14 - fraction_bits)) - 1),
        infinity_((2 * bias_ + 1) << fraction_bits) {}

  double decode(std::uint16_t bits) const {
    const int code = bits & ~kSign;
    const double sign = (bits & kSign) != 0 ? -1 : 1;
    if (code > infinity_) return std::numeric_limits<double>::quiet_NaN();
    if (code == infinity_) return sign * std::numeric_limits<double>::infinity();
    const int binade = std::max(code >> fraction_bits_, 1);  // subnormals are spaced like the first binade
    return sign * std::ldexp(code - ((binade - 1) << fraction_bits_), binade - bias_ - fraction_bits_);
  }

  std::uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7FFF;
    const int sign = std::signbit(value) ? kSign : 0;
    const double magnitude = std::min(std::abs(value), std::ldexp(1.0, bias_ + 1));  // which encodes as infinity
    const int binade = magnitude == 0 ? 1 : std::max(std::ilogb(magnitude) + bias_, 1);
    const double steps = std::nearbyint(std::ldexp(magnitude, bias_ + fraction_bits_ - binade));
    return std::uint16_t(sign | (((binade - 1) << fraction_bits_) + int(steps)));
  }

 private:
  static constexpr int kSign = 0x8000;
  int fraction_bits_, bias_, infinity_;
};

constexpr Format kFloat16(10), kBFloat16(7);

// A format with no infinities, as the list of its magnitudes. A code is a place in the list, or that plus `sign`.
template <int kCount>
class SmallFormat {
 public:
  constexpr SmallFormat(int fraction_bits, double step, int sign) : sign_(sign) {
    for (int code = 1; code < kCount; ++code) {
      magnitudes_[code] = magnitudes_[code - 1] + step;
      if (code >= 2 << fraction_bits && code % (1 << fraction_bits) == 0) step *= 2;
    }
  }

  double decode(int code) const {
    if (code % sign_ >= kCount) return std::numeric_limits<double>::quiet_NaN();
    return code < sign_ ? magnitudes_[code] : -magnitudes_[code - sign_];
  }

  int encode(double value) const {
    if (std::isnan(value)) return kCount;
    const int above =
        int(std::upper_bound(magnitudes_.begin(), magnitudes_.end() - 1, std::abs(value)) - magnitudes_.begin());
    const double middle = (magnitudes_[above - 1] + magnitudes_[above]) / 2;
    const bool up = std::abs(value) == middle ? above % 2 == 0 : std::abs(value) > middle;
    return (std::signbit(value) ? sign_ : 0) + (up ? above : above - 1);
  }

 private:
  std::array<double, kCount> magnitudes_{};
  int sign_;
};

constexpr SmallFormat<127> kE4M3(3, 0x1p-9, 0x80);
constexpr SmallFormat<124> kFiniteE5M2(2, 0x1p-16, 0x80);
constexpr SmallFormat<8> kE2M1(1, 0.5, 0x8);

template <class T>
T& element(const Tensor& tensor, const Index& index) {
  std::int64_t offset = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] != 1) offset += index[Tensor::kMaxRank - tensor.rank + axis] * tensor.strides[axis];
  }
  return static_cast<T*>(tensor.data)[offset];
}

}  // namespace

double load(const Tensor& tensor, const Index& index) {
  switch (tensor.dtype) {
    case DType::kFloat16:
      return kFloat16.decode(element<std::uint16_t>(tensor, index));
    case DType::kBFloat16:
      return kBFloat16.decode(element<std::uint16_t>(tensor, index));
    case DType::kFloat32:
      return element<float>(tensor, index);
    case DType::kInt32:
      return element<std::int32_t>(tensor, index);
    case DType::kInt64:
      return double(element<std::int64_t>(tensor, index));
    case DType::kBool:
      return element<std::uint8_t>(tensor, index) != 0 ? 1 : 0;
    case DType::kFloat8E4M3:
      return kE4M3.decode(element<std::uint8_t>(tensor, index));
    case DType::kInt8:
      return element<std::int8_t>(tensor, index);
    case DType::kFloat8E5M2:
      return kFloat16.decode(element<std::uint8_t>(tensor, index) << 8);
    case DType::kUInt8:
      return element<std::uint8_t>(tensor, index);
    default:
      return element<double>(tensor, index);
  }
}

void store(const Tensor& tensor, const Index& index, double value) {
  switch (tensor.dtype) {
    case DType::kFloat16:
      element<std::uint16_t>(tensor, index) = kFloat16.encode(value);
      break;
    case DType::kBFloat16:
      element<std::uint16_t>(tensor, index) = kBFloat16.encode(value);
      break;
    case DType::kFloat32:
      element<float>(tensor, index) = float(value);
      break;
    case DType::kInt32:
      element<std::int32_t>(tensor, index) = std::int32_t(value);
      break;
    case DType::kBool:
      element<std::uint8_t>(tensor, index) = value != 0 ? 1 : 0;
      break;
    case DType::kFloat8E4M3:
      element<std::uint8_t>(tensor, index) = std::uint8_t(kE4M3.encode(value));
      break;
    case DType::kInt8:
      element<std::int8_t>(tensor, index) =
          std::int8_t(std::isnan(value) ? 0 : std::nearbyint(std::clamp(value, -128.0, 127.0)));
      break;
    case DType::kFloat8E5M2:
      element<std::uint8_t>(tensor, index) = std::uint8_t(std::isnan(value) ? 0x7F : kFiniteE5M2.encode(value));
      break;
    case DType::kUInt8:
      element<std::uint8_t>(tensor, index) = std::uint8_t(value);
      break;
    default:
      element<double>(tensor, index) = value;
  }
}

std::array<double, 2> load_pair(const Tensor& tensor, const Index& index) {
  const int pair = element<std::uint8_t>(tensor, index);
  return {kE2M1.decode(pair % 16), kE2M1.decode(pair / 16)};
}

void store_pair(const Tensor& tensor, const Index& index, double even, double odd) {
  element<std::uint8_t>(tensor, index) = std::uint8_t(kE2M1.encode(even) + 16 * kE2M1.encode(odd));
}

}  // namespace foveal::reference
