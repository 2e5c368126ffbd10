#include "cpu/kernels/kernels.h"

constinit const foveal::cpu::InstructionSet foveal::cpu::kAvx2 = FOVEAL_ISA::kKernels;
