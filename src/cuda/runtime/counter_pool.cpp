#include "cuda/runtime/counter_pool.h"

namespace foveal::cuda {

Counters* CounterPool::of_call(CUstream stream, Counters* offered) {
  if (const std::optional<Capture> capture = capture_of(stream)) return of_capture(stream, *capture);
  if (offered) return offered;
  u64 id = 0;
  driver().check(driver().stream_id(stream, &id), "identify the stream");
  const std::lock_guard lock(mutex_);
  Counters*& counters = of_streams_[id];
  return counters ? counters : counters = take();
}

Counters* CounterPool::of_capture(CUstream stream, const Capture& capture) {
  const std::lock_guard lock(mutex_);
  Loan& loan = of_captures_[{capture.id, stream}];
  if (loan.counters) return loan.counters;
  Counters* counters = take();
  const Driver& api = driver();
  const auto end = [](void* ended) { static_cast<Loan*>(ended)->has_ended = true; };
  CUuserObject object = nullptr;
  api.check(api.create_user_object(&object, &loan, end, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC), "lend counters");
  api.check(api.give_to_graph(capture.graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE), "lend counters to a graph");
  return loan.counters = counters;
}

Counters* CounterPool::take() {
  constexpr int kAtOnce = 128;  // 2 MiB, the least that the driver maps
  if (free_.empty()) {
    std::erase_if(of_captures_, [&](const auto& entry) {
      const Loan& loan = entry.second;
      return loan.has_ended && free_.emplace_back(loan.counters);
    });
  }
  if (free_.empty()) {
    auto* first = static_cast<Counters*>(allocate_zeros(kAtOnce * sizeof(Counters)));
    for (int i = 0; i < kAtOnce; ++i) free_.push_back(first + i);
  }
  Counters* counters = free_.back();
  free_.pop_back();
  return counters;
}

}  // namespace foveal::cuda
