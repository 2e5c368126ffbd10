// The barriers of a CTA and of a cluster, and those in shared memory.
#include <utility>

#include "cuda/device/ptx/cluster.cuh"
#include "machine.h"

namespace foveal::emulator {
namespace {

constexpr int kMostPerPhase = (1 << 20) - 1;  // arrivals or bytes, of an mbarrier

void end_phase_if_complete(Rendezvous& barrier) {
  if (barrier.arrived == 0 || barrier.arrived < barrier.expected) return;
  barrier.arrived = 0;
  barrier.result = std::exchange(barrier.vote, false);
  ++barrier.phase;
  wake(barrier.waiters);
}

// Returns the phase that the warp has arrived in.
int arrive_at(Rendezvous& barrier) {
  const int phase = barrier.phase;
  ++barrier.arrived;
  end_phase_if_complete(barrier);
  return phase;
}

void wait_at(Rendezvous& barrier, int phase, const char* name, int id) {
  // The last warp to come need not be the first to leave.
  if (barrier.phase != phase) return give_way();
  block_on(barrier.waiters, [&] {
    return format("%s %d, which %d of %d warps have reached", name, id, barrier.arrived, barrier.expected);
  });
}

Rendezvous& named_barrier(int id, int threads) {
  if (id < 1 || id > 15 || threads < kLanes || threads % kLanes || threads > grid->launch.threads) {
    fail(format("names barrier %d for %d threads; ids run from 1 to 15, and threads come in warps", id, threads));
  }
  Rendezvous& barrier = self->cta->named[id];
  if (barrier.arrived && barrier.expected * kLanes != threads) {
    fail(format("comes to barrier %d for %d threads, but others came for %d", id, threads, barrier.expected * kLanes));
  }
  barrier.expected = threads / kLanes;
  return barrier;
}

MemoryBarrier& barrier_at(Cta& cta, u32 address) {
  const auto found = cta.barriers.find(address);
  if (found == cta.barriers.end()) fail(format("uses the mbarrier at 0x%x before it is initialised", address));
  return found->second;
}

// Returns whether it woke a thread.
bool end_phase_if_complete(MemoryBarrier& barrier) {
  ++grid->clock;
  if (barrier.missing || barrier.missing_bytes) return false;
  barrier.missing = barrier.expected;
  ++barrier.phase;
  const bool is_awaited = !barrier.waiters.empty();
  wake(barrier.waiters);
  return is_awaited;
}

void land_one_transfer(MemoryBarrier& barrier) {
  std::swap(barrier.transfers[grid->random() % barrier.transfers.size()], barrier.transfers.back());
  const auto [to, bytes] = barrier.transfers.back();
  barrier.transfers.pop_back();
  for (int at = 0; at < bytes; at += Granule::kBytes) self->cta->granule(to + at) = {.written_at = grid->clock};
  barrier.missing_bytes -= bytes;
  end_phase_if_complete(barrier);
}

}  // namespace

void leave_barriers(Warp& warp) {
  Rendezvous& of_cta = self->cta->named[0];
  Rendezvous& of_cluster = self->cta->cluster->barrier;
  --of_cta.expected;
  --of_cluster.expected;
  if (warp.cluster_phase == of_cluster.phase) --of_cluster.arrived;
  end_phase_if_complete(of_cta);
  end_phase_if_complete(of_cluster);
}

char* start_transfer(Cta& cta, u32 to, int bytes, u32 barrier) {
  MemoryBarrier& counter = barrier_at(cta, barrier);
  char* pointer = access_shared(cta, to, bytes, Access::kWrite);
  for (int at = 0; at < bytes; at += Granule::kBytes)
    cta.granule(to + at).in_flight = Granule::bits_of(0, Granule::kBytes);
  counter.transfers.push_back({to, bytes});
  wake(counter.waiters);
  return pointer;
}

}  // namespace foveal::emulator

namespace foveal::ptx {

using namespace emulator;

bool syncthreads_or(bool x) {
  warp_wide("syncthreads", x, [](Lanes<bool> lanes) {
    Rendezvous& barrier = self->cta->named[0];
    for (int lane = 0; lane < kLanes; ++lane) barrier.vote |= lanes[lane];
    wait_at(barrier, arrive_at(barrier), "CTA barrier", 0);
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = barrier.result;
  });
  return x;
}

void bar_sync(int id, int threads) {
  warp_wide("bar_sync", [&] {
    Rendezvous& barrier = named_barrier(id, threads);
    wait_at(barrier, arrive_at(barrier), "named barrier", id);
  });
}

void bar_arrive(int id, int threads) {
  warp_wide("bar_arrive", [&] {
    arrive_at(named_barrier(id, threads));
    give_way();
  });
}

void cluster_arrive() {
  warp_wide("cluster_arrive", [] {
    require_sm90("a cluster barrier");
    if (self->warp->cluster_phase >= 0) fail("arrives at the cluster barrier again before it has waited");
    ++grid->clock;
    self->warp->cluster_phase = arrive_at(self->cta->cluster->barrier);
  });
}

void cluster_wait() {
  warp_wide("cluster_wait", [] {
    if (self->warp->cluster_phase < 0) fail("waits at the cluster barrier without having arrived");
    wait_at(self->cta->cluster->barrier, std::exchange(self->warp->cluster_phase, -1), "cluster barrier", 0);
  });
}

void mbarrier_init(Mbarrier& barrier, int arrivals) {
  require_sm90("an mbarrier");
  const u32 address = shared_address(&barrier);
  access_shared(*self->cta, address, sizeof barrier, Access::kWrite);
  if (arrivals < 1 || arrivals > kMostPerPhase) fail(format("starts an mbarrier for %d arrivals", arrivals));
  MemoryBarrier& state = self->cta->barriers[address];
  if (!state.waiters.empty() || !state.transfers.empty()) fail(format("restarts the mbarrier at 0x%x in use", address));
  state = {};
  state.expected = state.missing = arrivals;
}

void fence_mbarrier_init() { require_sm90("an mbarrier"); }

void mbarrier_arrive_expect_tx(Mbarrier& barrier, int bytes) {
  const u32 address = shared_address(&barrier);
  MemoryBarrier& state = barrier_at(*self->cta, address);
  if (bytes < 0 || bytes > kMostPerPhase) fail(format("expects %d bytes on an mbarrier", bytes));
  if (state.missing == 0) {
    fail(format("arrives at the mbarrier at 0x%x, whose last phase nobody has waited for", address));
  }
  --state.missing;
  state.missing_bytes += bytes;
  // Whoever has waited for this goes first, and overwrites what was released too early.
  if (end_phase_if_complete(state)) idle();
}

void mbarrier_arrive_elected(Mbarrier& barrier, bool wanted) {
  warp_wide("mbarrier_arrive_elected", wanted, [&](Lanes<bool> lanes) {
    if (lanes[0]) mbarrier_arrive(barrier);
  });
}

void mbarrier_wait(Mbarrier& barrier, int parity) {
  const u32 address = shared_address(&barrier);
  MemoryBarrier& state = barrier_at(*self->cta, address);
  if (parity != 0 && parity != 1) fail(format("waits for parity %d, which is neither 0 nor 1", parity));
  const auto is_over = [&] { return state.phase % 2 != parity; };
  while (!is_over()) {
    if (state.transfers.empty()) {
      block_on(state.waiters, [&] {
        return format("phase %d of the mbarrier at 0x%x, which lacks %d of %d arrivals and %d bytes", state.phase,
                      address, state.missing, state.expected, state.missing_bytes);
      });
    } else {
      idle();
      while (!is_over() && !state.transfers.empty()) land_one_transfer(state);
    }
  }
}

}  // namespace foveal::ptx
