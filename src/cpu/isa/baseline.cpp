#include "cpu/kernels/kernels.h"

constinit const foveal::cpu::InstructionSet foveal::cpu::kBaseline = FOVEAL_ISA::kKernels;
