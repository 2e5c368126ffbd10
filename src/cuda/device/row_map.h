// Which query each row of a tile is. Rows that hold several heads of a group share their keys: GQA packing.
#pragma once

#include "rules/basics.h"

namespace foveal::cuda {

struct Query {
  int token, head;
};

// Divides by multiplying. Exact while dividend * divisor < 2^31.
struct Divisor {
  u32 reciprocal;

  static constexpr Divisor of(int divisor) { return {static_cast<u32>(ceil_div<u64>(u64{1} << 31, divisor))}; }
  constexpr int divide(u32 dividend) const { return static_cast<int>(u64{dividend} * reciprocal >> 31); }
};

enum class Packing {
  kTokens,  // of one head
  kHeads,   // of one token
  kBoth,    // all the heads of a group for one token, then for the next
};

template <Packing kPacking>
struct RowMap {
  Query origin;       // of packed row 0
  int first_row = 0;  // the packed row at which the tile starts
  int group = 1;      // with kBoth
  Divisor by_group{};

  FOVEAL_INLINE Query at(int row) const {
    const int packed = first_row + row;
    if (kPacking == Packing::kTokens) return {origin.token + packed, origin.head};
    if (kPacking == Packing::kHeads) return {origin.token, origin.head + packed};
    const int token = by_group.divide(packed);
    return {origin.token + token, origin.head + packed - token * group};
  }
};

}  // namespace foveal::cuda
