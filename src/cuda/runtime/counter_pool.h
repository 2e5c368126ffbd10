// Hands out Counters so that no two calls which may overlap share them.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "cuda/device/counters.h"
#include "cuda/runtime/driver.h"

namespace foveal::cuda {

// The calls of one stream are in order, and so are those that one capture takes from one stream. But a graph may be
// replayed on any stream, beside its own stream's calls and other graphs, so it gets counters of its own.
class CounterPool {
 public:
  // The pool's context must be current.
  Counters* of_call(CUstream stream, Counters* offered);

 private:
  // The driver sets `has_ended` once the graph and its instances are destroyed and their replays are over.
  struct Loan {
    Counters* counters = nullptr;
    std::atomic<bool> has_ended = false;
  };

  Counters* of_capture(CUstream stream, const Capture& capture);
  Counters* take();

  std::mutex mutex_;
  std::vector<Counters*> free_;
  std::map<u64, Counters*> of_streams_;  // by id, since a new stream may get a dead one's handle
  std::map<std::pair<u64, CUstream>, Loan> of_captures_;
};

}  // namespace foveal::cuda
