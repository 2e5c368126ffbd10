// All the kernels, for the instruction set that this file is being compiled for.
#pragma once

#include "cpu/instruction_set.h"
#include "cpu/kernels/decode.h"
#include "cpu/kernels/merge.h"
#include "cpu/kernels/prefill.h"
#include "cpu/kernels/sol.h"

namespace foveal::cpu::FOVEAL_ISA {

constexpr InstructionSet kKernels{.name = kName,
                                  .lanes = kLanes,
                                  .panel_rows = kPanelRows,
                                  .append = append,
                                  .survey = survey,
                                  .prefill = prefill,
                                  .decode = decode::Kernel::run,
                                  .join = join,
                                  .pool = sol::pool,
                                  .find_moments = sol::find_moments,
                                  .route = sol::route,
                                  .merge = merge};

}  // namespace foveal::cpu::FOVEAL_ISA
