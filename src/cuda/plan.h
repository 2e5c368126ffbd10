// The launches of a call, as a list of steps. Planning reads no tensor and needs no GPU.
#pragma once

#include <memory>
#include <vector>

#include "cuda/device/counters.h"
#include "cuda/device/quantized_operands.h"
#include "cuda/jit/variant.h"
#include "cuda/target.h"

namespace foveal::cuda {

// A step takes the sequences whose Sequence::q_len lies in its `q_lens`, with all the output rows that they own. The
// attention steps of a call divide every q_len among them. The step with q_len 0 thus gets the sequences with a fault,
// and also zeroes the packed rows that belong to no sequence.
constexpr Range kEveryLength{0, kMaxTokens + 1};

struct BlockListVerdict;

struct Runtime {
  Gpu& gpu;
  void* stream;
  Counters* counters;
  char* workspace;  // the step's own part, aligned to 16 bytes. It keeps its contents until the call ends.
  const rules::Problem& call;

  // A pass leaves its results here for the prefill kernel.
  rules::Problem prepared = call;
  Quantized quantized{};
  const BlockListVerdict* verdict = nullptr;

  template <class Variant>
  void launch(const Variant& variant, const Launch& shape, const void* params) const {
    gpu.launch(kernel_of(gpu, variant), shape, params, stream);
  }
};

struct Step {
  std::size_t workspace_bytes = 0;

  virtual ~Step() = default;
  virtual void run(Runtime& runtime) const = 0;
  virtual std::string describe() const = 0;  // one line, for explain
  virtual std::vector<KernelSource> kernels() const = 0;

  // Asks the step to start beside the step before, on whichever SMs are free. Returns whether the step can.
  virtual bool overlap_previous_step() { return false; }
};

struct Plan {
  struct Omission {
    const char *what, *why;
  };

  std::vector<std::unique_ptr<Step>> steps;  // in the order of their launches
  std::vector<Omission> omissions;           // for explain

  template <class Kind>
  void add(const Kind& step) {
    steps.push_back(std::make_unique<Kind>(step));
  }

  std::size_t workspace_bytes() const;
  void run(Runtime runtime) const;
  std::string describe() const;
  std::vector<KernelSource> kernels() const;
};

}  // namespace foveal::cuda
