// Drives a plugin's logic on the CPU, with nothing of TensorRT.
#include "../rig.h"

namespace foveal::trt {
namespace {

class LogicDriver final : public Plugin::Driver {
 public:
  explicit LogicDriver(const Layer& created) : layer_(Layer::restore(created.kind(), created.blob())) {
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

std::unique_ptr<Plugin::Driver> Plugin::driver_for(const Kind& kind, std::span<const GivenField> fields) {
  return std::make_unique<LogicDriver>(Layer(kind, fields));
}

void Rig::run(const std::function<void(Run&, const View&)>& steps) { run_on_cpu(steps); }

void* allocate_twin(std::size_t) { return nullptr; }
void free_twin(void*) {}

}  // namespace foveal::trt
