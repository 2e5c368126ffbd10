// What the plugin takes from the TensorRT-LLM that runs in the same process. It is looked up at run time, and only by
// the modes that need it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

namespace foveal::trt::gpt {

// Connects the ranks of a cp_group.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  // Piece p of `sent` goes to rank p, and piece p of `received` comes from it. It is queued on the stream.
  virtual void all_to_all(const void* sent, void* received, std::size_t piece_bytes, void* stream) const = 0;
};

// NCCL, on the session's communicator for these ranks. It waits for all of them.
std::unique_ptr<Communicator> open_communicator(std::span<const int> group);

// Tells a ContextProgress that a layer's prefill is queued.
using RecordProgress = std::function<void(int layer, void* stream)>;
RecordProgress bind_progress(void* progress);

}  // namespace foveal::trt::gpt
