// One plugin layer of a network, as the shells and the tests drive it. A copy is a clone.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "plugin/spec.h"

namespace foveal::trt {

class Layer {
 public:
  Layer(const PluginSpec& spec, std::span<const GivenField> fields);
  static Layer restore(const PluginSpec& spec, std::string_view blob);

  const PluginSpec& spec() const { return *spec_; }
  const std::string& blob() const { return blob_; }
  const std::vector<Port>& inputs() const { return instance_.inputs; }
  const std::vector<Port>& outputs() const { return instance_.outputs; }

  void initialize() const { instance_.logic->initialize(); }
  void check_input_count(std::size_t count) const;

  // Whether the last of these types suits those before it. They are the first inputs', and then the outputs'.
  bool accepts(std::span<const Type> types) const;
  Type output_type(std::size_t output, std::span<const Type> input_types) const;
  ShapeExpr output_shape(std::size_t output, std::span<const int> input_ranks) const;

  // The outputs, without data, that go with these inputs.
  std::vector<Buffer> outputs_for(std::span<const Buffer> inputs) const;

  // Buffers need only their data, type and shape. The workspace suffices for these shapes and for all smaller ones.
  std::size_t workspace_bytes(Buffers largest, Device device, Backend backend = Backend::kAuto) const;
  void enqueue(Buffers buffers, Device device, Context context) const;

 private:
  const Port& port_at(std::size_t position) const;  // among the inputs and then the outputs
  std::span<const Type> types_of(const Port& port, std::span<const Type> input_types) const;
  void check_and_name(Buffers& buffers, Device device) const;

  const PluginSpec* spec_;
  std::string blob_;
  Instance instance_;
};

}  // namespace foveal::trt
