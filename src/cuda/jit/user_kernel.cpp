// foveal/kernel.h: wraps the caller's functor in a grid-stride loop, which then loads and launches like any variant.
#include "core/errors.h"
#include "cuda/jit/variant.h"
#include "cuda/runtime/driver.h"
#include "foveal/kernel.h"

namespace foveal {
namespace {

constexpr int kThreads = 256;
constexpr i64 kMostCtas = 1 << 16;

// Params is the struct of ForEachKernel::launch.
constexpr std::string_view kLoop = R"(
#include "cuda/device/ptx/thread.cuh"
namespace foveal::for_each {
struct Params { Functor functor; i64 count; };
FOVEAL_KERNEL(foveal_for_each, Params, kThreads, 1) {
  const i64 threads = i64{ptx::ctas()} * kThreads;
  for (i64 i = i64{ptx::cta()} * kThreads + ptx::thread(); i < params.count; i += threads) params.functor(i);
}
}
)";

struct ForEachVariant {
  std::shared_ptr<const std::string> text;

  bool operator==(const ForEachVariant&) const = default;
};

cuda::KernelSource source_of(const ForEachVariant& variant) { return {"foveal_for_each", *variant.text}; }

}  // namespace

Device device_of(const void* memory) {
  unsigned type = 0;  // stays 0 for memory that the driver does not know
  int index = 0;
  CUpointer_attribute which[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void* values[] = {&type, &index};
  const cuda::Driver& api = cuda::driver();
  api.check(api.pointer_attributes(2, which, values, reinterpret_cast<CUdeviceptr>(memory)), "locate a pointer");
  return type == CU_MEMORYTYPE_DEVICE ? Device::cuda(index) : Device{};
}

ForEachKernel::ForEachKernel(std::string_view source, std::string_view functor)
    : text_(std::make_shared<std::string>(
          core::join(source, "\nusing FovealFunctor = ", functor, ";\nnamespace foveal::for_each {\n",
                     "using Functor = FovealFunctor;\nconstexpr int kThreads = ", kThreads, ";\n}", kLoop))) {}

bool ForEachKernel::launch_on_gpu(const void* params, std::int64_t count, Device device, const Context& context) const {
  if (count < 0) core::refuse("count is ", count, "; it must be at least 0");
  if (context.gpu) core::refuse("gpu is given, which serves only to plan; leave it out");
  const bool on_host = device.kind == Device::Kind::kCpu;
  const bool names_cuda = context.backend == Backend::kCudaPortable || context.backend == Backend::kCudaHopper;
  if (on_host ? names_cuda && !cuda::host_gpu() : !names_cuda && context.backend != Backend::kAuto) {
    core::refuse("backend is ", context.backend, ", but the device is ", device, "; choose auto");
  }
  if (count == 0 || (on_host && !names_cuda)) return false;
  cuda::Gpu& gpu = on_host ? *cuda::host_gpu() : cuda::open_gpu(device, context.workspace, context.stream);
  const auto ctas = static_cast<u32>(min(ceil_div<i64>(count, kThreads), kMostCtas));
  gpu.launch(cuda::kernel_of(gpu, ForEachVariant{text_}), {.grid = {ctas, 1, 1}, .threads = kThreads}, params,
             context.stream);
  return true;
}

}  // namespace foveal
