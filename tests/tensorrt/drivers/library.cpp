// The test host. It opens the built library as TensorRT would, and takes each plugin through the calls of a builder and
// then of a runtime. With no GPU it stops short of enqueue, and runs the layer that the library stored on the CPU.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>

#include "../rig.h"
#include "gpu.h"

namespace foveal::trt {
namespace {

namespace nv = nvinfer1;

// Keeps the errors, until a call's result says that there are some.
class Log final : public nv::ILogger, public nv::ILoggerFinder {
 public:
  nv::ILogger* findLogger() override { return this; }
  void log(Severity, const char* message) noexcept override { text_ += message; }

  void check(bool succeeded) {
    if (succeeded && text_.empty()) return;
    if (text_.empty()) throw std::logic_error("a call failed, and logged nothing");
    throw std::invalid_argument(std::exchange(text_, {}));
  }

 private:
  std::string text_;
};

Log errors;

std::span<nv::IPluginCreatorInterface* const> open_library() {
  setenv("FOVEAL_TENSORRT_REPLACE", "AttentionPlugin,GPTAttention", /*overwrite=*/1);
  const char* path = std::getenv("FOVEAL_TENSORRT_LIBRARY");
  void* library = dlopen(path ? path : FOVEAL_TENSORRT_LIBRARY, RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  reinterpret_cast<void (*)(nv::ILoggerFinder*)>(cuda::find_symbol(library, "setLoggerFinder"))(&errors);
  std::int32_t count = 0;
  const auto get_creators = reinterpret_cast<nv::IPluginCreatorInterface* const* (*)(std::int32_t&)>(
      cuda::find_symbol(library, "getCreators"));
  nv::IPluginCreatorInterface* const* first = get_creators(count);
  return {first, std::size_t(count)};
}

template <class Creator>
Creator& creator_of(const PluginSpec& spec, std::string_view interface) {
  static const auto creators = open_library();
  for (nv::IPluginCreatorInterface* each : creators) {
    if (each->getInterfaceInfo().kind != interface) continue;
    auto& creator = static_cast<Creator&>(*each);
    if (creator.getPluginName() != std::string_view(spec.identity.name)) continue;
    EXPECT_STREQ(creator.getPluginNamespace(), spec.identity.name_space);
    EXPECT_STREQ(creator.getPluginVersion(), "1");
    EXPECT_EQ(creator.getFieldNames()->nbFields, std::ssize(spec.fields) + std::ssize(spec.identity.later_fields));
    return creator;
  }
  throw std::logic_error(std::string("the library has no ") + spec.identity.name);
}

// Works expressions out at once, since every size is known.
class Builder final : public nv::IExprBuilder, nv::apiv::VExprBuilder {
 public:
  Builder() { mImpl = this; }

  const nv::IDimensionExpr* constant(std::int64_t value) override { return &sizes_.emplace_back(value); }
  const nv::IDimensionExpr* operation(nv::DimensionOperation op, const nv::IDimensionExpr& first,
                                      const nv::IDimensionExpr& second) override {
    const std::int64_t a = first.getConstantValue(), b = second.getConstantValue();
    if (op == nv::DimensionOperation::kCEIL_DIV) return constant((a + b - 1) / b);
    EXPECT_TRUE(op == nv::DimensionOperation::kSUM || op == nv::DimensionOperation::kPROD);
    return constant(op == nv::DimensionOperation::kSUM ? a + b : a * b);
  }
  const nv::IDimensionExpr* declareSizeTensor(int, const nv::IDimensionExpr&, const nv::IDimensionExpr&) override {
    return nullptr;
  }

 private:
  struct Size final : nv::IDimensionExpr, nv::apiv::VDimensionExpr {
    explicit Size(std::int64_t size) : value(size) { mImpl = this; }
    bool isConstant() const override { return true; }
    std::int64_t getConstantValue() const override { return value; }
    bool isSizeTensor() const override { return false; }
    std::int64_t value;
  };
  std::deque<Size> sizes_;
};

// Of the inputs, and then of the outputs.
struct Descriptions {
  explicit Descriptions(const Buffers& buffers)
      : inputs(int(buffers.inputs.size())), outputs(int(buffers.outputs.size())) {
    for (const std::vector<Buffer>* side : {&buffers.inputs, &buffers.outputs}) {
      for (const Buffer& buffer : *side) {
        nv::Dims dims{buffer.rank(), {}}, open = dims;
        std::ranges::copy(buffer.shape, dims.d);
        std::fill_n(open.d, open.nbDims, -1);
        plain.push_back({dims, nv::DataType(buffer.type), nv::TensorFormat::kLINEAR, 1});
        dynamic.push_back(
            {.desc = {open, plain.back().type, plain.back().format, 1}, .min = dims, .max = dims, .opt = dims});
      }
    }
  }

  int inputs, outputs;
  std::vector<nv::PluginTensorDesc> plain;
  std::vector<nv::DynamicPluginTensorDesc> dynamic;
};

class Host : public Plugin::Driver {
 public:
  explicit Host(const PluginSpec& spec) : spec_(spec) {}

  std::vector<Buffer> outputs_for(const std::vector<Buffer>& inputs) final {
    Builder builder;
    std::vector<nv::DataType> types;
    std::vector<nv::DimsExprs> shapes;
    for (const Buffer& input : inputs) {
      types.push_back(nv::DataType(input.type));
      nv::DimsExprs& shape = shapes.emplace_back();
      for (const std::int64_t size : input.shape) shape.d[shape.nbDims++] = builder.constant(size);
    }
    std::vector<Buffer> outputs;
    for (const auto& [type, shape] : infer(types, shapes, builder)) {
      Buffer& output = outputs.emplace_back(Buffer{.type = Type(type)});
      for (int axis = 0; axis < shape.nbDims; ++axis) output.shape.push_back(shape.d[axis]->getConstantValue());
    }
    return outputs;
  }

  void enqueue(Rig& rig, const Buffers& buffers, const Buffers& largest) final {
    const Descriptions now(buffers);
    bool supported = true;
    for (int position = 0; position < now.inputs + now.outputs; ++position) {
      Descriptions strided = now;
      strided.plain[position].format = strided.dynamic[position].desc.format = nv::TensorFormat::kHWC8;
      EXPECT_FALSE(supports(position, strided));
      supported &= supports(position, now);
    }
    const Layer layer = Layer::restore(spec_, blob_);
    if (has_gpu()) {
      enqueue_on_gpu(rig, layer, buffers, Descriptions(largest));
    } else {
      enqueue_on_cpu(layer, buffers, largest);
      EXPECT_EQ(workspace_bytes(Descriptions(largest)), layer.workspace_bytes(largest, Device::cuda()));
    }
    EXPECT_TRUE(supported) << "it ran on types that it says it does not support";
  }

  // The buffers' data are addresses on the GPU.
  double microseconds_of(const Buffers& buffers) {
    std::vector<void*> addresses;
    for (const std::vector<Buffer>* side : {&buffers.inputs, &buffers.outputs}) {
      for (const Buffer& buffer : *side) addresses.push_back(buffer.data);
    }
    const Descriptions all(buffers);
    const DeviceMemory workspace(allocate_twin(workspace_bytes(all)), free_twin);
    return time_in_graph(
        [&](CUstream stream) { errors.check(launch(all, addresses.data(), workspace.get(), stream) == 0); });
  }

 protected:
  using Inferred = std::vector<std::pair<nv::DataType, nv::DimsExprs>>;
  virtual Inferred infer(const std::vector<nv::DataType>& types, const std::vector<nv::DimsExprs>& shapes,
                         Builder& builder) = 0;
  virtual bool supports(int position, const Descriptions& all) = 0;
  virtual std::size_t workspace_bytes(const Descriptions& largest) = 0;
  virtual int launch(const Descriptions& all, void* const* addresses, void* workspace, cudaStream_t stream) = 0;

  static std::vector<nv::PluginField> fields_of(std::span<const GivenField> given) {
    std::vector<nv::PluginField> fields;
    for (const GivenField& x : given)
      fields.emplace_back(std::data(x.name), x.data, nv::PluginFieldType(x.type), x.length);
    return fields;
  }

  const PluginSpec& spec_;
  std::string blob_;

 private:
  void enqueue_on_gpu(Rig& rig, const Layer& layer, const Buffers& buffers, const Descriptions& largest) {
    std::vector<void*> addresses;
    const auto twin_of = [&](const Buffer& x) {
      return x.data ? reinterpret_cast<void*>(rig.address_of(x.data)) : nullptr;
    };
    for (const Buffer& x : buffers.inputs)
      addresses.push_back(layer.inputs()[addresses.size()].on_host ? x.data : twin_of(x));
    for (const Buffer& x : buffers.outputs) addresses.push_back(twin_of(x));
    const std::size_t bytes = workspace_bytes(largest);
    errors.check(true);
    run_captured_and_eager(rig, bytes, [&](void* workspace, CUstream stream) {
      errors.check(launch(Descriptions(buffers), addresses.data(), workspace, stream) == 0);
    });
  }
};

class HostV2 final : public Host {
 public:
  HostV2(const PluginSpec& spec, std::span<const GivenField> given) : Host(spec) {
    auto& creator = creator_of<nv::IPluginCreator>(spec, "PLUGIN CREATOR_V1");
    const std::vector<nv::PluginField> fields = fields_of(given);
    const nv::PluginFieldCollection collection{int(fields.size()), fields.data()};
    built_ = checked(checked(creator.createPlugin("layer", &collection))->clone());
    blob_.resize(built_->getSerializationSize());
    built_->serialize(blob_.data());

    const Owned restored = checked(creator.deserializePlugin("layer", blob_.data(), blob_.size()));
    errors.check(restored->initialize() == 0);
    running_ = checked(restored->clone());
    EXPECT_STREQ(running_->getPluginType(), spec.identity.name);
    EXPECT_STREQ(running_->getPluginNamespace(), spec.identity.name_space);
    running_->attachToContext(nullptr, nullptr, nullptr);
    errors.check(true);
  }

 private:
  struct Destroy {
    void operator()(nv::IPluginV2* plugin) const { plugin->destroy(); }
  };
  using Owned = std::unique_ptr<nv::IPluginV2DynamicExt, Destroy>;

  static Owned checked(nv::IPluginV2* plugin) {
    errors.check(plugin != nullptr);
    return Owned(static_cast<nv::IPluginV2DynamicExt*>(plugin));
  }

  Inferred infer(const std::vector<nv::DataType>& types, const std::vector<nv::DimsExprs>& shapes,
                 Builder& builder) override {
    Inferred outputs(built_->getNbOutputs());
    for (int i = 0; i < std::ssize(outputs); ++i) {
      outputs[i] = {built_->getOutputDataType(i, types.data(), int(types.size())),
                    built_->getOutputDimensions(i, shapes.data(), int(shapes.size()), builder)};
    }
    errors.check(true);
    return outputs;
  }
  bool supports(int position, const Descriptions& all) override {
    return built_->supportsFormatCombination(position, all.plain.data(), all.inputs, all.outputs);
  }
  std::size_t workspace_bytes(const Descriptions& all) override {
    built_->configurePlugin(all.dynamic.data(), all.inputs, &all.dynamic[all.inputs], all.outputs);
    return built_->getWorkspaceSize(all.plain.data(), all.inputs, &all.plain[all.inputs], all.outputs);
  }
  int launch(const Descriptions& all, void* const* addresses, void* workspace, cudaStream_t stream) override {
    return running_->enqueue(all.plain.data(), &all.plain[all.inputs], addresses, addresses + all.inputs, workspace,
                             stream);
  }

  Owned built_, running_;
};

class HostV3 final : public Host {
 public:
  HostV3(const PluginSpec& spec, std::span<const GivenField> given) : Host(spec) {
    auto& creator = creator_of<nv::IPluginCreatorV3One>(spec, "PLUGIN CREATOR_V3ONE");
    const std::vector<nv::PluginField> fields = fields_of(given);
    const nv::PluginFieldCollection collection{int(fields.size()), fields.data()};
    built_ = checked(checked(creator.createPlugin("layer", &collection, nv::TensorRTPhase::kBUILD))->clone());
    nv::PluginField stored = runtime_of(built_).getFieldsToSerialize()->fields[0];
    stored.data = blob_.assign(static_cast<const char*>(stored.data), stored.length).data();

    const nv::PluginFieldCollection in_engine{1, &stored};
    const Owned restored = checked(creator.createPlugin("layer", &in_engine, nv::TensorRTPhase::kRUNTIME));
    running_ = checked(runtime_of(restored).attachToContext(nullptr));
    const auto* core =
        static_cast<nv::IPluginV3OneCore*>(running_->getCapabilityInterface(nv::PluginCapabilityType::kCORE));
    EXPECT_STREQ(core->getPluginName(), spec.identity.name);
  }

 private:
  using Owned = std::unique_ptr<nv::IPluginV3>;

  static Owned checked(nv::IPluginV3* plugin) {
    errors.check(plugin != nullptr);
    return Owned(plugin);
  }
  static nv::IPluginV3OneRuntime& runtime_of(const Owned& plugin) {
    return *static_cast<nv::IPluginV3OneRuntime*>(plugin->getCapabilityInterface(nv::PluginCapabilityType::kRUNTIME));
  }
  nv::IPluginV3OneBuild& build() const {
    return *static_cast<nv::IPluginV3OneBuild*>(built_->getCapabilityInterface(nv::PluginCapabilityType::kBUILD));
  }

  Inferred infer(const std::vector<nv::DataType>& types, const std::vector<nv::DimsExprs>& shapes,
                 Builder& builder) override {
    const int count = build().getNbOutputs(), inputs = int(types.size());
    std::vector<nv::DataType> output_types(count);
    std::vector<nv::DimsExprs> output_shapes(count);
    errors.check(build().getOutputDataTypes(output_types.data(), count, types.data(), inputs) == 0);
    errors.check(build().getOutputShapes(shapes.data(), inputs, nullptr, 0, output_shapes.data(), count, builder) == 0);
    Inferred outputs;
    for (int i = 0; i < count; ++i) outputs.emplace_back(output_types[i], output_shapes[i]);
    return outputs;
  }
  bool supports(int position, const Descriptions& all) override {
    return build().supportsFormatCombination(position, all.dynamic.data(), all.inputs, all.outputs);
  }
  std::size_t workspace_bytes(const Descriptions& all) override {
    errors.check(build().configurePlugin(all.dynamic.data(), all.inputs, &all.dynamic[all.inputs], all.outputs) == 0);
    return build().getWorkspaceSize(all.dynamic.data(), all.inputs, &all.dynamic[all.inputs], all.outputs);
  }
  int launch(const Descriptions& all, void* const* addresses, void* workspace, cudaStream_t stream) override {
    nv::IPluginV3OneRuntime& runtime = runtime_of(running_);
    errors.check(runtime.onShapeChange(all.plain.data(), all.inputs, &all.plain[all.inputs], all.outputs) == 0);
    return runtime.enqueue(all.plain.data(), &all.plain[all.inputs], addresses, addresses + all.inputs, workspace,
                           stream);
  }

  Owned built_, running_;
};

// A layer of Llama 3 8B takes one token after 1000 others. It prints times and asserts none, so it runs only by name.
TEST(DISABLED_Benchmark, DecodeByCapacity) {
  if (!has_gpu()) GTEST_SKIP() << "it needs a GPU";
  const auto microseconds = [](std::int64_t capacity, bool paged, bool fp8, bool in_place) {
    constexpr std::int64_t kPage = 64;
    std::vector<DeviceMemory> memory;
    const auto filled = [&](Type type, const Shape& shape, std::uint32_t word) {
      Buffer buffer{.type = type, .shape = shape};
      buffer.data = memory.emplace_back(allocate_twin(buffer.bytes()), free_twin).get();
      fill_words(buffer.data, buffer.bytes() / 4, word);
      return buffer;
    };
    const Shape shape{paged ? capacity / kPage : 1, 2, 8, paged ? kPage : capacity, 128};
    const Buffer q = filled(Type::kFloat16, {1, 1, 32, 128}, 0), k = filled(Type::kFloat16, {1, 1, 8, 128}, 0);
    const Buffer cache = filled(fp8 ? Type::kFloat8 : q.type, shape, 0);
    Buffers buffers{{q, k, k, cache, filled(Type::kInt32, {1}, 1000), filled(Type::kFloat32, {capacity, 64, 2}, 0)},
                    {filled(q.type, q.shape, 0), in_place ? cache : filled(cache.type, shape, 0)}};
    if (paged) {
      const Buffer& table = buffers.inputs.emplace_back(filled(Type::kInt32, {1, capacity / kPage}, 0));
      for (int page = 0; page < table.elements(); ++page) fill_words(static_cast<int*>(table.data) + page, 1, page);
    }
    if (fp8) buffers.inputs.insert(buffers.inputs.end(), 2, filled(Type::kFloat32, {1}, std::bit_cast<u32>(1.0F)));
    const PluginSpec& spec = foveal_cached_attention();
    const EncodedFields fields(spec, {{"has_rope", {1}}, {"paged", {double(paged)}}, {"fp8_cache", {double(fp8)}}});
    return HostV3(spec, fields.given).microseconds_of(buffers);
  };
  std::printf("%8s %10s %10s %12s %14s  (microseconds)\n", "capacity", "linear", "paged", "paged FP8", "two buffers");
  for (const long capacity : {1024, 8192, 32768, 131072}) {
    std::printf("%8ld %10.2f %10.2f %12.2f %14.2f\n", capacity, microseconds(capacity, false, false, true),
                microseconds(capacity, true, false, true), microseconds(capacity, true, true, true),
                microseconds(capacity, false, false, false));
  }
}

}  // namespace

std::unique_ptr<Plugin::Driver> Plugin::driver_for(const PluginSpec& spec, std::span<const GivenField> fields) {
  if (spec.identity.interface == PluginSpec::Interface::kV2) return std::make_unique<HostV2>(spec, fields);
  return std::make_unique<HostV3>(spec, fields);
}

}  // namespace foveal::trt
