#include "cpu/machine.h"

#include <utility>

namespace foveal::cpu {
namespace {

thread_local const InstructionSet* chosen = nullptr;

std::vector<const InstructionSet*> detect() {
  std::vector<const InstructionSet*> sets;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // F16C is older than both
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  if (avx512 && __builtin_cpu_supports("avx512bf16")) sets.push_back(&kAvx512Bf16);
  if (avx512) sets.push_back(&kAvx512);
  if (avx2) sets.push_back(&kAvx2);
#endif
  sets.push_back(&kBaseline);
  return sets;
}

}  // namespace

const std::vector<const InstructionSet*>& supported_instruction_sets() {
  static const std::vector<const InstructionSet*> sets = detect();
  return sets;
}

const InstructionSet& instruction_set() { return chosen ? *chosen : *supported_instruction_sets().front(); }

UseInstructionSet::UseInstructionSet(const InstructionSet& set) : previous_(std::exchange(chosen, &set)) {}
UseInstructionSet::~UseInstructionSet() { chosen = previous_; }

}  // namespace foveal::cpu
