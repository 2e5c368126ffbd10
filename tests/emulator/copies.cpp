// Asynchronous copies to and from shared memory: cp.async, TMA and st.async.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "cuda/device/ptx/cluster.cuh"
#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/ptx/tma.cuh"
#include "machine.h"

namespace foveal::emulator {
namespace {

constexpr int kAxes = 4, kElementBytes = 2, kRowBytes = 128, kRowElements = kRowBytes / kElementBytes;

struct EncodedMap {
  static constexpr u64 kSignature = 0x70616d726f736e65;

  u64 signature;
  cuda::TensorMapLayout layout;
};
static_assert(sizeof(EncodedMap) <= sizeof(cuda::TensorMap));

const cuda::TensorMapLayout& decode(const cuda::TensorMap& map) {
  require_sm90("TMA");
  check_access(&map, sizeof map, Access::kRead);  // a copy in registers would not do
  const auto& encoded = reinterpret_cast<const EncodedMap&>(map);
  if (encoded.signature != EncodedMap::kSignature) fail("uses a tensor map that was never encoded");
  return encoded.layout;
}

int rows_of(const cuda::TensorMapLayout& layout) {
  u64 rows = 1;
  for (int axis = 1; axis < kAxes; ++axis) rows *= layout.box[axis];
  return int(std::min<u64>(rows, 1 << 20));
}

// The part of a box's row that lies inside the map.
struct BoxRow {
  char* global = nullptr;
  i64 first_byte = 0, bytes = 0;
};

BoxRow locate_row(const cuda::TensorMapLayout& layout, const int (&at)[kAxes], u32 row, Access access) {
  u64 address = u64(layout.data);
  for (int axis = 1; axis < kAxes; row /= layout.box[axis++]) {
    const i64 index = i64(at[axis]) + row % layout.box[axis];
    if (u64(index) >= layout.sizes[axis]) return {};
    address += index * layout.strides[axis - 1];
  }
  const i64 begin = std::max(at[0], 0), end = std::min<i64>(i64(at[0]) + kRowElements, i64(layout.sizes[0]));
  if (begin >= end) return {};
  auto* global = reinterpret_cast<char*>(address + begin * kElementBytes);
  check_global(global, (end - begin) * kElementBytes, access);
  return {global, (begin - at[0]) * kElementBytes, (end - begin) * kElementBytes};
}

const cuda::TensorMapLayout& check_box(u32 shared, const cuda::TensorMap& map, const int (&at)[kAxes]) {
  const cuda::TensorMapLayout& layout = decode(map);
  check_alignment(shared, 1024, "a box in shared memory");
  check_alignment(u64(i64(at[0]) * kElementBytes), 16, "the first byte of a box's rows");
  check_global(layout.data, 1, Access::kRead);  // an H100 faults on a map that starts in unmapped memory
  return layout;
}

// A cp.async of `size` bytes, of which it reads the first `bytes`.
void start_copy(u32 to, int size, const void* from, int bytes) {
  count_step();
  check_alignment(to, size, "the destination of a cp.async");
  check_alignment(u64(from), size, "the source of a cp.async");
  if (bytes < 0 || bytes > size) fail(format("asks cp.async for %d of %d bytes", bytes, size));
  locate_shared(*self->cta, to, size);
  u16& in_flight = self->cta->granule(to).in_flight;
  const auto others = u16(in_flight & ~Granule::bits_of(to, size));
  in_flight ^= others;  // the copies of a granule's other words are no conflict
  char* pointer = access_shared(*self->cta, to, size, Access::kWrite);
  std::memset(pointer, 0, size);
  if (bytes) {
    check_global(from, bytes, Access::kRead);
    std::memcpy(pointer, from, bytes);
  }
  in_flight = others | Granule::bits_of(to, size);
  self->copies.push_back({to, size, self->copy_groups});
}

struct BoxStore {
  bool wanted;
  const cuda::TensorMap& map;
  const int (&at)[kAxes];
  u32 from;
};

void store_box(const BoxStore& store) {
  const cuda::TensorMapLayout& layout = check_box(store.from, store.map, store.at);
  if (std::ranges::min(store.at) < 0) fail("stores a box at a negative coordinate");
  for (int row = 0; row < rows_of(layout); ++row) {
    const BoxRow inside = locate_row(layout, store.at, row, Access::kWrite);
    for (int byte = 0; byte < inside.bytes; byte += Granule::kBytes) {
      const u32 address = swizzle(store.from + row * kRowBytes + byte);
      std::memcpy(inside.global + byte, access_shared(*self->cta, address, Granule::kBytes, Access::kRead),
                  std::min<i64>(inside.bytes - byte, Granule::kBytes));
      Granule& granule = self->cta->granule(address);
      if (granule.lacks_proxy_fence()) {
        fail(format("stores shared address 0x%x after a thread wrote it, with no proxy fence between", address));
      }
      ++granule.stores;
      self->warp->stored.push_back(address);
    }
  }
}

}  // namespace

// The limits are those of cuTensorMapEncodeTiled.
cuda::TensorMap encode(const cuda::TensorMapLayout& layout) {
  const auto require = [](bool holds, const char* what, int axis, u64 value, const char* rule) {
    if (!holds) throw std::runtime_error(format("tensor map: %s of axis %d is %llu; %s", what, axis, value, rule));
  };
  const auto address = u64(layout.data);
  require(address && address % 16 == 0, "the address", 0, address, "it must be a multiple of 16");
  require(layout.box[0] == kRowElements, "the box", 0, layout.box[0], "it must span the swizzle's 128 bytes");
  for (int axis = 0; axis < kAxes; ++axis) {
    const u64 size = layout.sizes[axis], box = layout.box[axis], stride = axis ? layout.strides[axis - 1] : 0;
    require(size >= 1 && size <= 1ULL << 32, "the size", axis, size, "it must be from 1 to 2^32");
    require(box >= 1 && box <= 256, "the box", axis, box, "it must be from 1 to 256");
    require(stride % 16 == 0 && stride < 1ULL << 40, "the stride", axis, stride,
            "it must be a multiple of 16 below 2^40");
  }
  cuda::TensorMap map{};
  const EncodedMap encoded{EncodedMap::kSignature, layout};
  std::memcpy(&map, &encoded, sizeof encoded);
  return map;
}

void cp_async_wait(int pending) {
  std::vector<Thread::Copy>& copies = self->copies;
  const auto end = std::ranges::lower_bound(copies, self->copy_groups - pending, {}, &Thread::Copy::group);
  if (end != copies.begin()) idle();
  for (auto copy = copies.begin(); copy != end; ++copy) {
    Granule& granule = self->cta->granule(copy->to);
    const auto others = u16(granule.in_flight & ~Granule::bits_of(copy->to, copy->bytes));
    granule = {.written_at = ++grid->clock, .writer = self, .in_flight = others};
  }
  copies.erase(copies.begin(), end);
}

}  // namespace foveal::emulator

namespace foveal::ptx {

using namespace emulator;

void cp_async(u32 to, const void* from, int bytes) { start_copy(to, 16, from, bytes); }
void cp_async_word(u32 to, const void* from, bool exists) { start_copy(to, 4, from, exists ? 4 : 0); }

void cp_async_commit() { ++self->copy_groups; }

void prefetch_tensormap(const cuda::TensorMap&) { require_sm90("TMA"); }

void tma_load(u32 to, const cuda::TensorMap& map, const int (&at)[kAxes], Mbarrier& barrier) {
  const cuda::TensorMapLayout& layout = check_box(to, map, at);
  const int rows = rows_of(layout);
  char* box = start_transfer(*self->cta, to, rows * kRowBytes, shared_address(&barrier));
  for (int row = 0; row < rows; ++row) {
    const BoxRow inside = locate_row(layout, at, row, Access::kRead);
    std::array<char, kRowBytes> bytes{};
    std::copy_n(inside.global, inside.bytes, bytes.begin() + inside.first_byte);
    for (int byte = 0; byte < kRowBytes; byte += 16)
      std::memcpy(box + swizzle(row * kRowBytes + byte), &bytes[byte], 16);
  }
}

void cp_async_bulk(u32 to, const void* from, int bytes, Mbarrier& barrier) {
  require_sm90("TMA");
  check_alignment(to, 16, "the destination of a bulk copy");
  check_alignment(u64(from), 16, "the source of a bulk copy");
  if (bytes <= 0 || bytes % 16) fail(format("asks for a bulk copy of %d bytes, not a positive multiple of 16", bytes));
  check_global(from, bytes, Access::kRead);
  std::memcpy(start_transfer(*self->cta, to, bytes, shared_address(&barrier)), from, bytes);
}

void fence_proxy_async() {
  require_sm90("a proxy fence");
  self->proxy_fence_at = grid->clock;
}

void tma_store_elected(bool wanted, const cuda::TensorMap& map, const int (&at)[kAxes], u32 from) {
  BoxStore own{wanted, map, at, from};
  warp_wide("tma_store_elected", own, [](Lanes<BoxStore> lanes) {
    if (lanes[0].wanted) store_box(lanes[0]);
  });
}

void tma_store_wait_read() {
  warp_wide("tma_store_wait_read", [] {
    require_sm90("TMA");
    std::vector<u32>& stored = self->warp->stored;
    if (!stored.empty()) idle();
    for (const u32 address : stored) --self->cta->granule(address).stores;
    stored.clear();
  });
}

void st_async(int rank, uint4& to, Mbarrier& barrier, uint4 x) {
  require_sm90("st.async");
  std::vector<Cta>& ctas = self->cta->cluster->ctas;
  if (u32(rank) >= ctas.size()) fail(format("sends to rank %d of a cluster of %zu", rank, ctas.size()));
  if (ctas[rank].has_ended) fail(format("sends to rank %d of its cluster, which has exited", rank));
  check_alignment(shared_address(&to), 16, "the destination of an st.async");
  std::memcpy(start_transfer(ctas[rank], shared_address(&to), 16, shared_address(&barrier)), &x, 16);
}

}  // namespace foveal::ptx
