// What the host side of every kernel family is built from. A family called x has a header that offers
//
//   const char* x_obstacle(problem, target)    why it cannot take the problem, or null; absent if it takes any
//   XPlan plan_x(problem, target, q_lens)      a pure function, which reads no tensor; XPlan has `workspace_bytes`
//   void run(plan, problem, runtime)           its launches
//   std::string describe(plan)                 one line, for explain
//   KernelSource source_of(variant)
//
// A launch takes the sequences whose Sequence::q_len lies in `q_lens`, with all the output rows that they own. The
// launches of a call share out every q_len from 0 on. The one that takes 0 thus gets the sequences with a fault, and it
// also clears the packed rows that belong to no sequence.
#pragma once

#include <deque>
#include <initializer_list>
#include <mutex>
#include <string>
#include <string_view>

#include "cuda/device/counters.h"
#include "cuda/runtime/gpu.h"
#include "rules/problem.h"

namespace foveal::cuda {

// A GPU, and what a call may use of it beyond the instructions of sm_80.
struct Target {
  const GpuInfo& gpu;
  bool fp8 = false;         // products of E4M3
  bool tma = false;         // bulk tensor copies
  bool wgmma = false;       // warpgroup products
  bool pdl = false;         // programmatic dependent launch
  int largest_cluster = 1;  // of CTAs

  // The backend cuda-portable keeps FP8, since its results would change without.
  static Target portable(const GpuInfo& gpu) { return {.gpu = gpu, .fp8 = gpu.arch >= 89}; }
  static Target of(const GpuInfo& gpu) {
    if (gpu.arch < 90) return portable(gpu);
    return {gpu, true, true, gpu.arch == 90, true, gpu.largest_cluster};
  }
};

constexpr Range kEveryLength{0, kMaxTokens + 1};

struct Runtime {
  Gpu& gpu;
  void* stream;
  char* workspace;  // aligned to 16 bytes
  Counters* counters;

  Runtime after(std::size_t bytes) const {
    return {gpu, stream, workspace + round_up<std::size_t>(bytes, 16), counters};
  }
};

// The most keys that a query sees before its own, sink tokens aside. kMaxTokens if nothing bounds them.
int most_earlier_keys(const rules::Problem& problem);

// Whether `channels` elements of every row can be moved 16 bytes at a time. An absent view can.
bool has_aligned_rows(const rules::View& view, int channels, rules::Element element);

// Whether the bytes of every row of an 8-bit or 4-bit tensor can be moved `bytes` at a time.
bool has_aligned_codes(const rules::View& view, int bytes);

// Whether the second pool, if there is one, starts at a multiple of `bytes`. Its strides are the first's.
bool has_aligned_second_pool(const rules::Problem& problem, int bytes = 16);

// Whether the rows of Problem::k and v, in either pool, can be moved 16 bytes at a time.
bool has_aligned_keys_and_values(const rules::Problem& problem);

// Whether 8 channels of the output, or 4 of float32, can be stored at once.
bool has_aligned_output(const rules::Problem& problem);

// A field of a variant, with its value as C++.
struct Field {
  Field(std::string_view name, int value);
  Field(std::string_view name, bool value);
  Field(std::string_view name, rules::Element value);
  Field(std::string_view name, rules::RopeStyle value);
  Field(std::string_view name, rules::BitLayout value);
  Field(std::string_view name, const rules::Features& value);
  Field(std::string_view name, std::initializer_list<Field> members);

  std::string text;
};

// Defines `constexpr Type kVariant{fields}` in foveal::cuda, between two headers of cuda/kernels/: <kernel>.h, which
// declares the type and the kernel's parameters, and <kernel>.cuh, which defines the entry point foveal_<kernel>.
KernelSource variant_source(std::string_view kernel, std::string_view type, std::initializer_list<Field> fields);

// The loaded kernel of a variant. A process meets few, so a list is the fastest table.
template <class Variant>
Gpu::Kernel kernel_of(Gpu& gpu, const Variant& variant) {
  struct Entry {
    Entry(const Gpu* gpu, const Variant& variant) : gpu(gpu), variant(variant) {}
    const Gpu* gpu;
    Variant variant;
    Gpu::Kernel kernel = nullptr;
    std::mutex loading;  // so that one thread compiles it, while those that need others go on
  };
  static std::mutex mutex;
  static auto& entries = *new std::deque<Entry>;  // never destroyed: other threads may call while the process exits

  Entry& entry = [&]() -> Entry& {
    const std::lock_guard lock(mutex);
    for (Entry& known : entries) {
      if (known.gpu == &gpu && known.variant == variant) return known;
    }
    return entries.emplace_back(&gpu, variant);
  }();
  const std::lock_guard lock(entry.loading);
  if (!entry.kernel) entry.kernel = gpu.load(source_of(variant));
  return entry.kernel;
}

}  // namespace foveal::cuda
