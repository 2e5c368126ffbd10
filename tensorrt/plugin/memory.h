// The little that plugins do with a GPU's memory themselves, in the calling thread's context.
#pragma once

#include <cstddef>

#include "foveal/tensor.h"

namespace foveal::trt {

void copy_on_stream(void* to, const void* from, std::size_t bytes, void* stream);

// Context::state, on the current GPU. It is zero, for every stream, once the constructor returns.
class StateBuffer {
 public:
  StateBuffer();
  StateBuffer(const StateBuffer&) = delete;
  StateBuffer& operator=(const StateBuffer&) = delete;
  ~StateBuffer();

  Device device() const { return device_; }
  void* data() const { return data_; }

 private:
  Device device_;
  void* data_ = nullptr;
};

}  // namespace foveal::trt
