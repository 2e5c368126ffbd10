// Small kernels of the caller's own, such as those that put lengths and tables into the layouts that a call takes. They
// are compiled by Foveal's NVRTC and kept in its kernel cache, so the caller needs neither nvcc nor a CUDA library.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

#include "foveal/foveal.h"

namespace foveal {

// The GPU that `memory` lies on, or else the CPU, pinned memory included. It needs the CUDA driver.
Device device_of(const void* memory);

// Calls functor(i) for each i from 0 up to a count, in any order. Make it once: a loaded kernel is never unloaded.
class ForEachKernel {
 public:
  // `source` is C++20 without any #include, and defines the type that `functor` names exactly as the host does. Its
  // functions need no __device__. The first launch on each GPU compiles it.
  ForEachKernel(std::string_view source, std::string_view functor);

  // On a GPU it is queued on the context's stream, in the CUDA context that owns the workspace if there is one. On the
  // CPU it is a loop.
  template <class Functor>
  void launch(const Functor& functor, std::int64_t count, Device device, const Context& context = {}) const {
    static_assert(std::is_trivially_copyable_v<Functor>);
    const struct {
      Functor functor;
      std::int64_t count;
    } params{functor, count};
    if (launch_on_gpu(&params, count, device, context)) return;
    for (std::int64_t i = 0; i < count; ++i) functor(i);
  }

 private:
  bool launch_on_gpu(const void* params, std::int64_t count, Device device, const Context& context) const;

  std::shared_ptr<const std::string> text_;
};

}  // namespace foveal
