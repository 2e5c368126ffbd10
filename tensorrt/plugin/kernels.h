// The kernels that every plugin uses to put its inputs into Foveal's layouts. Each is a functor for ForEachKernel,
// which handles one element. NVRTC compiles this file too, so it includes nothing.
#pragma once

namespace foveal::trt {

using u8 = unsigned char;
using u32 = unsigned;
using i64 = long long;

constexpr int kLargestHead = 576, kMostTokens = 1 << 29;  // Foveal's limits

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
template <class T>
constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

template <int kCount>
struct alignas(kCount) Bytes {
  char bytes[kCount];
};

struct Strided {
  char* data;
  i64 strides[4];  // in bytes

  template <class T>
  T& at(const i64 (&index)[4]) const {
    return *reinterpret_cast<T*>(data + index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2] +
                                 index[3] * strides[3]);
  }
};

// to = from, over four axes with any strides.
struct Copy {
  static constexpr auto kName = "Copy";
  i64 shape[4];
  Strided to, from;  // no `from` stands for zeros
  int bytes;         // of an element: 1, 2, 4 or 16

  // With `rows`, the element [b, i, x, y] lies in row rows[b, i] + addend + step * i of both operands, and is skipped
  // if there is no such row. Otherwise an int32 gains addend + step * its last index.
  Strided rows;
  i64 row_count;
  int addend, step;

  i64 count() const { return shape[0] * shape[1] * shape[2] * shape[3]; }

  void operator()(i64 flat) const {
    const i64 row = flat / shape[3], plane = row / shape[2];
    i64 index[4] = {plane / shape[1], plane % shape[1], row % shape[2], flat % shape[3]};
    const i64 gain = rows.data ? 0 : addend + step * index[3];
    if (rows.data) {
      index[1] = i64{rows.at<int>(index)} + addend + step * index[1];
      if (index[1] < 0 || index[1] >= row_count) return;
    }
    if (bytes == 1) to.at<Bytes<1>>(index) = load<Bytes<1>>(index);
    if (bytes == 2) to.at<Bytes<2>>(index) = load<Bytes<2>>(index);
    if (bytes == 4) to.at<u32>(index) = load<u32>(index) + u32(gain);
    if (bytes == 16) to.at<Bytes<16>>(index) = load<Bytes<16>>(index);
  }

  template <class T>
  T load(const i64 (&index)[4]) const {
    return from.data ? from.at<T>(index) : T{};
  }
};

}  // namespace foveal::trt
