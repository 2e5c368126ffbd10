#include "cpu/kernels/kernels.h"

constinit const foveal::cpu::InstructionSet foveal::cpu::kAvx512 = FOVEAL_ISA::kKernels;
