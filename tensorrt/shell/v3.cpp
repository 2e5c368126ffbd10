// The shell of the plugins whose networks call addPluginV3.
#include "plugin/errors.h"
#include "shell/shell.h"

namespace foveal::trt {
namespace {

constexpr const char* kBlobField = "blob";

class PluginV3 final : public nv::IPluginV3,
                       public nv::IPluginV3OneCore,
                       public nv::IPluginV3OneBuild,
                       public nv::IPluginV3OneRuntime {
 public:
  explicit PluginV3(const Shell& shell) : shell_(shell) {}

  nv::IPluginCapability* getCapabilityInterface(nv::PluginCapabilityType type) noexcept override {
    if (type == nv::PluginCapabilityType::kBUILD) return static_cast<nv::IPluginV3OneBuild*>(this);
    if (type == nv::PluginCapabilityType::kRUNTIME) return static_cast<nv::IPluginV3OneRuntime*>(this);
    return static_cast<nv::IPluginV3OneCore*>(this);
  }
  nv::IPluginV3* clone() noexcept override {
    return shell_.guard(nullptr, [&] { return std::make_unique<PluginV3>(shell_).release(); });
  }

  const char* getPluginName() const noexcept override { return shell_.identity().name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return shell_.identity().name_space; }

  int getNbOutputs() const noexcept override { return shell_.output_count(); }
  int getOutputDataTypes(nv::DataType* results, int outputs, const nv::DataType* types,
                         int inputs) const noexcept override {
    return shell_.guard(kFailed, [&] {
      for (int output = 0; output < outputs; ++output) results[output] = shell_.output_type(output, types, inputs);
      return kSucceeded;
    });
  }
  int getOutputShapes(const nv::DimsExprs* shapes, int inputs, const nv::DimsExprs*, int shape_inputs,
                      nv::DimsExprs* results, int outputs, nv::IExprBuilder& builder) noexcept override {
    return shell_.guard(kFailed, [&] {
      if (shape_inputs != 0) refuse("there are ", shape_inputs, " shape inputs; there must be none");
      for (int output = 0; output < outputs; ++output)
        results[output] = shell_.output_shape(output, shapes, inputs, builder);
      return kSucceeded;
    });
  }
  bool supportsFormatCombination(int position, const nv::DynamicPluginTensorDesc* all, int inputs,
                                 int) noexcept override {
    return shell_.supports(position, all, inputs);
  }
  int configurePlugin(const nv::DynamicPluginTensorDesc*, int, const nv::DynamicPluginTensorDesc*,
                      int) noexcept override {
    return kSucceeded;
  }
  std::size_t getWorkspaceSize(const nv::DynamicPluginTensorDesc* inputs, int input_count,
                               const nv::DynamicPluginTensorDesc* outputs, int output_count) const noexcept override {
    return shell_.workspace_bytes(Profiled{inputs, input_count}, {outputs, output_count});
  }

  const nv::PluginFieldCollection* getFieldsToSerialize() noexcept override { return &stored_; }

  nv::IPluginV3* attachToContext(nv::IPluginResourceContext*) noexcept override {
    return shell_.guard(nullptr, [&] {
      shell_.layer().initialize();
      return std::make_unique<PluginV3>(shell_).release();
    });
  }
  int onShapeChange(const nv::PluginTensorDesc*, int, const nv::PluginTensorDesc*, int) noexcept override {
    return kSucceeded;
  }
  int enqueue(const nv::PluginTensorDesc* input_descriptions, const nv::PluginTensorDesc* output_descriptions,
              const void* const* inputs, void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    return shell_.enqueue(input_descriptions, output_descriptions, inputs, outputs, workspace, stream);
  }

 private:
  Shell shell_;
  nv::PluginField blob_{kBlobField, shell_.layer().blob().data(), nv::PluginFieldType::kUNKNOWN,
                        static_cast<int>(shell_.layer().blob().size())};
  nv::PluginFieldCollection stored_{1, &blob_};
};

class CreatorV3 final : public nv::IPluginCreatorV3One {
 public:
  explicit CreatorV3(const PluginSpec& spec) : spec_(spec), fields_(spec) {}

  const char* getPluginName() const noexcept override { return spec_.identity.name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return spec_.identity.name_space; }
  const nv::PluginFieldCollection* getFieldNames() noexcept override { return fields_.collection(); }

  nv::IPluginV3* createPlugin(const char* name, const nv::PluginFieldCollection* fields,
                              nv::TensorRTPhase) noexcept override {
    return guarded(spec_, name, nullptr,
                   [&] { return std::make_unique<PluginV3>(Shell(layer_of(given_fields(fields)), name)).release(); });
  }

 private:
  // An engine gives back what getFieldsToSerialize gave it.
  Layer layer_of(const std::vector<GivenField>& fields) const {
    if (fields.size() != 1 || fields[0].name != kBlobField) return {spec_, fields};
    const std::size_t size = fields[0].data && fields[0].length > 0 ? fields[0].length : 0;
    return Layer::restore(spec_, {static_cast<const char*>(fields[0].data), size});
  }

  const PluginSpec& spec_;
  AdvertisedFields fields_;
};

}  // namespace

std::unique_ptr<nv::IPluginCreatorInterface> make_v3_creator(const PluginSpec& spec) {
  return std::make_unique<CreatorV3>(spec);
}

}  // namespace foveal::trt
