// A stack on which a function can be suspended.
#pragma once

#include <csetjmp>
#include <cstddef>
#include <cstdint>

namespace foveal::emulator {

// Where suspended code goes on.
struct Continuation {
  std::jmp_buf registers;
};

// Suspends the caller into `from`. Unlike swapcontext, it makes no system call.
void switch_context(Continuation& from, Continuation& to);

class Fiber {
 public:
  // A fiber that will run `entry`, which must not return. Fibers are costly to make, so they are kept and used again.
  static Fiber* take(void (*entry)());
  // Whatever it was running is dropped without unwinding.
  static void recycle(Fiber* fiber);

  bool stack_holds(const void* address) const { return std::uintptr_t(address) - stack_ < kStackBytes; }

  Continuation continuation{};

 private:
  static constexpr std::size_t kStackBytes = 128 << 10;

  Fiber();
  static void park();

  std::uintptr_t stack_ = 0;
  void (*entry_)() = nullptr;
  Continuation parked_{};
};

}  // namespace foveal::emulator
