// The kernels, as built for one instruction set.
#pragma once

#include "core/interrupts.h"
#include "cpu/task.h"

namespace foveal::cpu {

struct InstructionSet {
  const char* name;
  int lanes;       // floats in a vector
  int panel_rows;  // that prefill multiplies at once

  void (*append)(const rules::Problem&, const rules::Sequence&, Range tokens);
  void (*survey)(const rules::Problem&, const rules::Sequence&, int kv_head, float* statistics);
  void (*prefill)(const rules::Problem&, const Task&, const float* statistics, float* partials, Scratch&,
                  core::Interrupts&);
  void (*decode)(const rules::Problem&, const Task&, float* partials, Scratch&);
  void (*join)(const rules::Problem&, const Join&, const float* partials);
  void (*pool)(const rules::Problem&, const rules::Sequence&, int kv_head, int block);
  void (*find_moments)(const rules::Problem&, const rules::Sequence&, int kv_head);
  void (*route)(const rules::Problem&, const rules::Sequence&, int head, int q_block);
  void (*merge)(const rules::MergeProblem&, int sequence, int token);
};

// Only the baseline exists on every architecture: it is SSE2 on x86-64, and NEON on AArch64.
extern const InstructionSet kBaseline, kAvx2, kAvx512, kAvx512Bf16;

}  // namespace foveal::cpu
