// Lets a caller end a long call on the host, as Python does at Ctrl-C.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

namespace foveal::core {

// Throws to end the call. It runs on the calling thread, a few times a second, and may itself call Foveal.
using Poll = void (*)();

// One for each call. No exception may leave an OpenMP region, so the poll's exception waits here.
class Interrupts {
 public:
  explicit Interrupts(Poll poll) : poll_(poll) {}

  // Any of the call's threads may ask. Only the first of these polls.
  bool should_stop();
  bool has_stopped() const { return is_stopped_; }

  // On the calling thread, once the others have stopped.
  void throw_if_stopped() const;

 private:
  using Clock = std::chrono::steady_clock;

  const Poll poll_;
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point polled_ = Clock::now();
  std::atomic<bool> is_stopped_ = false;
  std::exception_ptr thrown_;
};

}  // namespace foveal::core
