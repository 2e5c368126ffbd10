// All that a plugin's logic asks of the machine: workspace, Foveal's calls, and a few small operations to put their
// arguments in order. On a GPU each is queued on the stream, and none synchronises.
#pragma once

#include <cstddef>
#include <span>

#include "foveal/foveal.h"
#include "plugin/buffer.h"

namespace foveal::trt {

class Run {
 public:
  // On host memory the context names the CPU, the reference, or a CUDA backend if a host GPU is attached.
  Run(Device device, const Context& context) : device_(device), context_(context) {}

  // A run that touches no memory, and finds the workspace that suffices for its steps and for all smaller ones.
  static Run rehearsal(Device device, Backend backend);
  bool rehearses() const { return rehearses_; }
  std::size_t workspace_bytes() const { return most_bytes_; }

  Device device() const { return device_; }
  void* stream() const { return context_.stream; }

  // Workspace with any contents, which is the caller's until the run ends.
  Tensor scratch(DType dtype, Axes shape);

  void attend(const Tensors& tensors, const Options& options);
  void attend(const Tensors& tensors, const KVCache& cache, const Options& options);
  void merge(std::span<const Partial> parts, const Partial& result);

  // to = from + addend, with any strides; axes of `from` of size 1 broadcast. Both have one dtype, or else each is
  // int32, float32, float16 or bfloat16, as they also must be for an addend.
  void copy(const Tensor& to, const Tensor& from, int addend = 0);
  void fill(const Tensor& to, int value);

  // int32: to[i] is the sum of the first i entries of `from`, and `to` has one entry more.
  void running_sums(const Tensor& to, const Tensor& from);

  // Of equal size. Nothing is done if they are one buffer.
  void copy_unless_same(const Buffer& to, const Buffer& from);

 private:
  bool on_gpu() const;
  Context rest_of_workspace() const;

  Device device_;
  Context context_;
  bool rehearses_ = false;
  std::size_t taken_bytes_ = 0, most_bytes_ = 0;
};

}  // namespace foveal::trt
