// Goes before each of the other files here.
#include "cuda/device/ptx/cluster.cuh"
#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/ptx/math.cuh"
#include "cuda/device/ptx/mma.cuh"
#include "cuda/device/ptx/tma.cuh"
#include "cuda/device/ptx/wgmma.cuh"

using namespace foveal;
using rules::Element;

struct Params {
  cuda::TensorMap map;
  const u32* input;
  u32* output;

  template <class T>
  const T* inputs() const {
    return reinterpret_cast<const T*>(input);
  }
  template <class T>
  T* outputs() const {
    return reinterpret_cast<T*>(output);
  }
};

inline int warp() { return ptx::thread() / 32; }

// Of panels with 128-byte rows and the 128-byte swizzle.
inline u64 descriptor(const void* matrix, int panel_bytes, int group_bytes = 1024) {
  return 1ULL << 62 | u64(group_bytes / 16) << 32 | panel_bytes / 16 << 16 |
         (ptx::shared_address(matrix) & 0x3ffff) / 16;
}
