// The state of a running launch. One host thread runs all of it, and only one launch runs at a time.
//
// An asynchronous operation moves its data at once, but its result stays *in flight* for as long as the kernel's waits
// allow, and to touch it meanwhile is a fault.
#pragma once

#include <array>
#include <deque>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "builtins.h"
#include "cuda/runtime/gpu.h"
#include "fiber.h"

namespace foveal::emulator {

constexpr int kLanes = 32;
constexpr u32 kAllLanes = ~0U;
constexpr u32 kSharedBase = 1024;  // the shared address of a kernel's first byte: the system keeps those before it

struct Warp;
struct Cta;
struct Cluster;

struct Thread {
  Warp* warp = nullptr;
  Cta* cta = nullptr;
  Fiber* fiber = nullptr;
  int index = 0;
  int steps = 0;  // accesses and waits so far
  u64 proxy_fence_at = 0;
  bool has_touched_global = false;

  struct Copy {
    u32 to;
    int bytes, group;
  };
  std::vector<Copy> copies;  // of cp.async, oldest first
  int copy_groups = 0;

  int lane() const { return index & (kLanes - 1); }
  u32 bit() const { return 1U << lane(); }
};

using Waiters = std::vector<Thread*>;

// The registers that wgmma is writing. They hold kInFlightBits until `products` is back to zero.
struct Accumulator {
  std::array<float*, kLanes> registers{};
  int count = 0, products = 0;
  std::vector<float> sums;  // [column][16 rows]
  std::string race;
};

// A warp's quarter of a wgmma that has not been waited for.
struct Product {
  Accumulator* accumulator = nullptr;
  int group = 0;
  u64 started_at = 0;
  std::vector<u32> reads;  // the shared addresses of its operands' granules
  std::array<const uint4*, kLanes> a_registers{};
  std::array<uint4, kLanes> a_values{};
};

struct Warp {
  std::array<Thread, kLanes> threads;
  u32 priority = 0;

  // Sets of lanes. An idle one goes on when no lane of the CTA is ready, and a polling one after other CTAs have run.
  u32 ready = kAllLanes, idle = 0, polling = 0, exited = 0;

  // The warp-wide call that lanes are gathering in.
  const char* call = nullptr;
  u32 arrived = 0;
  std::array<void*, kLanes> operands{};

  int registers = 0;       // per thread
  int cluster_phase = -1;  // that it has arrived in and not yet waited for

  std::list<Accumulator> accumulators;
  std::deque<Product> products;
  int product_groups = 0, products_started = 0;
  std::string race;  // that spoiled the accumulators which hold kRacedBits

  std::vector<u32> stored;  // the shared addresses of the granules that its TMA stores may still read
};

// A barrier that counts warps.
struct Rendezvous {
  int expected = 0, arrived = 0, phase = 0;
  bool vote = false, result = false;
  Waiters waiters;
};

struct MemoryBarrier {
  struct Transfer {
    u32 to;
    int bytes;
  };
  int expected = 0, missing = 0, missing_bytes = 0, phase = 0;
  std::vector<Transfer> transfers;
  Waiters waiters;
};

// What is known of 16 bytes of shared memory.
struct Granule {
  static constexpr int kBytes = 16;

  u64 written_at = 0;
  const Thread* writer = nullptr;  // the last; null for TMA
  int stores = 0;                  // of TMA, that may still read it
  u16 in_flight = 0;               // a bit for each byte that a copy will write

  static u16 bits_of(u32 address, int bytes) { return u16(((1 << bytes) - 1) << address % kBytes); }

  // Whether TMA and wgmma may miss what it holds.
  bool lacks_proxy_fence() const { return writer && writer->proxy_fence_at < written_at; }
};

struct Cta {
  struct alignas(1024) Kilobyte {
    char bytes[1024];
  };

  Cluster* cluster = nullptr;
  std::array<u32, 3> index{};
  std::vector<Warp> warps;  // none before it starts and after it ends
  int live_warps = 0;
  bool has_ended = false;

  std::vector<Kilobyte> storage;
  std::vector<Granule> granules;

  std::array<Rendezvous, 16> named;
  std::map<u32, MemoryBarrier> barriers;  // by shared address
  int spare_registers = 0;
  Waiters register_waiters;

  char* shared() { return reinterpret_cast<char*>(storage.data()); }
  Granule& granule(u32 address) { return granules[(address - kSharedBase) / Granule::kBytes]; }
};

struct Cluster {
  std::vector<Cta> ctas;
  Rendezvous barrier;
};

// Global memory that kernels may touch.
struct Buffer {
  char name[32];
  const char* data;
  i64 bytes;
  bool writable;
};

struct Kernel {
  std::string name, path;
  const EntryPoint* entry = nullptr;
};

struct Grid {
  const cuda::GpuInfo& gpu;
  const Kernel& kernel;
  const cuda::Launch& launch;
  const void* params;
  const std::vector<Buffer>& buffers;
  u64 random_state;

  u64 clock = 1;  // counts writes and arrivals, so it stands still in a deadlock
  std::list<Cluster> resident{};
  Continuation scheduler{};
  bool changes_cta = false, is_stuck = false;
  std::string failure{};

  u32 random() {
    random_state = random_state * 6364136223846793005ULL + 1442695040888963407ULL;
    return u32(random_state >> 32);
  }
};

#pragma GCC visibility push(hidden)
inline Grid* grid = nullptr;
inline Thread* self = nullptr;
#pragma GCC visibility pop

// ---- report.cpp ----

[[gnu::format(printf, 1, 2)]] std::string format(const char* pattern, ...);

// Ends the launch, with a message that also says who the calling thread is and where in the kernel.
[[noreturn]] void fail(const std::string& what);
void require_sm89(const char* instruction);
void require_sm90(const char* instruction);

// In a deadlock, each thread is resumed once to say what it waits for. It never goes on.
[[noreturn]] void testify(const std::string& awaited);
std::string describe_deadlock();

// ---- scheduler.cpp ----

// Runs the launch to its end, or throws std::runtime_error.
void run(Grid& launch);
void resume(Thread& thread);  // from the scheduler
[[noreturn]] void leave();    // to it, for good

// Each lets other threads run first.
void suspend();     // until something makes this one ready
void give_way();    // the warps of higher priority
void idle();        // all of the CTA that can
void change_cta();  // now and then, those of other CTAs, to see what this one has just published
void wake(Waiters& waiters);

inline void count_step() {
  constexpr int kMostSteps = 1 << 24;
  if (++self->steps > kMostSteps) fail("seems to loop forever");
}

// `awaited` returns words for a deadlock's report.
template <class Awaited>
void block(Awaited awaited) {
  suspend();
  if (grid->is_stuck) testify(awaited());
}

template <class Awaited>
void block_on(Waiters& waiters, Awaited awaited) {
  waiters.push_back(self);
  block(awaited);
}

// Every lane's operands of a warp-wide call.
template <class Operands>
struct Lanes {
  Warp& warp;
  Operands& operator[](int lane) const { return *static_cast<Operands*>(warp.operands[lane]); }
};

// Gathers the warp. The last lane to come runs `action` for all, and may block in it.
template <class Operands, class Action>
void warp_wide(const char* call, Operands& operands, Action action) {
  Warp& warp = *self->warp;
  if (warp.arrived && warp.call != call) fail(format("calls %s while lanes of its warp are in %s", call, warp.call));
  warp.call = call;
  warp.operands[self->lane()] = &operands;
  warp.arrived |= self->bit();
  if (warp.arrived != kAllLanes) {
    return block([&] {
      return warp.arrived == kAllLanes ? "" : format("lanes 0x%08x of the warp to join %s", ~warp.arrived, call);
    });
  }
  action(Lanes<Operands>{warp});
  warp.arrived = 0;
  warp.ready = ~self->bit();
}

template <class Action>
void warp_wide(const char* call, Action action) {
  int nothing = 0;
  warp_wide(call, nothing, [&](Lanes<int>) { action(); });
}

// ---- barriers.cpp ----

// A warp that has exited counts as arrived in the barriers of its CTA and its cluster.
void leave_barriers(Warp& warp);
// Marks `bytes` at `to` as in flight, until a thread needs them to get past the barrier. Returns where they go.
char* start_transfer(Cta& cta, u32 to, int bytes, u32 barrier);

// ---- memory.cpp ----

// Bit patterns of NaN that mark accumulators. A kernel that reads one fails.
constexpr u32 kInFlightBits = 0x7fd1f117, kRacedBits = 0x7fdbad00;

enum class Access { kRead, kWrite };

void check_alignment(u64 address, int alignment, const char* what);
void check_global(const void* address, i64 bytes, Access access);
// These return the host's pointer. The first checks only bounds; the second also what is in flight.
char* locate_shared(Cta& cta, u32 address, i64 bytes);
char* access_shared(Cta& cta, u32 address, i64 bytes, Access access);
// Any kind of memory.
void check_access(const void* address, i64 bytes, Access access);

// ---- copies.cpp, compiler.cpp ----

// Within 1024 bytes, the 16-byte chunk c of the 128-byte row r lies at chunk c XOR r.
constexpr u32 swizzle(u32 address) { return address ^ (address >> 3 & 0x70); }

cuda::TensorMap encode(const cuda::TensorMapLayout& layout);
Kernel compile(const cuda::KernelSource& source);

struct Output {
  bool succeeded;
  std::string text;
};
Output run_command(const std::string& command);

}  // namespace foveal::emulator
