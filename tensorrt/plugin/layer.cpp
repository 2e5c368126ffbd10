#include "plugin/layer.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <set>

#include "plugin/blob.h"
#include "plugin/errors.h"

namespace foveal::trt {
namespace {

// The workspace starts with Context::status. Nothing reads it: TensorRT has no way to report a fault of a kernel.
constexpr std::size_t kStatusBytes = 256;

template <class Items, class Print>
std::string listed(const Items& items, const char* separator, Print print) {
  std::string text;
  for (const auto& item : items) text += join(text.empty() ? "" : separator, std::invoke(print, item));
  return text;
}

std::int64_t evaluate(const DimExpr& dim, std::span<const Buffer> inputs) {
  if (dim.op == DimExpr::Op::kConstant) return dim.value;
  if (dim.op == DimExpr::Op::kInput) return inputs[dim.input].shape[dim.value];
  const std::int64_t a = evaluate(dim.operands[0], inputs), b = evaluate(dim.operands[1], inputs);
  return dim.op == DimExpr::Op::kSum ? a + b : dim.op == DimExpr::Op::kProduct ? a * b : ceil_div(a, b);
}

}  // namespace

Layer::Layer(const PluginSpec& spec, std::span<const GivenField> fields) : spec_(&spec) {
  const Values values = parse_fields(spec.fields, fields, spec.identity.note);
  instance_ = spec.instantiate(values);
  blob_ = write_blob(spec, values);
}

Layer Layer::restore(const PluginSpec& spec, std::string_view blob) { return {spec, read_blob(spec, blob)}; }

void Layer::check_input_count(std::size_t count) const {
  if (count == inputs().size()) return;
  const std::string_view note = spec_->identity.note;
  refuse("there are ", count, " inputs; with these fields there must be ", inputs().size(), ": ",
         listed(inputs(), ", ", &Port::name), note.empty() ? "" : ". ", note);
}

std::span<const Type> Layer::types_of(const Port& port, std::span<const Type> input_types) const {
  if (!port.like) return port.types;
  const auto model = std::ranges::find(inputs(), std::string_view(port.like), &Port::name);
  return input_types.subspan(model - inputs().begin(), 1);
}

const Port& Layer::port_at(std::size_t position) const {
  return position < inputs().size() ? inputs()[position] : outputs().at(position - inputs().size());
}

bool Layer::accepts(std::span<const Type> types) const {
  return std::ranges::count(types_of(port_at(types.size() - 1), types), types.back()) > 0;
}

Type Layer::output_type(std::size_t output, std::span<const Type> input_types) const {
  check_input_count(input_types.size());
  return types_of(outputs().at(output), input_types).front();
}

ShapeExpr Layer::output_shape(std::size_t output, std::span<const int> input_ranks) const {
  check_input_count(input_ranks.size());
  std::vector<ShapeExpr> shapes(input_ranks.size());
  for (int input = 0; input < std::ssize(shapes); ++input) {
    for (int axis = 0; axis < input_ranks[input]; ++axis) shapes[input].push_back(DimExpr::of_input(input, axis));
  }
  return instance_.logic->output_shape(outputs().at(output).name, shapes);
}

std::vector<Buffer> Layer::outputs_for(std::span<const Buffer> inputs) const {
  std::vector<Type> types;
  std::vector<int> ranks;
  for (const Buffer& input : inputs) {
    types.push_back(input.type);
    ranks.push_back(input.rank());
  }
  std::vector<Buffer> results;
  for (std::size_t i = 0; i < outputs().size(); ++i) {
    results.push_back({.type = output_type(i, types), .name = outputs()[i].name});
    for (const DimExpr& dim : output_shape(i, ranks)) results.back().shape.push_back(evaluate(dim, inputs));
  }
  return results;
}

void Layer::check_and_name(Buffers& buffers, Device device) const {
  check_input_count(buffers.inputs.size());
  if (buffers.outputs.size() != outputs().size()) {
    refuse("there are ", buffers.outputs.size(), " outputs; there must be ", outputs().size());
  }
  std::vector<Type> types;
  for (std::vector<Buffer>* side : {&buffers.inputs, &buffers.outputs}) {
    for (Buffer& buffer : *side) {
      const Port& port = port_at(types.size());
      buffer.name = port.name;
      buffer.device = port.on_host ? Device{} : device;
      types.push_back(buffer.type);
      if (accepts(types)) continue;
      refuse<TypeError>(port.name, " is ", buffer.type, "; it must be ",
                        listed(types_of(port, types), " or ", std::identity()));
    }
  }
}

std::size_t Layer::workspace_bytes(Buffers largest, Device device, Backend backend) const {
  check_and_name(largest, device);
  for (Buffer& input : largest.inputs) input.data = nullptr;
  for (Buffer& output : largest.outputs) output.data = nullptr;
  std::size_t bytes = 0;
  Launcher launcher = Launcher::for_sizing(device, backend, bytes);
  instance_.logic->size_workspace(largest, launcher);
  return kStatusBytes + bytes;
}

void Layer::enqueue(Buffers buffers, Device device, Context context) const {
  check_and_name(buffers, device);
  context.status = Launcher(device, context).scratch(DType::kInt8, {kStatusBytes}).data;
  context.workspace = static_cast<char*>(context.workspace) + kStatusBytes;
  context.workspace_size -= kStatusBytes;
  Launcher launcher(device, context);
  instance_.logic->enqueue(buffers, launcher);
}

std::span<const PluginSpec* const> all_plugins() {
  static const std::array specs{&foveal_attention(), &foveal_cached_attention(), &edge_llm_attention(),
                                &gpt_attention()};
  return specs;
}

std::vector<const PluginSpec*> chosen_plugins(std::string_view replaced) {
  std::string words(replaced);
  std::ranges::replace(words, ',', ' ');
  std::istringstream stream(words);
  std::set<std::string> names{std::istream_iterator<std::string>(stream), {}};
  std::vector<const PluginSpec*> chosen;
  for (const PluginSpec* spec : all_plugins()) {
    if (!spec->identity.is_nvidias || names.erase(spec->identity.name) > 0) chosen.push_back(spec);
  }
  if (!names.empty()) refuse("it names ", *names.begin(), "; it may name AttentionPlugin and GPTAttention");
  return chosen;
}

}  // namespace foveal::trt
