// Chooses who runs. It looks for the most skewed order that is legal: a CTA runs until it must wait for another, and so
// does a warp; within a CTA the warp of highest priority goes first; and nothing asynchronous ends while a thread can
// still run.
#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "machine.h"

namespace foveal::emulator {
namespace {

constexpr int kRegistersPerSm = 65536;
constexpr int kReshuffleOdds = 32;  // against a warp getting a new priority after it has run
constexpr int kQuietRounds = 200;   // of all CTAs with nothing written, after which those who poll are stuck too

Thread& take_ready_lane(Warp& warp) {
  const int first = int(grid->random() % kLanes);
  Thread& thread = warp.threads[(first + std::countr_zero(std::rotr(warp.ready, first))) % kLanes];
  warp.ready &= ~thread.bit();
  return thread;
}

void check_nothing_in_flight(Cta& cta) {
  for (const auto& [address, barrier] : cta.barriers) {
    if (barrier.transfers.empty()) continue;
    fail(format("ends its CTA while a copy to shared address 0x%x is in flight", barrier.transfers[0].to));
  }
  for (std::size_t warp = 0; warp < cta.warps.size(); ++warp) {
    if (const std::vector<u32>& stored = cta.warps[warp].stored; !stored.empty()) {
      fail(format("ends its CTA while a TMA store of warp %zu reads shared address 0x%x", warp, stored[0]));
    }
    if (cta.warps[warp].products_started == cta.warps[warp / 4 * 4].products_started) continue;
    fail(format("ends its CTA, in which the warps of warpgroup %zu started unequal numbers of wgmmas", warp / 4));
  }
}

void run_thread() {
  grid->kernel.entry->body(grid->params);
  Warp& warp = *self->warp;
  if (!warp.products.empty()) fail("exits with a wgmma in flight");
  ++grid->clock;
  warp.exited |= self->bit();
  if (warp.exited == kAllLanes) {
    if (--self->cta->live_warps == 0) check_nothing_in_flight(*self->cta);
    leave_barriers(warp);
  }
  suspend();
}

void start(Cta& cta) {
  const cuda::Launch& launch = grid->launch;
  const EntryPoint& entry = *grid->kernel.entry;
  Cta::Kilobyte nans;  // in every format
  std::memset(&nans, 0xff, sizeof nans);
  cta.storage.assign(ceil_div(launch.shared_bytes, 1024), nans);
  cta.granules.resize(ceil_div(launch.shared_bytes, Granule::kBytes));
  cta.live_warps = cta.named[0].expected = launch.threads / kLanes;
  cta.warps.resize(cta.live_warps);
  int index = 0;
  for (Warp& warp : cta.warps) {
    warp.priority = grid->random();
    warp.registers = kRegistersPerSm / (entry.threads * entry.ctas_per_sm) / 8 * 8;
    for (Thread& thread : warp.threads) {
      thread.warp = &warp, thread.cta = &cta, thread.index = index++;
      thread.fiber = Fiber::take(run_thread);
    }
  }
}

void end(Cta& cta) {
  for (Warp& warp : cta.warps) {
    for (Thread& thread : warp.threads) Fiber::recycle(thread.fiber);
  }
  cta = Cta{};
  cta.has_ended = true;
}

Warp* first_with(Cta& cta, u32 Warp::*lanes) {
  Warp* best = nullptr;
  for (Warp& warp : cta.warps) {
    if (warp.*lanes && (!best || warp.priority > best->priority)) best = &warp;
  }
  return best;
}

void run_while_possible(Cta& cta) {
  if (cta.warps.empty()) start(cta);
  for (Warp& warp : cta.warps) warp.ready |= std::exchange(warp.polling, 0);
  for (grid->changes_cta = false; !grid->changes_cta;) {
    Warp* warp = first_with(cta, &Warp::ready);
    if (!warp && (warp = first_with(cta, &Warp::idle))) warp->ready = std::exchange(warp->idle, 0);
    if (!warp) break;
    resume(take_ready_lane(*warp));
    if (!grid->failure.empty()) throw std::runtime_error(grid->failure);
    if (grid->random() % kReshuffleOdds == 0) warp->priority = grid->random();
  }
  if (cta.live_warps == 0) end(cta);
}

// As many as the launch bounds promise, and no more, though a GPU may fit more.
std::size_t resident_clusters() {
  const cuda::Launch& launch = grid->launch;
  const int by_memory = (grid->gpu.shared_bytes + 1024) / (launch.shared_bytes + 1024);
  const int per_sm = std::min(by_memory, grid->kernel.entry->ctas_per_sm);
  return std::max(grid->gpu.sms * per_sm / launch.cluster, 1);
}

void add_cluster(u64 first_cta) {
  const cuda::Launch& launch = grid->launch;
  Cluster& cluster = grid->resident.emplace_back();
  cluster.barrier.expected = launch.cluster * launch.threads / kLanes;
  cluster.ctas.resize(launch.cluster);
  const int fast = launch.cluster_axis, slow = 1 - fast;
  for (u64 n = first_cta; Cta & cta : cluster.ctas) {
    cta.cluster = &cluster;
    cta.index[fast] = n % launch.grid[fast];
    cta.index[slow] = n / launch.grid[fast] % launch.grid[slow];
    cta.index[2] = n / launch.grid[0] / launch.grid[1];
    ++n;
  }
}

void run_round() {
  std::vector<Cta*> order;
  for (Cluster& cluster : grid->resident) {
    for (Cta& cta : cluster.ctas) {
      if (!cta.has_ended) order.insert(order.begin() + grid->random() % int(order.size() + 1), &cta);
    }
  }
  for (Cta* cta : order) run_while_possible(*cta);
  grid->resident.remove_if([](const Cluster& cluster) { return std::ranges::all_of(cluster.ctas, &Cta::has_ended); });
}

}  // namespace

void run(Grid& launch) {
  grid = &launch;
  const cuda::Launch& shape = launch.launch;
  const u64 ctas = u64(shape.grid[0]) * shape.grid[1] * shape.grid[2];
  try {
    int quiet_rounds = 0;
    for (u64 next = 0; next < ctas || !launch.resident.empty();) {
      for (; next < ctas && launch.resident.size() < resident_clusters(); next += shape.cluster) add_cluster(next);
      const u64 before = launch.clock;
      run_round();
      quiet_rounds = launch.clock == before ? quiet_rounds + 1 : 0;
      if (quiet_rounds > kQuietRounds) throw std::runtime_error(describe_deadlock());
    }
  } catch (...) {
    for (Cluster& cluster : launch.resident) std::ranges::for_each(cluster.ctas, end);
    throw;
  }
}

void resume(Thread& thread) {
  self = &thread;
  switch_context(grid->scheduler, thread.fiber->continuation);
}

void leave() {
  switch_context(self->fiber->continuation, grid->scheduler);
  __builtin_unreachable();
}

void suspend() {
  count_step();
  Continuation& own = self->fiber->continuation;
  if (!self->warp->ready) return switch_context(own, grid->scheduler);
  self = &take_ready_lane(*self->warp);
  switch_context(own, self->fiber->continuation);
}

void give_way() {
  self->warp->ready |= self->bit();
  switch_context(self->fiber->continuation, grid->scheduler);
}

void idle() {
  self->warp->idle |= self->bit();
  suspend();
}

void wake(Waiters& waiters) {
  for (Thread* thread : waiters) thread->warp->ready |= thread->bit();
  waiters.clear();
}

void change_cta() {
  if (grid->random() % 2) return;
  grid->changes_cta = true;
  give_way();
}

}  // namespace foveal::emulator
