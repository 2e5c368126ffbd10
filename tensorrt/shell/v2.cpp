// The shell of the plugins whose networks call addPluginV2.
#include <cstring>

#include "shell/shell.h"

namespace foveal::trt {
namespace {

class PluginV2 final : public nv::IPluginV2DynamicExt {
 public:
  PluginV2(const Shell& shell, std::string name_space) : shell_(shell), name_space_(std::move(name_space)) {}

  const char* getPluginType() const noexcept override { return shell_.identity().name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return name_space_.c_str(); }
  void setPluginNamespace(const char* name_space) noexcept override { name_space_ = name_space ? name_space : ""; }

  nv::IPluginV2DynamicExt* clone() const noexcept override {
    return shell_.guard(nullptr, [&] { return std::make_unique<PluginV2>(shell_, name_space_).release(); });
  }
  void destroy() noexcept override { delete this; }

  std::size_t getSerializationSize() const noexcept override { return shell_.layer().blob().size(); }
  void serialize(void* buffer) const noexcept override {
    std::memcpy(buffer, shell_.layer().blob().data(), getSerializationSize());
  }

  int getNbOutputs() const noexcept override { return shell_.output_count(); }
  // These two cannot fail. After a refusal they answer with the first input's, which causes the fewest further errors.
  nv::DataType getOutputDataType(int output, const nv::DataType* types, int inputs) const noexcept override {
    return shell_.guard(inputs > 0 ? types[0] : nv::DataType::kFLOAT,
                        [&] { return shell_.output_type(output, types, inputs); });
  }
  nv::DimsExprs getOutputDimensions(int output, const nv::DimsExprs* shapes, int inputs,
                                    nv::IExprBuilder& builder) noexcept override {
    return shell_.guard(inputs > 0 ? shapes[0] : nv::DimsExprs{},
                        [&] { return shell_.output_shape(output, shapes, inputs, builder); });
  }
  bool supportsFormatCombination(int position, const nv::PluginTensorDesc* all, int inputs, int) noexcept override {
    return shell_.supports(position, all, inputs);
  }
  void configurePlugin(const nv::DynamicPluginTensorDesc*, int, const nv::DynamicPluginTensorDesc*,
                       int) noexcept override {}
  std::size_t getWorkspaceSize(const nv::PluginTensorDesc* inputs, int input_count, const nv::PluginTensorDesc* outputs,
                               int output_count) const noexcept override {
    return shell_.workspace_bytes(Described{inputs, input_count}, {outputs, output_count});
  }

  int initialize() noexcept override {
    return shell_.guard(kFailed, [&] {
      shell_.layer().initialize();
      return kSucceeded;
    });
  }
  void terminate() noexcept override {}

  int enqueue(const nv::PluginTensorDesc* input_descriptions, const nv::PluginTensorDesc* output_descriptions,
              const void* const* inputs, void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    return shell_.enqueue(input_descriptions, output_descriptions, inputs, outputs, workspace, stream);
  }

 private:
  Shell shell_;
  std::string name_space_;
};

class CreatorV2 final : public nv::IPluginCreator {
 public:
  explicit CreatorV2(const PluginSpec& spec) : spec_(spec), fields_(spec), name_space_(spec.identity.name_space) {}

  const char* getPluginName() const noexcept override { return spec_.identity.name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return name_space_.c_str(); }
  void setPluginNamespace(const char* name_space) noexcept override { name_space_ = name_space ? name_space : ""; }
  const nv::PluginFieldCollection* getFieldNames() noexcept override { return fields_.collection(); }

  nv::IPluginV2* createPlugin(const char* name, const nv::PluginFieldCollection* fields) noexcept override {
    return guarded(spec_, name, nullptr, [&] { return plugin_of({spec_, given_fields(fields)}, name); });
  }

  nv::IPluginV2* deserializePlugin(const char* name, const void* data, std::size_t size) noexcept override {
    const std::string_view blob(static_cast<const char*>(data), data ? size : 0);
    return guarded(spec_, name, nullptr, [&] { return plugin_of(Layer::restore(spec_, blob), name); });
  }

 private:
  PluginV2* plugin_of(Layer layer, const char* name) const {
    return new PluginV2({std::move(layer), name}, name_space_);
  }

  const PluginSpec& spec_;
  AdvertisedFields fields_;
  std::string name_space_;
};

}  // namespace

std::unique_ptr<nv::IPluginCreatorInterface> make_v2_creator(const PluginSpec& spec) {
  return std::make_unique<CreatorV2>(spec);
}

}  // namespace foveal::trt
