// Context parallelism. Each rank is given a shard of a phase's tokens with all heads, and attends to all tokens with a
// shard of the heads.
#pragma once

#include "gpt/batch.h"
#include "gpt/session.h"
#include "plugin/launcher.h"

namespace foveal::trt::gpt {

class Ulysses {
 public:
  // Takes its scratch from `launcher`, and queues nothing.
  Ulysses(const Batch& batch, const Part& phase, Launcher& launcher);

  // All of the phase's rows, from 0 on, with this rank's heads.
  Tensors tokens() const;

  // `given` is the layer's own q, k, v and out.
  void gather(const Tensors& given, const Communicator& communicator, Launcher& launcher) const;
  void scatter(const Tensors& given, const Communicator& communicator, Launcher& launcher) const;

 private:
  Tensor pieces(const Tensor& memory, Type type, Size heads) const;
  void reorder(const Tensor& shards, const Tensor& prompts, bool to_shards, Launcher& launcher) const;

  const Batch& batch_;
  const Settings& s_;
  Part phase_;
  Size fused_heads_;
  Tensor front_, back_;  // every move is from one to the other; q, k and v end up in the front
  Tensor shard_rowsfsets_, prompt_offsets_;
};

}  // namespace foveal::trt::gpt
