// All that a plugin's logic asks of the machine: workspace, Foveal's calls, and a few small operations to put their
// arguments in order. On a GPU each is queued on the stream, and none synchronises.
#pragma once

#include <cstddef>
#include <span>

#include "cuda/gpu.h"
#include "foveal/foveal.h"
#include "plugin/buffer.h"

namespace foveal::trt {

class Run {
 public:
  // On host memory the context names the CPU, the reference, or a CUDA backend if a host GPU is attached.
  Run(Device device, const Context& context) : device_(device), context_(context) {}

  // Touches no memory. It raises `most_bytes` to a workspace that suffices for its steps and for all smaller ones.
  static Run rehearsal(Device device, Backend backend, std::size_t& most_bytes);
  bool rehearses() const { return most_bytes_ != nullptr; }

  // Has the same addresses, but writes nothing: its steps only refuse what they would refuse before they start.
  Run dry() const;
  bool writes() const { return writes_; }

  Device device() const { return device_; }
  void* stream() const { return context_.stream; }
  cuda::Gpu* gpu() const;  // null on host memory

  // Workspace with any contents, which is the caller's for as long as this copy of the run lives.
  Tensor scratch(DType dtype, Axes shape);

  void attend(const Tensors& tensors, const Options& options);
  void attend(const Tensors& tensors, const KVCache& cache, const Options& options);
  bool fits(const Tensors& tensors, const KVCache* cache, const Options& options) const;  // in the workspace left
  void merge(std::span<const Partial> parts, const Partial& result);

  // to = from + addend + step * the last index, with any strides. `from` broadcasts. A plain copy takes any dtype.
  // Otherwise both are int32, or `to` is a float and `from` is either.
  void copy(const Tensor& to, const Tensor& from, int addend = 0, int step = 0);
  void fill(const Tensor& to, int value) { copy(to, {}, value); }

  // Entry [b, i] names the row at[b, i] + addend + step * i, of table b if there are several.
  struct Rows {
    Tensor at;  // int32 [B, S]
    int addend = 0, step = 0;
  };
  // Copies those of the rows that exist between two tables of [B or 1, rows, x, y].
  void copy_rows(const Tensor& to, const Tensor& from, const Rows& rows);

  // int32: to[i] is the sum of the first i entries of `from`, and `to` has one entry more.
  void running_sums(const Tensor& to, const Tensor& from);

  // Of equal size. Nothing is done if they are one buffer.
  void copy_unless_same(const Buffer& to, const Buffer& from);

 private:
  void attend(const Tensors& tensors, const KVCache* cache, const Options& options);

  Device device_;
  Context context_;
  bool writes_ = true;
  std::size_t taken_bytes_ = 0;
  std::size_t* most_bytes_ = nullptr;
};

}  // namespace foveal::trt
