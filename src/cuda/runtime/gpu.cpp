// A real GPU: one context of the driver. Its modules are never unloaded, since a captured graph may still name them.
#include "cuda/runtime/gpu.h"

#include <atomic>
#include <bit>
#include <map>
#include <mutex>

#include "core/backend.h"
#include "core/errors.h"
#include "cuda/jit/compiler.h"
#include "cuda/runtime/counter_pool.h"

namespace foveal::cuda {
namespace {

constexpr int kOldestArch = 80;

std::atomic<Gpu*> attached_host_gpu = nullptr;

CUdevice device_at(int index) {
  CUdevice device = 0;
  driver().check(driver().get_device(&device, index), "find the GPU");
  return device;
}

GpuInfo info_of(int index) {
  const CUdevice device = device_at(index);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    driver().check(driver().device_attribute(&value, which, device), "describe the GPU");
    return value;
  };
  char name[256] = {};
  driver().check(driver().device_name(name, sizeof name, device), "name the GPU");
  return {.name = name,
          .arch = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                  attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          .sms = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
          .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)};
}

// The attributes only lift limits. A launch still takes no more than it asks for.
CUfunction kernel_in(CUmodule module, const char* name, const GpuInfo& gpu) {
  const Driver& api = driver();
  CUfunction kernel = nullptr;
  api.check(api.get_function(&kernel, module, name), "find a kernel in its module");
  int static_bytes = 0;
  api.check(api.function_attribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel), "inspect a kernel");
  api.check(api.set_function_attribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                       gpu.shared_bytes - static_bytes),
            "grant a kernel its shared memory");
  if (gpu.largest_cluster > 8) {
    api.check(api.set_function_attribute(kernel, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
              "grant a kernel large clusters");
  }
  return kernel;
}

// An H20, a MIG slice or a green context may have no room for clusters that a whole H100 takes. This is the largest
// size with which half of the SMs can be busy, at a CTA each. The driver tells that only of a kernel.
int largest_cluster(const GpuInfo& gpu) {
  constexpr const char* kEmptyKernel = ".version 7.8\n.target sm_90\n.address_size 64\n.entry empty() { ret; }\n";
  const Driver& api = driver();
  CUmodule module = nullptr;
  const CUresult loaded = api.load_module(&module, kEmptyKernel);
  if (loaded == CUDA_ERROR_JIT_COMPILATION_DISABLED || loaded == CUDA_ERROR_JIT_COMPILER_NOT_FOUND) return 1;
  api.check(loaded, "load a kernel");
  const CUfunction kernel = kernel_in(module, "empty", gpu);
  for (u32 size = gpu.largest_cluster; size > 1; size /= 2) {
    CUlaunchAttribute cluster{};
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {size, 1, 1};
    const CUlaunchConfig config{size, 1, 1, 256, 1, 1, u32(gpu.shared_bytes), nullptr, &cluster, 1};
    int active = 0;
    if (api.active_clusters(&active, kernel, &config) == CUDA_SUCCESS && 2 * active * int(size) >= gpu.sms)
      return int(size);
  }
  return 1;
}

class DriverGpu final : public Gpu {
 public:
  DriverGpu(int index, CUcontext context, bool is_green) : info_(info_of(index)), context_(context) {
    if (info_.arch < kOldestArch) {
      core::refuse("cuda:", index, " (", info_.name, ") is sm_", info_.arch,
                   ". Use a GPU of sm_80 or later, or the CPU.");
    }
    const ContextScope scope(context_);
    const RelaxedCaptureScope capture;
    if (is_green) {
      CUdevResource share{};
      api_.check(api_.context_resource(context_, &share, CU_DEV_RESOURCE_TYPE_SM), "count a green context's SMs");
      info_.sms = int(share.sm.smCount);
    }
    if (info_.largest_cluster > 1) info_.largest_cluster = largest_cluster(info_);
  }

  const GpuInfo& info() const override { return info_; }

  Kernel load(const KernelSource& source) override {
    const Binary binary = compile(source, info_.arch);
    const ContextScope context(context_);
    const RelaxedCaptureScope capture;

    CUmodule module = nullptr;
    api_.check(api_.load_module(&module, binary.cubin.data()), "load a kernel");
    return kernel_in(module, source.name.c_str(), info_);
  }

  Counters* counters(void* stream, Counters* offered) override {
    const ContextScope context(context_);
    return counters_.of_call(static_cast<CUstream>(stream), offered);
  }

  TensorMap encode(const TensorMapLayout& layout) override {
    const auto& [data, sizes, strides, box] = layout;
    const cuuint64_t all_sizes[] = {sizes[0], sizes[1], sizes[2], sizes[3]};
    const cuuint64_t all_strides[] = {strides[0], strides[1], strides[2]};
    const cuuint32_t steps[] = {1, 1, 1, 1};
    const ContextScope context(context_);
    CUtensorMap map{};
    api_.check(api_.encode_tensor_map(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), const_cast<void*>(data),
                                      all_sizes, all_strides, box.data(), steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),  // which fills with zeros
               "encode a tensor map");
    return std::bit_cast<TensorMap>(map);
  }

  void launch(Kernel kernel, const Launch& launch, const void* params, void* stream) override {
    const ContextScope context(context_);
    CUlaunchAttribute attributes[2]{};
    u32 count = 0;
    const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
      attributes[count].id = id;
      return attributes[count++].value;
    };
    if (launch.cluster > 1)
      add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {launch.cluster_along(0), launch.cluster_along(1), 1};
    // Older drivers cannot capture it. In a kernel that is launched without, its instructions do nothing.
    if (launch.pdl && (api_.version >= Version{12, 3} || !capture_of(static_cast<CUstream>(stream))))
      add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{.gridDimX = launch.grid[0],
                                .gridDimY = launch.grid[1],
                                .gridDimZ = launch.grid[2],
                                .blockDimX = u32(launch.threads),
                                .blockDimY = 1,
                                .blockDimZ = 1,
                                .sharedMemBytes = u32(launch.shared_bytes),
                                .hStream = static_cast<CUstream>(stream),
                                .attrs = attributes,
                                .numAttrs = count};
    void* arguments[] = {const_cast<void*>(params)};
    api_.check(api_.launch(&config, static_cast<CUfunction>(kernel), arguments, nullptr), "launch a kernel");
  }

 private:
  const Driver& api_ = driver();
  GpuInfo info_;
  CUcontext context_;
  CounterPool counters_;
};

// Null for memory of a pool or a virtual mapping, which belongs to no context, and for what the driver does not know.
CUcontext context_of(const void* memory, int index) {
  if (!memory) return nullptr;
  CUcontext context = nullptr;
  int owner = -1;
  CUpointer_attribute which[] = {CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void* values[] = {&context, &owner};
  const CUresult status = driver().pointer_attributes(2, which, values, reinterpret_cast<CUdeviceptr>(memory));
  return status == CUDA_SUCCESS && owner == index ? context : nullptr;
}

// A green context has some of the SMs, and the memory of the primary context.
CUcontext green_context_of(void* stream, int index) {
  const Driver& api = driver();
  CUgreenCtx green = nullptr;
  CUcontext context = nullptr;
  if (api.green_context_of && api.green_context_of(static_cast<CUstream>(stream), &green) == CUDA_SUCCESS && green) {
    api.check(api.from_green_context(&context, green), "enter the stream's green context");
    const ContextScope scope(context);
    CUdevice device = 0;
    api.check(api.context_device(&device), "tell the stream's GPU");
    if (device != device_at(index)) return nullptr;  // a null stream, while another GPU's context is current
  }
  return context;
}

struct OpenGpus {
  std::mutex mutex;
  std::map<int, CUcontext> primary_contexts;  // by device
  std::map<u64, DriverGpu> gpus;              // by the context's id: a new context may get a dead one's address
  std::map<int, void*> statuses;              // by device

  static OpenGpus& of_process(Device device) {
    if (device.index < 0 || device.index >= driver().devices) {
      core::refuse("the tensors are on cuda:", device.index, ", but the index must be below the number of GPUs, ",
                   driver().devices);
    }
    static OpenGpus& open = *new OpenGpus;  // never destroyed: other threads may call while the process exits
    return open;
  }

  CUcontext primary_context(int index) {
    CUcontext& context = primary_contexts[index];
    if (!context) {
      const RelaxedCaptureScope capture;
      driver().check(driver().retain_primary_context(&context, device_at(index)), "open the GPU");
    }
    return context;
  }
};

std::string describe_gpus() {
  std::string lines = "for CUDA " + driver().version.text();
  for (int index = 0; index < driver().devices; ++index) {
    const GpuInfo gpu = info_of(index);
    lines += core::join("\ncuda:", index, ": ", gpu.name, ", sm_", gpu.arch, ", ", gpu.sms, " SMs, ",
                        gpu.shared_bytes >> 10, " KB of shared memory, ", gpu.l2_bytes >> 20, " MB of L2",
                        gpu.arch < kOldestArch ? " (too old: needs sm_80)" : "");
  }
  return lines;
}

std::string or_its_error(std::string (*describe)()) {
  try {
    return describe();
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace

Gpu& open_gpu(Device device, const void* memory, void* stream) {
  OpenGpus& open = OpenGpus::of_process(device);
  const CUcontext green = green_context_of(stream, device.index);
  CUcontext context = green ? green : context_of(memory, device.index);
  const std::lock_guard lock(open.mutex);
  if (!context) context = open.primary_context(device.index);
  u64 id = 0;
  driver().check(driver().context_id(context, &id), "identify the tensors' context");
  return open.gpus.try_emplace(id, device.index, context, green != nullptr).first->second;
}

void* shared_status(Device device) {
  OpenGpus& open = OpenGpus::of_process(device);
  const std::lock_guard lock(open.mutex);
  void*& status = open.statuses[device.index];
  const ContextScope context(open.primary_context(device.index));
  return status ? status : status = allocate_zeros(sizeof(u32));
}

void attach_host_gpu(Gpu* gpu) { attached_host_gpu = gpu; }
Gpu* host_gpu() { return attached_host_gpu; }

std::string describe_machine() {
  return "Kernel compiler: " + or_its_error(describe_compiler) +
         "\nKernel cache: " + KernelCache::from_environment().describe() +
         "\nCUDA driver: " + or_its_error(describe_gpus);
}

}  // namespace foveal::cuda
