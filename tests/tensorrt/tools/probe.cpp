// Lets Python's tests run a plugin's logic on host memory. See tests/python/plugin_logic.py.
#include <algorithm>
#include <string>

#include "plugin/layer.h"

namespace foveal::trt {
namespace {

struct ProbeField {
  const char* name;
  const void* data;
  int type, length;
};

struct ProbeTensor {
  void* data;
  int type, rank;
  std::int64_t shape[8];
};

// Gives an output its memory.
using Allocate = void* (*)(int type, int rank, const std::int64_t* shape);

const PluginSpec& spec_named(std::string_view name) {
  const auto spec = std::ranges::find(all_plugins(), name, [](const PluginSpec* each) { return each->identity.name; });
  if (spec == all_plugins().end()) throw std::invalid_argument("there is no plugin " + std::string(name));
  return **spec;
}

void run(std::string_view name, std::span<const ProbeField> fields, std::span<const ProbeTensor> inputs,
         Allocate allocate) {
  const PluginSpec& spec = spec_named(name);
  std::vector<GivenField> given;
  for (const ProbeField& field : fields) given.push_back({field.name, FieldType(field.type), field.data, field.length});
  const Layer layer = Layer::restore(spec, Layer(spec, given).blob());
  layer.initialize();

  Buffers buffers;
  for (const ProbeTensor& x : inputs)
    buffers.inputs.push_back({x.data, Type(x.type), Shape(x.shape, x.shape + x.rank)});
  buffers.outputs = layer.outputs_for(buffers.inputs);
  for (Buffer& output : buffers.outputs) output.data = allocate(int(output.type), output.rank(), output.shape.data());
  std::vector<char> workspace(layer.workspace_bytes(buffers, {}), char(0xFF));
  layer.enqueue(buffers, {}, {.workspace = workspace.data(), .workspace_size = workspace.size()});
}

}  // namespace

// The name and the type of a field, or null past the last.
extern "C" const char* foveal_plugin_field(const char* name, int index, int* type) {
  const std::vector<Field>& fields = spec_named(name).fields;
  if (index >= std::ssize(fields)) return nullptr;
  *type = int(fields[index].type);
  return fields[index].name;
}

// Returns the message of a refusal, or null.
extern "C" const char* foveal_run_plugin(const char* name, const void* fields, int field_count, const void* inputs,
                                         int input_count, Allocate allocate) try {
  run(name, {static_cast<const ProbeField*>(fields), std::size_t(field_count)},
      {static_cast<const ProbeTensor*>(inputs), std::size_t(input_count)}, allocate);
  return nullptr;
} catch (const std::exception& error) {
  thread_local std::string message;
  return (message = error.what()).c_str();
}

}  // namespace foveal::trt
