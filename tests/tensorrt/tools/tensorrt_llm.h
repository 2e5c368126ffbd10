// A stand-in for libtensorrt_llm.so and the NCCL that it loads. It hands every call to the test that opens it.
#pragma once

#include <cstddef>
#include <memory>
#include <set>

namespace foveal::trt {

class StandIn {
 public:
  virtual ~StandIn() = default;

  virtual void record_event(void* progress, int layer) = 0;
  virtual std::shared_ptr<void*> communicator_for(const std::set<int>& group) = 0;
  virtual int send(const void* data, std::size_t bytes, int peer, void* communicator) = 0;
  virtual int receive(void* data, std::size_t bytes, int peer, void* communicator) = 0;
  virtual int end_group() = 0;
};

}  // namespace foveal::trt
