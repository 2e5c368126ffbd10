// Who a thread is, the exchanges within a warp, and atomics.
#include "cuda/device/ptx/thread.cuh"

#include <utility>

#include "machine.h"

namespace foveal::emulator {
namespace {

template <class Change>
u32 atomic(u32* word, Change change) {
  count_step();
  check_alignment(u64(word), 4, "an atomic word");
  check_access(word, 4, Access::kWrite);
  const u32 old = std::exchange(*word, change(*word));
  change_cta();
  return old;
}

template <class Combine>
int reduce(int x, Combine combine) {
  warp_wide("redux", x, [&](Lanes<int> lanes) {
    int all = lanes[0];
    for (int lane = 1; lane < kLanes; ++lane) all = combine(all, lanes[lane]);
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = all;
  });
  return x;
}

void check_register_count(int count, bool is_right_way) {
  require_sm90("setmaxnreg");
  if (is_right_way && count % 8 == 0 && count >= 24 && count <= 256) return;
  fail(format("cannot go from %d to %d registers with this setmaxnreg", self->warp->registers, count));
}

}  // namespace

char* shared_memory() { return self->cta->shared(); }

u32 shuffle(u32 x, int from_lane) {
  struct Exchange {
    u32 given, taken;
    int from;
  } own{x, 0, from_lane & (kLanes - 1)};
  warp_wide("a shuffle", own, [](Lanes<Exchange> lanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane].taken = lanes[lanes[lane].from].given;
  });
  return own.taken;
}

void setmaxnreg_dec(int count) {
  warp_wide("setmaxnreg.dec", [&] {
    check_register_count(count, count <= self->warp->registers);
    self->cta->spare_registers += std::exchange(self->warp->registers, count) - count;
    wake(self->cta->register_waiters);
  });
}

void setmaxnreg_inc(int count) {
  warp_wide("setmaxnreg.inc", [&] {
    Cta& cta = *self->cta;
    const int more = count - self->warp->registers;
    check_register_count(count, more >= 0);
    while (cta.spare_registers < more) {
      block_on(cta.register_waiters, [&] { return format("%d more registers each", more); });
    }
    cta.spare_registers -= more;
    self->warp->registers = count;
  });
}

}  // namespace foveal::emulator

namespace foveal::ptx {

using namespace emulator;

int thread() { return self->index; }
int cta(int axis) { return int(self->cta->index[axis]); }
int ctas(int axis) { return int(grid->launch.grid[axis]); }

u32 shared_address(const void* pointer) { return u32(u64(pointer) - u64(self->cta->shared())) + kSharedBase; }

void assume(bool fact) {
  if (!fact) fail("assumes what is not so");
}

void syncwarp() {
  warp_wide("syncwarp", [] {});
}

u32 vote_ballot(bool x) {
  u32 votes = x ? self->bit() : 0;
  warp_wide("a vote", votes, [](Lanes<u32> lanes) {
    u32 all = 0;
    for (int lane = 0; lane < kLanes; ++lane) all |= lanes[lane];
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = all;
  });
  return votes;
}

int redux_add(int x) {
  return reduce(x, [](u32 a, u32 b) { return int(a + b); });
}
int redux_max(int x) { return reduce(x, max<int>); }

bool elect_sync() {
  warp_wide("elect", [] { require_sm90("elect"); });
  return self->lane() == 0;
}

void griddep_wait() {
  require_sm90("griddepcontrol");
  if (self->has_touched_global) fail("waits for earlier kernels after it has touched global memory");
}
void griddep_wait_at_exit() { require_sm90("griddepcontrol"); }
void griddep_launch_dependents() { require_sm90("griddepcontrol"); }

// The lanes of a warp that poll together see the same value, as on a GPU.
u32 ld_acquire(const u32* counter) {
  check_alignment(u64(counter), 4, "a polled word");
  self->warp->polling |= self->bit();
  block([&] { return format("the global word at %p to change", static_cast<const void*>(counter)); });
  check_access(counter, 4, Access::kRead);
  return *counter;
}

u32 atom_add(u32* word, u32 x) {
  return atomic(word, [&](u32 old) { return old + x; });
}
void atom_or(u32* word, u32 bits) {
  atomic(word, [&](u32 old) { return old | bits; });
}
u32 atom_inc_acq_rel(u32* counter, u32 last) {
  return atomic(counter, [&](u32 old) { return old >= last ? 0 : old + 1; });
}

}  // namespace foveal::ptx
