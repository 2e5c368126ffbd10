// All that a plugin's logic asks of the device: workspace, Foveal's calls, and small kernels that prepare their
// arguments. On a GPU each is queued on the stream, and none synchronises.
#pragma once

#include <cstddef>
#include <span>

#include "foveal/kernel.h"
#include "plugin/buffer.h"
#include "plugin/kernels.h"

namespace foveal::trt {

// The kernel of a functor in plugin/kernels.h or gpt/kernels.h, by its name within foveal::trt.
ForEachKernel kernel_named(std::string_view functor);

class Launcher {
 public:
  // On host memory the context names the CPU, the reference, or a CUDA backend if a host GPU is attached.
  Launcher(Device device, const Context& context) : device_(device), context_(context) {}

  // Launches nothing. It raises `most_bytes` to a workspace that suffices for its calls and for all smaller ones.
  static Launcher for_sizing(Device device, Backend backend, std::size_t& most_bytes);
  bool is_sizing() const { return most_bytes_ != nullptr; }

  // Hands out the same scratch addresses, but launches nothing. It serves to check a call before anything is written.
  Launcher dry_run() const;

  Device device() const { return device_; }
  void* stream() const { return context_.stream; }

  // Workspace with any contents, which is the caller's for as long as this copy of the launcher lives.
  Tensor scratch(DType dtype, Axes shape);

  // With a null `cache` it is foveal::attention, and otherwise cached_attention.
  void attend(const Tensors& tensors, const KVCache* cache, const Options& options) const;
  bool fits(const Tensors& tensors, const KVCache* cache, const Options& options) const;  // in the workspace left
  void merge(std::span<const Partial> parts, const Partial& result) const;

  template <class Functor>
  void for_each(std::int64_t count, const Functor& functor) const {
    static const ForEachKernel kernel = kernel_named(Functor::kName);
    if (launches_) kernel.launch(functor, count, device_, context_);
  }

  // to = from, in one dtype and with any strides. `from` broadcasts, and is zero if absent. An int32 also gains
  // addend + step * its last index.
  void copy(const Tensor& to, const Tensor& from, int addend = 0, int step = 0) const;
  void zero(const Tensor& to) const { copy(to, {}); }

  // Entry [b, i] names the row at[b, i] + addend + step * i, of table b if there are several.
  struct Rows {
    Tensor at;  // int32 [B, S]
    int addend = 0, step = 0;
  };
  // Copies those of the rows that exist between two tables of [B or 1, rows, x, y].
  void copy_rows(const Tensor& to, const Tensor& from, const Rows& rows) const;

  // Of equal size. Nothing is done if they are one buffer.
  void copy_unless_same(const Buffer& to, const Buffer& from) const;

 private:
  Device device_;
  Context context_;
  bool launches_ = true;
  std::size_t taken_bytes_ = 0;
  std::size_t* most_bytes_ = nullptr;
};

}  // namespace foveal::trt
