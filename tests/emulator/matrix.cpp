// The matrix instructions: ldmatrix, stmatrix, movmatrix, mma.sync and wgmma. Each runs once for a whole warp.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "cuda/device/ptx/math.cuh"
#include "cuda/device/ptx/mma.cuh"
#include "cuda/device/ptx/wgmma.cuh"
#include "machine.h"

namespace foveal::emulator {
namespace {

using rules::Element;

// A warp multiplies 16 rows over a depth of 32 bytes, and the host vectorises along those rows.
constexpr int kRows = 16, kDepthBytes = 32, kMostColumns = 256;
using Left = float[kDepthBytes][kRows];
using Right = float[kDepthBytes];  // one column

// Lane 4 g + t holds accumulator i in row g or g + 8, and in column 2 t or 2 t + 1 of a group of 8.
constexpr int place_of(int lane, int i) {
  return (i / 4 * 8 + lane % 4 * 2 + i % 2) * kRows + lane / 4 + i / 2 % 2 * 8;
}

// How the elements of an operand are read: as floats, which hold every 8-bit and 16-bit value.
class Format {
 public:
  explicit Format(Element type, bool is_unsigned = false) : bytes_(rules::bytes_of(type)) {
    static std::map<std::pair<Element, bool>, std::vector<float>> tables;
    std::vector<float>& table = tables[{type, is_unsigned}];
    for (u32 bits = table.size(); bits < 1U << 8 * bytes_; ++bits) {
      const float integer = float(bits) - (is_unsigned || bits < 128 ? 0 : 256.0F);
      table.push_back(bytes_ == 2              ? widen(type, u16(bits))
                      : type == Element::kE4M3 ? value_of_e4m3(u8(bits))
                                               : integer);
    }
    values_ = table.data();
  }

  // Calls store(index, value) for each element in `count` bytes, which start `first` bytes into their row.
  template <class Store>
  void read(const void* from, int first, int count, Store store) const {
    if (bytes_ == 1) {
      for (int i = 0; i < count; ++i) store(first + i, values_[static_cast<const u8*>(from)[i]]);
    } else {
      for (int i = 0; i < count / 2; ++i) store(first / 2 + i, values_[static_cast<const u16*>(from)[i]]);
    }
  }

 private:
  int bytes_;
  const float* values_;
};

void spread_fragment(Left& a, int lane, const uint4& fragment, Format format) {
  const u32 words[4] = {fragment.x, fragment.y, fragment.z, fragment.w};
  for (int i = 0; i < 4; ++i) {
    format.read(&words[i], lane % 4 * 4 + i / 2 * 16, 4, [&](int k, float x) { a[k][lane / 4 + i % 2 * 8] = x; });
  }
}

using Quad = float __attribute__((vector_size(16), aligned(4)));
using IntegerQuad = int __attribute__((vector_size(16), aligned(4)));

void accumulate_floats(float* sums, const Left& a, const Right* b, int columns, int depth) {
  for (int column = 0; column < columns; column += 2) {
    Quad sum[2][4];
    std::memcpy(sum, sums + column * kRows, sizeof sum);
    for (int k = 0; k < depth; ++k) {
      for (int i = 0; i < 8; ++i)
        sum[i / 4][i % 4] += reinterpret_cast<const Quad*>(a[k])[i % 4] * b[column + i / 4][k];
    }
    std::memcpy(sums + column * kRows, sum, sizeof sum);
  }
}

// The sums are the bits of integers. Those of one instruction are exact in float32.
void accumulate_integers(float* sums, const Left& a, const Right* b, int columns) {
  for (int column = 0; column < columns; column += 2) {
    float dots[2 * kRows] = {};
    accumulate_floats(dots, a, b + column, 2, kDepthBytes);
    for (int i = 0; i < 2 * kRows; ++i) {
      float& sum = sums[column * kRows + i];
      sum = ptx::as_float(ptx::as_bits(sum) + int(dots[i]));
    }
  }
}

// Tensor cores cut each term 13 bits below the largest one's leading bit, and then cut the sum to as many.
void accumulate_e4m3(float* sums, const Left& a, const Right* b, int columns) {
  constexpr int kExponent = 0x7f800000, kKept = -(1 << (23 - 13));
  for (int i = 0; i < columns * kRows; i += 4) {
    Quad& sum = *reinterpret_cast<Quad*>(sums + i);
    const auto term = [&](int k) { return *reinterpret_cast<const Quad*>(&a[k][i % kRows]) * b[i / kRows][k]; };
    const auto power_of = [](Quad x) { return Quad(IntegerQuad(x) & kExponent); };
    Quad top = power_of(sum) + 0x1p-100F;  // infinite if any term is NaN, which then makes the sum NaN
    for (int k = 0; k < kDepthBytes; ++k) top = top > power_of(term(k)) ? top : power_of(term(k));
    const Quad units = 0x1p13F / top;
    IntegerQuad total = __builtin_convertvector(sum * units, IntegerQuad);
    for (int k = 0; k < kDepthBytes; ++k) total += __builtin_convertvector(term(k) * units, IntegerQuad);
    sum = Quad(IntegerQuad(__builtin_convertvector(total, Quad) * 0x1p-13F * top) & kKept) + (top - top);
  }
}

void accumulate(Element type, float* sums, const Left& a, const Right* b, int columns) {
  if (type == Element::kInt8) return accumulate_integers(sums, a, b, columns);
  if (type == Element::kE4M3) return accumulate_e4m3(sums, a, b, columns);
  accumulate_floats(sums, a, b, columns, kDepthBytes / 2);
}

// ---- One warp ----

using Matrix = u16[8][8];

u32 pair_of(const Matrix& m, int lane, bool transposed) {
  const int g = lane / 4, t = lane % 4 * 2;
  return transposed ? m[t][g] | u32(m[t + 1][g]) << 16 : m[g][t] | u32(m[g][t + 1]) << 16;
}

template <bool kTransposed>
uint4 ldmatrix(u32 from) {
  check_alignment(from, 16, "a row of ldmatrix");
  uint4 own{from, 0, 0, 0};
  warp_wide(kTransposed ? "ldmatrix.trans" : "ldmatrix", own, [](Lanes<uint4> lanes) {
    Matrix m[4];
    for (int lane = 0; lane < kLanes; ++lane) {
      std::memcpy(m[lane / 8][lane % 8], access_shared(*self->cta, lanes[lane].x, 16, Access::kRead), 16);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto pair = [&](int i) { return pair_of(m[i], lane, kTransposed); };
      lanes[lane] = {pair(0), pair(1), pair(2), pair(3)};
    }
  });
  return own;
}

struct Fragments {
  float c[4];
  uint4 a;
  uint2 b;
};

void multiply_fragments(Lanes<Fragments> lanes, Element type) {
  const Format format(type);
  Left a;
  Right b[8];
  float sums[8 * kRows];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Fragments& own = lanes[lane];
    spread_fragment(a, lane, own.a, format);
    const auto store = [&](int k, float x) { b[lane / 4][k] = x; };
    format.read(&own.b.x, lane % 4 * 4, 4, store);
    format.read(&own.b.y, lane % 4 * 4 + 16, 4, store);
    for (int i = 0; i < 4; ++i) sums[place_of(lane, i)] = own.c[i];
  }
  accumulate(type, sums, a, b, 8);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) lanes[lane].c[i] = sums[place_of(lane, i)];
  }
}

// Tensor cores round their sums towards zero. That bias shows at float32's accuracy, so it is modelled here.
void multiply_tf32(Lanes<Fragments> lanes) {
  const auto tf32 = [](u32 bits) { return double(ptx::as_float(bits & 0xffffe000)); };
  double a[8][kRows], b[8][8], sums[8 * kRows] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const Fragments& own = lanes[lane];
    const int g = lane / 4, t = lane % 4;
    a[t][g] = tf32(own.a.x), a[t][g + 8] = tf32(own.a.y), a[t + 4][g] = tf32(own.a.z), a[t + 4][g + 8] = tf32(own.a.w);
    b[g][t] = tf32(own.b.x), b[g][t + 4] = tf32(own.b.y);
  }
  for (int column = 0; column < 8; ++column) {
    for (int k = 0; k < 8; ++k) {
      for (int row = 0; row < kRows; ++row) sums[column * kRows + row] += a[k][row] * b[column][k];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      float& c = lanes[lane].c[i];
      c = float(__builtin_bit_cast(double, __builtin_bit_cast(u64, c + sums[place_of(lane, i)]) >> 29 << 29));
    }
  }
}

// ---- A warpgroup. Its warps do not wait for each other: each computes its own 16 rows. ----

struct Descriptor {
  u32 start, leading_bytes, stride_bytes;
  bool is_narrow;  // the swizzle has 64 bytes

  explicit Descriptor(u64 bits)
      : start((bits & 0x3fff) * 16),
        leading_bytes((bits >> 16 & 0x3fff) * 16),
        stride_bytes((bits >> 32 & 0x3fff) * 16),
        is_narrow(bits >> 62 == 2) {
    if ((bits & ~0x3fff3fff3fffULL) != (is_narrow ? 2ULL : 1ULL) << 62) {
      fail(format(
          "has the descriptor 0x%016llx; only the swizzles of 128 and 64 bytes, with no base offset, are modelled",
          bits));
    }
  }

  // Rows come in groups of 8, and their bytes in panels as wide as the swizzle.
  u32 address(int row, int byte) const {
    if (is_narrow) {
      const u32 plain = start + row / 8 * stride_bytes + row % 8 * 64 + byte;
      return plain ^ (plain >> 3 & 0x30);
    }
    return swizzle(start + row / 8 * stride_bytes + row % 8 * 128 + byte / 128 * leading_bytes + byte % 128);
  }
};

// A kernel may race in a product whose result it drops, so a race spoils the result and only its use is a fault.
void spoil(Product& product, const char* pattern, u32 address) {
  if (product.accumulator->race.empty())
    product.accumulator->race = format("read shared address 0x%x ", address) + pattern;
}

// Calls store(row, channel, value) for each element of some rows of an operand.
template <class Store>
void read_operand(Product& product, Descriptor matrix, Range rows, int bytes, Format format, Store store) {
  Cta& cta = *self->cta;
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int byte = 0; byte < bytes; byte += 16) {
      const u32 address = matrix.address(row, byte);
      format.read(locate_shared(cta, address, 16), byte, 16,
                  [&](int channel, float x) { store(row - rows.begin, channel, x); });
      const Granule& granule = cta.granule(address);
      if (granule.in_flight) spoil(product, "while a copy to it was in flight", address);
      if (granule.lacks_proxy_fence()) {
        spoil(product, "after a thread wrote it, with no proxy fence between", address);
      }
      product.reads.push_back(address);
    }
  }
}

// Takes over the registers, unless earlier products have.
Accumulator& accumulator_of(Lanes<ProductOperands> lanes) {
  std::list<Accumulator>& accumulators = self->warp->accumulators;
  const int count = lanes[0].count;
  for (Accumulator& accumulator : accumulators) {
    if (accumulator.registers[0] == lanes[0].d && accumulator.count == count) return accumulator;
    if (accumulator.registers[0] < lanes[0].d + count && lanes[0].d < accumulator.registers[0] + accumulator.count) {
      fail("starts a wgmma on registers that one of another shape is still writing");
    }
  }
  Accumulator& accumulator = accumulators.emplace_back();
  accumulator.count = count;
  accumulator.sums.resize(std::size_t(count) * kLanes);
  if (ptx::as_bits(*lanes[0].d) == kRacedBits) accumulator.race = self->warp->race;
  for (int lane = 0; lane < kLanes; ++lane) {
    float* d = accumulator.registers[lane] = lanes[lane].d;
    for (int i = 0; i < count; ++i) accumulator.sums[place_of(lane, i)] = d[i];
    std::fill_n(d, count, ptx::as_float(kInFlightBits));
  }
  return accumulator;
}

void multiply_quarter(Lanes<ProductOperands> lanes) {
  require_sm90("wgmma");
  const ProductOperands& first = lanes[0];
  const int columns = 2 * first.count, first_row = self->index / kLanes % 4 * kRows;
  if (columns % 8 || columns > kMostColumns) fail(format("starts a wgmma of %d columns", columns));
  for (int lane = 1; lane < kLanes; ++lane) {
    const ProductOperands& own = lanes[lane];
    if (own.a != first.a || own.b != first.b || own.add != first.add || own.count != first.count) {
      fail("starts a wgmma whose operands the lanes disagree on");
    }
  }

  Warp& warp = *self->warp;
  Product& product = warp.products.emplace_back();
  Accumulator& accumulator = accumulator_of(lanes);
  product.accumulator = &accumulator, product.group = warp.product_groups, product.started_at = ++grid->clock;
  product.reads.reserve(2 * std::size_t(kRows + columns));
  ++accumulator.products, ++warp.products_started;
  if (!first.add) std::ranges::fill(accumulator.sums, 0.0F), accumulator.race.clear();

  const Format elements(first.type, first.is_unsigned);
  Left a;
  static Right b[kMostColumns];
  if (first.a_registers) {
    for (int lane = 0; lane < kLanes; ++lane) {
      product.a_registers[lane] = lanes[lane].a_registers;
      product.a_values[lane] = *lanes[lane].a_registers;
      spread_fragment(a, lane, product.a_values[lane], elements);
    }
  } else {
    read_operand(product, Descriptor(first.a), {first_row, first_row + kRows}, kDepthBytes, elements,
                 [&](int row, int k, float x) { a[k][row] = x; });
  }
  if (first.b_rows_are_depth) {
    read_operand(product, Descriptor(first.b), {0, kDepthBytes / 2}, 2 * columns, elements,
                 [](int k, int n, float x) { b[n][k] = x; });
  } else {
    read_operand(product, Descriptor(first.b), {0, columns}, kDepthBytes, elements,
                 [](int n, int k, float x) { b[n][k] = x; });
  }
  accumulate(first.type, accumulator.sums.data(), a, b, columns);
}

void deliver(Accumulator& accumulator) {
  const bool raced = !accumulator.race.empty();
  if (raced) self->warp->race = accumulator.race;
  for (int lane = 0; lane < kLanes; ++lane) {
    float* d = accumulator.registers[lane];
    for (int i = 0; i < accumulator.count; ++i) {
      if (ptx::as_bits(d[i]) != kInFlightBits) fail("waits for a wgmma whose accumulator was written meanwhile");
      d[i] = raced ? ptx::as_float(kRacedBits) : accumulator.sums[place_of(lane, i)];
    }
  }
}

// The hardware may read a product's operands at any time until it is waited for.
void finish(Product& product) {
  for (const u32 address : product.reads) {
    if (self->cta->granule(address).written_at > product.started_at) {
      spoil(product, "while it was overwritten: it was released before the product was waited for", address);
    }
  }
  for (int lane = 0; lane < kLanes && product.a_registers[lane]; ++lane) {
    if (std::memcmp(product.a_registers[lane], &product.a_values[lane], sizeof(uint4)) != 0) {
      fail("waits for a wgmma whose A registers were written meanwhile");
    }
  }
  if (--product.accumulator->products > 0) return;
  deliver(*product.accumulator);
  self->warp->accumulators.remove_if([](const Accumulator& each) { return each.products == 0; });
}

}  // namespace

float4 mma(Element type, float4 c, uint4 a, uint2 b) {
  if (type == Element::kE4M3) require_sm89("an E4M3 product");
  Fragments own{{c.x, c.y, c.z, c.w}, a, b};
  warp_wide("mma.sync", own, [&](Lanes<Fragments> lanes) {
    type == Element::kFloat32 ? multiply_tf32(lanes) : multiply_fragments(lanes, type);
  });
  return {own.c[0], own.c[1], own.c[2], own.c[3]};
}

void start_product(ProductOperands operands) { warp_wide("wgmma", operands, multiply_quarter); }

void wgmma_wait(int pending) {
  warp_wide("wgmma.wait_group", [&] {
    Warp& warp = *self->warp;
    const auto is_due = [&] {
      return !warp.products.empty() && warp.products[0].group < warp.product_groups - pending;
    };
    if (is_due()) idle();
    for (; is_due(); warp.products.pop_front()) finish(warp.products[0]);
  });
}

}  // namespace foveal::emulator

namespace foveal::ptx {

using namespace emulator;

uint4 ldmatrix(u32 from) { return emulator::ldmatrix<false>(from); }
uint4 ldmatrix_trans(u32 from) { return emulator::ldmatrix<true>(from); }

void stmatrix(u32 to, uint4 r) {
  struct Rows {
    u32 to, pairs[4];
  } own{to, {r.x, r.y, r.z, r.w}};
  require_sm90("stmatrix");
  check_alignment(to, 16, "a row of stmatrix");
  warp_wide("stmatrix", own, [](Lanes<Rows> lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const u32 address = lanes[lane].to;
      char* row = access_shared(*self->cta, address, 16, Access::kWrite);
      for (int t = 0; t < 4; ++t) std::memcpy(row + 4 * t, &lanes[lane % 8 * 4 + t].pairs[lane / 8], 4);
      self->cta->granule(address).writer = &self->warp->threads[lane];
    }
  });
}

u32 movmatrix_trans(u32 matrix) {
  warp_wide("movmatrix", matrix, [](Lanes<u32> lanes) {
    Matrix m;
    for (int lane = 0; lane < kLanes; ++lane) std::memcpy(&m[lane / 4][lane % 4 * 2], &lanes[lane], 4);
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = pair_of(m, lane, true);
  });
  return matrix;
}

void wgmma_fence() {
  warp_wide("wgmma.fence", [] { require_sm90("wgmma"); });
}

void wgmma_commit() {
  warp_wide("wgmma.commit_group", [] { ++self->warp->product_groups; });
}

}  // namespace foveal::ptx
