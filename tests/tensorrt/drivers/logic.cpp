// Drives a plugin's logic on the CPU, with nothing of TensorRT.
#include "../rig.h"

#ifdef FOVEAL_HAS_EMULATOR
#include "../../emulator/machine.h"

extern "C" foveal::cuda::Gpu* foveal_emulated_gpu(int arch, int sms, foveal::u64 seed);
extern "C" void foveal_set_buffers(const foveal::emulator::Buffer* list, int count);
#endif

namespace foveal::trt {
namespace {

class LogicDriver final : public Plugin::Driver {
 public:
  explicit LogicDriver(const Layer& created) : layer_(Layer::restore(created.spec(), created.blob())) {
    layer_.initialize();
  }

  std::vector<Buffer> outputs_for(const std::vector<Buffer>& inputs) override { return layer_.outputs_for(inputs); }
  void enqueue(Rig&, const Buffers& buffers, const Buffers& largest) override {
    enqueue_on_cpu(layer_, buffers, largest);
  }

 private:
  Layer layer_;
};

}  // namespace

std::unique_ptr<Plugin::Driver> Plugin::driver_for(const PluginSpec& spec, std::span<const GivenField> fields) {
  return std::make_unique<LogicDriver>(Layer(spec, fields));
}

// The emulator compiles the kernels' own text, and checks each access.
void Rig::run(const std::function<void(Launcher&, const View&)>& steps) {
#ifdef FOVEAL_HAS_EMULATOR
  std::vector<emulator::Buffer> memory;
  for (Block& block : blocks_) memory.push_back({"a test's buffer", block.host.data(), std::ssize(block.host), true});
  foveal_set_buffers(memory.data(), int(memory.size()));
  cuda::attach_host_gpu(foveal_emulated_gpu(80, 4, 1));
  Launcher launcher({}, {.backend = Backend::kCudaPortable});
  steps(launcher, [](const Buffer& buffer) { return buffer.view(); });
  cuda::attach_host_gpu(nullptr);
#else
  run_on_cpu(steps);
#endif
}

void* allocate_twin(std::size_t) { return nullptr; }
void free_twin(void*) {}

}  // namespace foveal::trt
