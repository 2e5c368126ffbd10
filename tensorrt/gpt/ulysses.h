// Context parallelism. Each rank is given a share of a phase's tokens with all heads, and attends to all tokens with a
// share of the heads.
#pragma once

#include "gpt/batch.h"
#include "gpt/session.h"
#include "plugin/run.h"

namespace foveal::trt::gpt {

class Ulysses {
 public:
  // Takes its scratch from `run`, and queues nothing.
  Ulysses(const Batch& batch, const Part& phase, Run& run);

  // All of the phase's rows, from 0 on, with this rank's heads.
  Tensors tokens() const;

  // `given` is the layer's own q, k, v and out.
  void gather(const Tensors& given, const Exchange& exchange, Run& run) const;
  void scatter(const Tensors& given, const Exchange& exchange, Run& run) const;

 private:
  Tensor pieces(const Tensor& memory, Type type, Size heads) const;
  void reorder(const Tensor& shares, const Tensor& prompts, bool to_shares, Run& run) const;

  const Batch& batch_;
  const Settings& s_;
  Part phase_;
  Size fused_heads_;
  Tensor front_, back_;  // every move is from one to the other; q, k and v end up in the front
  Tensor share_offsets_, prompt_offsets_;
};

}  // namespace foveal::trt::gpt
