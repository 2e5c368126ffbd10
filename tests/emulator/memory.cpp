// Checks accesses. Kernels are compiled as if for ThreadSanitizer and UndefinedBehaviorSanitizer, whose call-outs are
// defined here, so plain loads and stores are checked too.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "cuda/device/ptx/thread.cuh"
#include "machine.h"

namespace foveal::emulator {
namespace {

const char* verb(Access access) { return access == Access::kRead ? "reads" : "writes"; }

i64 offset_of(const void* address, const void* base) { return i64(u64(address) - u64(base)); }

bool lies_in(const void* address, i64 bytes, const void* base, i64 size) {
  return u64(offset_of(address, base)) < u64(size) && bytes <= size - offset_of(address, base);
}

// Kernels read their constants in every loop, and dladdr is slow, so each page is looked up once.
bool is_constant(const void* address) {
  static std::set<std::pair<const Kernel*, u64>> known;
  const std::pair page{&grid->kernel, u64(address) >> 12};
  if (known.contains(page)) return true;
  Dl_info object;
  if (!dladdr(address, &object) || object.dli_fname != grid->kernel.path) return false;
  known.insert(page);
  return true;
}

[[noreturn]] void fail_stray(const void* address, i64 bytes, Access access) {
  std::vector<Buffer> regions = grid->buffers;
  regions.push_back({"shared memory", self->cta->shared(), grid->launch.shared_bytes, true});
  regions.push_back(
      {"the parameters", static_cast<const char*>(grid->params), grid->kernel.entry->params_bytes, false});
  const Buffer& nearest = *std::ranges::min_element(regions, {}, [&](const Buffer& region) {
    const i64 offset = offset_of(address, region.data);
    return offset < 0 ? 0 - u64(offset) : u64(std::max(offset - region.bytes + 1, 0LL));
  });
  fail(format("%s %lld stray bytes at %p: offset %lld of %s, which has %lld %sbytes", verb(access), bytes, address,
              offset_of(address, nearest.data), nearest.name, nearest.bytes, nearest.writable ? "" : "read-only "));
}

// The marks may also be left over on the stack from earlier launches, so each is confirmed.
void check_marked_register(const void* address, u32 bits) {
  const Warp& warp = *self->warp;
  if (bits == kRacedBits && !warp.race.empty()) fail("uses the result of a wgmma that " + warp.race);
  for (const Accumulator& accumulator : warp.accumulators) {
    if (lies_in(address, 4, accumulator.registers[self->lane()], 4 * accumulator.count)) {
      fail("reads the accumulator of a wgmma that it has not waited for");
    }
  }
}

FOVEAL_INLINE void check_plain(const void* address, i64 bytes, Access access) {
  count_step();
  if (!self->fiber->stack_holds(address)) return check_access(address, bytes, access);
  if (access == Access::kWrite || bytes < 4) return;
  u32 bits = 0;
  std::memcpy(&bits, address, 4);
  if (bits == kInFlightBits || bits == kRacedBits) check_marked_register(address, bits);
}

}  // namespace

void check_alignment(u64 address, int alignment, const char* what) {
  if (address & (alignment - 1)) fail(format("has %s at 0x%llx, which is not aligned to %d", what, address, alignment));
}

void check_global(const void* address, i64 bytes, Access access) {
  grid->clock += access == Access::kWrite;
  for (const Buffer& buffer : grid->buffers) {
    if (lies_in(address, bytes, buffer.data, buffer.bytes) && (buffer.writable || access == Access::kRead)) {
      self->has_touched_global = true;
      return;
    }
  }
  if (access == Access::kWrite || !is_constant(address)) fail_stray(address, bytes, access);
}

char* locate_shared(Cta& cta, u32 address, i64 bytes) {
  const i64 offset = i64(address) - kSharedBase;
  if (offset < 0 || offset + bytes > grid->launch.shared_bytes) {
    fail(format("touches %lld stray bytes at offset %lld of shared memory, which has %d bytes", bytes, offset,
                grid->launch.shared_bytes));
  }
  return cta.shared() + offset;
}

char* access_shared(Cta& cta, u32 address, i64 bytes, Access access) {
  char* pointer = locate_shared(cta, address, bytes);
  for (u32 at = address & -Granule::kBytes; at < address + bytes; at += Granule::kBytes) {
    Granule& granule = cta.granule(at);
    if (granule.in_flight) {
      fail(format("%s shared address 0x%x while a copy to it is in flight", verb(access), std::max(at, address)));
    }
    if (access == Access::kRead) continue;
    if (granule.stores) fail(format("writes shared address 0x%x while a TMA store reads it", std::max(at, address)));
    granule = {.written_at = ++grid->clock, .writer = self};
  }
  return pointer;
}

void check_access(const void* address, i64 bytes, Access access) {
  if (access == Access::kRead && lies_in(address, bytes, grid->params, grid->kernel.entry->params_bytes)) return;
  if (lies_in(address, 1, self->cta->shared(), grid->launch.shared_bytes)) {
    access_shared(*self->cta, ptx::shared_address(address), bytes, access);
  } else {
    check_global(address, bytes, access);
  }
}

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the compiler's names
extern "C" {

#define FOVEAL_CALL_OUTS(kind, bytes)                                                            \
  void __tsan_##kind##read##bytes(void* address) { check_plain(address, bytes, Access::kRead); } \
  void __tsan_##kind##write##bytes(void* address) { check_plain(address, bytes, Access::kWrite); }
#define FOVEAL_CALL_OUTS_OF_SIZE(bytes) FOVEAL_CALL_OUTS(, bytes) FOVEAL_CALL_OUTS(unaligned_, bytes)
FOVEAL_CALL_OUTS_OF_SIZE(1)
FOVEAL_CALL_OUTS_OF_SIZE(2)
FOVEAL_CALL_OUTS_OF_SIZE(4)
FOVEAL_CALL_OUTS_OF_SIZE(8)
FOVEAL_CALL_OUTS_OF_SIZE(16)

void __tsan_init() {}
void __tsan_read_range(const void* address, std::size_t bytes) {
  if (bytes) check_plain(address, i64(bytes), Access::kRead);
}
void __tsan_write_range(void* address, std::size_t bytes) {
  if (bytes) check_plain(address, i64(bytes), Access::kWrite);
}

// The compiler leaves these to the sanitizer's library.
void* __tsan_memmove(void* to, const void* from, std::size_t bytes) {
  __tsan_read_range(from, bytes);
  __tsan_write_range(to, bytes);
  return std::memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, std::size_t bytes) { return __tsan_memmove(to, from, bytes); }
void* __tsan_memset(void* to, int byte, std::size_t bytes) {
  __tsan_write_range(to, bytes);
  return std::memset(to, byte, bytes);
}
[[gnu::alias("__tsan_memmove")]] void* __wrap_memmove(void*, const void*, std::size_t);
[[gnu::alias("__tsan_memcpy")]] void* __wrap_memcpy(void*, const void*, std::size_t);
[[gnu::alias("__tsan_memset")]] void* __wrap_memset(void*, int, std::size_t);

void __ubsan_handle_type_mismatch_v1(void*, void* address) {
  fail(format("makes an access at %p that is not aligned to its type", address));
}
void __ubsan_handle_out_of_bounds(void*, std::size_t index) {
  fail(format("indexes an array out of its bounds, with %d", int(index)));
}
void __ubsan_handle_divrem_overflow(void*, std::size_t, std::size_t) { fail("divides an integer by zero"); }
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

}  // namespace foveal::emulator
