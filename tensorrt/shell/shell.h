// A shell implements one of TensorRT's plugin interfaces around a Layer. This is what the two share: a Layer in
// TensorRT's types. Nothing here throws; errors go to TensorRT's logger.
#pragma once

#include <NvInferRuntime.h>

#include <memory>
#include <string>
#include <vector>

#include "plugin/layer.h"

static_assert(NV_TENSORRT_MAJOR == 10 || NV_TENSORRT_MAJOR == 11, "the plugins need the headers of TensorRT 10 or 11");

namespace foveal::trt {

namespace nv = nvinfer1;

inline constexpr const char* kPluginVersion = "1";
inline constexpr int kSucceeded = 0, kFailed = 1;

void log_error(const PluginSpec& spec, const char* layer_name, const char* message) noexcept;

// What `act` returns, or `failed` once its exception has been logged.
template <class Act>
auto guarded(const PluginSpec& spec, const char* layer_name, std::invoke_result_t<Act> failed, Act act) noexcept {
  try {
    return act();
  } catch (const std::exception& error) {
    log_error(spec, layer_name, error.what());
    return failed;
  }
}

std::vector<GivenField> given_fields(const nv::PluginFieldCollection* collection);

// The table of fields, as a creator shows it.
class AdvertisedFields {
 public:
  explicit AdvertisedFields(const PluginSpec& spec);
  const nv::PluginFieldCollection* collection() const { return &collection_; }

 private:
  std::vector<nv::PluginField> fields_;
  nv::PluginFieldCollection collection_{};
};

// The description of each input, or of each output.
template <class Description>
struct Side {
  const Description* descriptions;
  int count;
};
using Described = Side<nv::PluginTensorDesc>;
using Profiled = Side<nv::DynamicPluginTensorDesc>;

class Shell {
 public:
  Shell(Layer layer, const char* name) : layer_(std::move(layer)), name_(name ? name : "") {}

  const Layer& layer() const { return layer_; }
  const PluginSpec::Identity& identity() const { return layer_.spec().identity; }
  int output_count() const { return static_cast<int>(layer_.outputs().size()); }

  template <class Act>
  auto guard(std::invoke_result_t<Act> failed, Act act) const noexcept {
    return guarded(layer_.spec(), name_.c_str(), failed, act);
  }

  // These two throw.
  nv::DataType output_type(int output, const nv::DataType* types, int inputs) const;
  nv::DimsExprs output_shape(int output, const nv::DimsExprs* shapes, int inputs, nv::IExprBuilder& builder) const;

  bool supports(int position, const nv::PluginTensorDesc* all, int inputs) const noexcept;
  bool supports(int position, const nv::DynamicPluginTensorDesc* all, int inputs) const noexcept;
  std::size_t workspace_bytes(Described inputs, Described outputs) const noexcept;
  std::size_t workspace_bytes(Profiled inputs, Profiled outputs) const noexcept;
  int enqueue(const nv::PluginTensorDesc* input_descriptions, const nv::PluginTensorDesc* output_descriptions,
              const void* const* inputs, void* const* outputs, void* workspace, void* stream) noexcept;

 private:
  template <class Description>
  bool supports_any(int position, const Description* all, int inputs) const noexcept;
  template <class Description>
  std::size_t workspace_of(Side<Description> inputs, Side<Description> outputs) const noexcept;

  Layer layer_;
  std::string name_;

  // TensorRT does not say how large the workspace is, but it has at least what the shapes of an enqueue would ask for.
  std::vector<Shape> last_shapes_;
  std::size_t last_workspace_bytes_ = 0;
};

std::unique_ptr<nv::IPluginCreatorInterface> make_v2_creator(const PluginSpec& spec);
std::unique_ptr<nv::IPluginCreatorInterface> make_v3_creator(const PluginSpec& spec);

}  // namespace foveal::trt
