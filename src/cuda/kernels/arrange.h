// What the host and the arrange kernel agree on. It puts the arguments of a TensorRT plugin into Foveal's layouts.
#pragma once

#include "rules/problem.h"

namespace foveal::cuda {

constexpr int kArrangeThreads = 256;

struct ArrangeVariant {
  bool sums;  // one warp takes running sums of int32 along the last axis, in place of a copy

  bool operator==(const ArrangeVariant&) const = default;
};

struct ArrangeOperand {
  char* data;
  i64 strides[4];          // in bytes
  rules::Element element;  // of a number; kNone stands for int32

  FOVEAL_INLINE char* at(const i64 (&index)[4]) const {
    return data + index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2] + index[3] * strides[3];
  }
};

struct ArrangeParams {
  i64 shape[4];
  ArrangeOperand to, from;  // no `from` stands for zeros
  int bytes;                // of an element that is moved as it is, or 0 for numbers

  // With `rows`, an element whose first indices are b and i lies in row rows[b, i] + addend + step * i of both
  // operands, and is skipped if there is no such row. Otherwise a number gains addend + step * its last index.
  ArrangeOperand rows;
  i64 row_count;
  int addend, step;

  FOVEAL_INLINE i64 count() const { return shape[0] * shape[1] * shape[2] * shape[3]; }
};

template <int kBytes>
FOVEAL_INLINE void move_bytes(char* to, const char* from) {
  struct alignas(kBytes) Bytes {
    char bytes[kBytes];
  };
  *reinterpret_cast<Bytes*>(to) = from ? *reinterpret_cast<const Bytes*>(from) : Bytes{};
}

// `Floats` loads and stores a float as an Element.
template <class Floats>
FOVEAL_INLINE void arrange_element(const ArrangeParams& p, i64 flat) {
  const i64 row = flat / p.shape[3], plane = row / p.shape[2];
  i64 index[4] = {plane / p.shape[1], plane % p.shape[1], row % p.shape[2], flat % p.shape[3]};
  if (p.rows.data) {
    index[1] = i64{*reinterpret_cast<const int*>(p.rows.at(index))} + p.addend + p.step * index[1];
    if (index[1] < 0 || index[1] >= p.row_count) return;
  }
  char* to = p.to.at(index);
  const char* from = p.from.data ? p.from.at(index) : nullptr;
  if (p.bytes == 1) return move_bytes<1>(to, from);
  if (p.bytes == 2) return move_bytes<2>(to, from);
  if (p.bytes == 4) return move_bytes<4>(to, from);
  if (p.bytes == 16) return move_bytes<16>(to, from);

  constexpr rules::Element kInt32 = rules::Element::kNone;
  const i64 gain = p.addend + p.step * index[3];
  const i64 integer = gain + (from && p.from.element == kInt32 ? *reinterpret_cast<const int*>(from) : 0);
  if (p.to.element == kInt32) {
    *reinterpret_cast<int*>(to) = static_cast<int>(integer);
  } else {
    const float real = from && p.from.element != kInt32 ? Floats::load(p.from.element, from) : 0;
    Floats::store(p.to.element, to, real + static_cast<float>(integer));
  }
}

}  // namespace foveal::cuda
