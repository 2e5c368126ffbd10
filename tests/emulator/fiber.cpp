#include "fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <new>
#include <vector>

namespace foveal::emulator {
namespace {

std::vector<Fiber*> spare;
Fiber* newest = nullptr;
Continuation maker;

}  // namespace

void switch_context(Continuation& from, Continuation& to) {
  if (_setjmp(from.registers) == 0) _longjmp(to.registers, 1);
}

Fiber* Fiber::take(void (*entry)()) {
  if (spare.empty()) spare.push_back(new Fiber);
  Fiber* fiber = spare.back();
  spare.pop_back();
  fiber->entry_ = entry;
  fiber->continuation = fiber->parked_;
  return fiber;
}

void Fiber::recycle(Fiber* fiber) { spare.push_back(fiber); }

Fiber::Fiber() {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (stack == MAP_FAILED) throw std::bad_alloc();
  stack_ = std::uintptr_t(stack);

  // Stacks that all began at the same offset in a page would share a few sets of the CPU's cache.
  static std::size_t made = 0;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, kStackBytes - ++made * 13 % 64 * 64};
  context.uc_link = nullptr;
  makecontext(&context, park, 0);
  newest = this;
  if (_setjmp(maker.registers) == 0) setcontext(&context);
}

// Its frame stays at the bottom of the stack, and every use of the fiber starts from there.
void Fiber::park() {
  Fiber* volatile fiber = newest;
  if (_setjmp(fiber->parked_.registers) == 0) _longjmp(maker.registers, 1);
  fiber->entry_();
}

}  // namespace foveal::emulator
