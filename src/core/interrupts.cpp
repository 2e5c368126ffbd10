#include "core/interrupts.h"

namespace foveal::core {
namespace {

// Python's poll may wait 5 ms for the interpreter's lock.
constexpr std::chrono::milliseconds kPollInterval{200};

}  // namespace

bool Interrupts::should_stop() {
  if (is_stopped_) return true;
  if (!poll_ || std::this_thread::get_id() != caller_ || Clock::now() - polled_ < kPollInterval) return false;
  try {
    poll_();
  } catch (...) {
    thrown_ = std::current_exception();
    is_stopped_ = true;
  }
  polled_ = Clock::now();
  return is_stopped_;
}

void Interrupts::throw_if_stopped() const {
  if (thrown_) std::rethrow_exception(thrown_);
}

}  // namespace foveal::core
