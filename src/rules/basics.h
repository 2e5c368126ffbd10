// What every rule needs. Rules are compiled for the host and for the GPU, so they include no standard header.
#pragma once

// Always inline: a feature that is a constant then costs nothing, and no copy built for one instruction set can be
// shared with another.
#define FOVEAL_INLINE inline __attribute__((always_inline))

// Lists every field of a struct, in order, so that its value can be written into a kernel's source. A list with too few
// or too many names does not compile.
#define FOVEAL_FIELDS(...)                   \
  template <class Visit>                     \
  auto visit_fields(Visit visit) const {     \
    const auto& [__VA_ARGS__] = *this;       \
    return visit(#__VA_ARGS__, __VA_ARGS__); \
  }

namespace foveal {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

// Counts of tokens stay below this, so that the sum of three cannot overflow.
constexpr int kMaxTokens = 1 << 29;
constexpr int kMaxHeadSize = 576;

constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);  // NVRTC has no other spelling
constexpr float kNan = __builtin_bit_cast(float, 0x7fc00000);
constexpr float kLog2E = 1.44269504088896341F;
constexpr float kLn2 = 0.69314718055994531F;

template <class T>
FOVEAL_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
FOVEAL_INLINE constexpr T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
FOVEAL_INLINE constexpr T clamp(T x, T low, T high) {
  return min(max(x, low), high);
}
template <class T>
FOVEAL_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
template <class T>
FOVEAL_INLINE constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

// For operands that are not negative. A GPU divides these faster.
FOVEAL_INLINE constexpr int quotient(int a, int b) {
  return static_cast<int>(static_cast<u32>(a) / static_cast<u32>(b));
}

// How a kernel's generated source spells a value of any enum.
struct Enumerator {
  int value;

  template <class Enum>
  constexpr operator Enum() const {
    return static_cast<Enum>(value);
  }
};

// The integers from `begin` up to, but not including, `end`.
struct Range {
  int begin, end;

  FOVEAL_INLINE constexpr int size() const { return max(end - begin, 0); }
  FOVEAL_INLINE constexpr bool empty() const { return end <= begin; }
  FOVEAL_INLINE constexpr bool contains(int x) const { return begin <= x && x < end; }
  FOVEAL_INLINE constexpr bool covers(Range other) const { return begin <= other.begin && other.end <= end; }
};

}  // namespace foveal
