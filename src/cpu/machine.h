// Which instruction set runs.
#pragma once

#include <vector>

#include "cpu/instruction_set.h"

namespace foveal::cpu {

// Those that this processor can run, the fastest first.
const std::vector<const InstructionSet*>& supported_instruction_sets();

// The fastest, unless the calling thread has a UseInstructionSet.
const InstructionSet& instruction_set();

// Lets a test run each of the supported sets.
class UseInstructionSet {
 public:
  explicit UseInstructionSet(const InstructionSet& set);
  ~UseInstructionSet();
  UseInstructionSet(const UseInstructionSet&) = delete;
  UseInstructionSet& operator=(const UseInstructionSet&) = delete;

 private:
  const InstructionSet* previous_;
};

}  // namespace foveal::cpu
