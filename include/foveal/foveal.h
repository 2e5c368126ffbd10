// Foveal: attention for inference.
//
// Bad arguments throw std::invalid_argument (or TypeError, which is one) before anything is written. A failure of the
// driver or of the kernel compiler throws std::runtime_error. Every function may be called from any thread.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>

#include "foveal/options.h"
#include "foveal/tensor.h"

namespace foveal {

// A tensor has a dtype that the call cannot take.
struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

enum class Backend {
  kAuto,          // the fastest for the tensors' device; never the reference
  kReference,     // float64 loops, on host memory
  kCpu,           // SIMD kernels
  kCudaPortable,  // only instructions of sm_80
  kCudaHopper,    // also those of sm_90a, wherever they apply
};

// The size of Context::state.
inline constexpr std::size_t kStateBytes = 16384;

// A GPU cannot refuse a value that lives in its memory. It fills the affected rows with NaN, and sets one of these bits
// in Context::status, where it stays until the caller clears it.
enum Fault : int {
  kBadLength = 1,    // a length, an offset or a left padding is out of range
  kBadPage = 2,      // the page table names a page that does not exist
  kBadPosition = 4,  // a position lies outside a table
  kBadBeam = 8,      // the indirection names a beam that does not exist
  kBadScale = 16,    // a scale of an 8-bit cache or input is out of range
  kBadEntry = 32,    // an entry of a key list is out of range
};

// A GPU that this machine need not have. `foveal info` prints these figures.
struct GpuSpec {
  int arch = 0;  // 90 for sm_90
  int sms = 0;
  int shared_bytes = 0;  // the most shared memory that a CTA can have; 0 for the architecture's usual amount
};

// Where a call runs. The CPU needs none of the memory here.
struct Context {
  Backend backend = Backend::kAuto;
  void* stream = nullptr;     // a cudaStream_t
  void* workspace = nullptr;  // device memory with any contents, aligned to 16 bytes
  std::size_t workspace_size = 0;
  // Optional: kStateBytes of device memory, zeroed once, for the calls of one stream. It holds the counters through
  // which CTAs synchronise. Without it Foveal allocates them for each stream, as it always does for a captured graph.
  void* state = nullptr;
  void* status = nullptr;  // an int32 of device memory, which any calls may share; by default the start of `state`
  // Optional: called at most once, before any launch, if `workspace` is too small. It returns a workspace of that many
  // bytes, which the caller frees in stream order after the call. This saves the second plan of workspace_bytes.
  void* (*allocate)(std::size_t bytes, void* user_data) = nullptr;
  void* user_data = nullptr;
  // Optional: the functions that only plan do so for this GPU, wherever the tensors are. The others refuse it.
  std::optional<GpuSpec> gpu{};
};

// out = softmax(scores(q, k)) v.
void attention(const Tensors& tensors, const Options& options = {}, const Context& context = {});

// Rotates q and k, appends k and v to the cache, and attends to all that the cache then holds.
void cached_attention(const Tensors& tensors, const KVCache& cache, const Options& options = {},
                      const Context& context = {});

// Stores token t of k and v, which are [T, Hkv, D or Dv], in slot slots[t] = page * page size + offset of the cache, in
// the cache's format. `slots` is int32 or int64 [T], and a negative slot stores nothing. Needs no workspace.
void write_cache(const Tensor& k, const Tensor& v, const KVCache& cache, const Tensor& slots,
                 const Context& context = {});

// Writes Options::prefixes: which sequences of a paged cache begin with the same full pages. It reads only the page
// table and the lengths, on their device, so one call serves all layers of a step. Needs no workspace and no state.
void find_prefixes(const KVCache& cache, const Tensor& prefixes, const Context& context = {});

// The result of attention over some of the keys, shaped like Tensors::out and Tensors::lse.
struct Partial {
  Tensor out{}, lse{};
};
inline constexpr std::size_t kMaxPartials = 32;

// Combines results over disjoint sets of keys, in float32. Each `out` may have its own dtype, and `result.lse` may be
// absent. Needs no workspace and no state.
void merge(std::span<const Partial> parts, const Partial& result, const Context& context = {});

// The functions below only plan. They read no tensor, so data pointers may be null. A null pointer stands for one that
// is aligned to 16 bytes.

// The workspace that a call needs. A smaller call may need more, for instance to split its keys over the SMs.
std::size_t workspace_bytes(const Tensors& tensors, const Options& options = {}, const Context& context = {});
std::size_t workspace_bytes(const Tensors& tensors, const KVCache& cache, const Options& options = {},
                            const Context& context = {});

// A workspace that serves this call, and any with the same options and no more sequences, queries or keys.
std::size_t workspace_bound(const Tensors& largest, const Options& options = {}, const Context& context = {});
std::size_t workspace_bound(const Tensors& largest, const KVCache& cache, const Options& options = {},
                            const Context& context = {});

// Called on the caller's thread, with `done` = 0 and then after each kernel. It may throw, to cancel the rest.
using Progress = std::function<void(std::size_t done, std::size_t total)>;

// Puts in the disk cache every kernel that this call can need, or any with the same options and no more sequences,
// queries or keys. It compiles on all cores, and returns how many kernels the cache lacked.
std::size_t precompile(const Tensors& largest, const Options& options = {}, const Context& context = {},
                       const Progress& progress = {});
std::size_t precompile(const Tensors& largest, const KVCache& cache, const Options& options = {},
                       const Context& context = {}, const Progress& progress = {});

// The kernels that a call would run, and why each other was passed over. The wording may change.
std::string explain(const Tensors& tensors, const Options& options = {}, const Context& context = {});
std::string explain(const Tensors& tensors, const KVCache& cache, const Options& options = {},
                    const Context& context = {});

}  // namespace foveal
