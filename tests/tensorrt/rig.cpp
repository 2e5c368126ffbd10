#include "rig.h"

#include <algorithm>
#include <cstring>
#include <fstream>

namespace foveal::trt {
namespace {

template <class Number>
void append(std::string& bytes, double value) {
  const auto number = static_cast<Number>(value);
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

Tensor flat(const Buffer& buffer) { return contiguous(buffer.data, buffer.dtype(), {buffer.elements()}); }

}  // namespace

EncodedFields::EncodedFields(const PluginSpec& spec, const Fields& fields) {
  for (const auto& [name, numbers] : fields) {
    const auto row = std::ranges::find(spec.fields, name, &Field::name);
    const FieldType type = row == spec.fields.end() ? FieldType::kInt32 : row->type;
    const std::string& own_name = memory.emplace_back(name);
    std::string& bytes = memory.emplace_back();
    for (const double number : numbers) {
      (type == FieldType::kFloat32 ? append<float>
       : type == FieldType::kInt8  ? append<std::int8_t>
                                   : append<int>)(bytes, number);
    }
    given.push_back({own_name, type, bytes.data(), std::ssize(numbers)});
  }
}

Layer layer_of(const PluginSpec& spec, const Fields& fields) { return {spec, EncodedFields(spec, fields).given}; }

std::string text_of(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path + "; run the tests in the repository's root");
  return {std::istreambuf_iterator<char>(file), {}};
}

testing::AssertionResult refuses(const std::function<void()>& act, std::string_view words) {
  try {
    act();
  } catch (const std::invalid_argument& error) {
    if (std::string_view(error.what()).find(words) != std::string_view::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing is refused";
}

Rig::~Rig() {
  for (const Block& block : blocks_) free_twin(block.twin);
}

Buffer Rig::blank(Type type, const Shape& shape) {
  Buffer buffer{.type = type, .shape = shape, .name = "a test's buffer"};
  const std::size_t bytes = std::max<std::size_t>(buffer.bytes(), 1);
  buffer.data = blocks_.emplace_back(Block{std::vector<char>(bytes, char(0xFF)), allocate_twin(bytes)}).host.data();
  return buffer;
}

Buffer Rig::listed(Type type, const Shape& shape, const std::vector<double>& values) {
  Buffer buffer = blank(type, shape);
  for (std::int64_t i = 0; i < buffer.elements(); ++i) {
    if (type == Type::kInt64) {
      static_cast<std::int64_t*>(buffer.data)[i] = static_cast<std::int64_t>(values.at(i));
    } else {
      reference::store(flat(buffer), {0, 0, 0, i}, values.at(i));
    }
  }
  return buffer;
}

Buffer Rig::random(Type type, const Shape& shape) {
  std::vector<double> values(Buffer{.shape = shape}.elements());
  std::normal_distribution<double> normal;
  for (double& value : values) value = type == Type::kBool ? normal(generator_) > 0 : normal(generator_);
  return listed(type, shape, values);
}

Buffer Rig::copy(const Buffer& buffer) {
  Buffer twin = blank(buffer.type, buffer.shape);
  std::memcpy(twin.data, buffer.data, buffer.bytes());
  return twin;
}

std::int64_t Rig::address_of(const void* data) {
  const auto address = reinterpret_cast<std::int64_t>(data);
  for (const Block& block : blocks_) {
    const std::int64_t offset = address - reinterpret_cast<std::int64_t>(block.host.data());
    if (offset < 0 || offset >= std::ssize(block.host)) continue;
    return block.twin ? reinterpret_cast<std::int64_t>(block.twin) + offset : address;
  }
  throw std::logic_error("the memory is not this rig's");
}

std::vector<double> values_of(const Buffer& buffer) { return test::values_of(flat(buffer)); }

bool same_bits(const Buffer& a, const Buffer& b) {
  return a.shape == b.shape && a.type == b.type && std::memcmp(a.data, b.data, a.bytes()) == 0;
}

Plugin::Plugin(Rig& rig, const PluginSpec& spec, const Fields& fields)
    : rig_(rig), driver_(driver_for(spec, EncodedFields(spec, fields).given)), layer_(layer_of(spec, fields)) {}

Plugin::~Plugin() = default;

std::vector<Buffer> Plugin::in_order(const Named& inputs) const {
  std::vector<Buffer> ordered;
  for (const Port& port : layer_.inputs()) {
    if (!inputs.contains(port.name)) throw std::logic_error(std::string("the test gives no ") + port.name);
    ordered.push_back(inputs.at(port.name));
  }
  return ordered;
}

std::vector<Buffer> Plugin::enqueue(const Named& inputs, const Named& bound) {
  Buffers buffers{in_order(inputs), {}};
  const std::vector<Buffer> outputs = driver_->outputs_for(buffers.inputs);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const auto given = bound.find(layer_.outputs()[i].name);
    buffers.outputs.push_back(given == bound.end() ? rig_.blank(outputs[i].type, outputs[i].shape) : given->second);
    EXPECT_EQ(buffers.outputs[i].shape, outputs[i].shape);
  }
  driver_->enqueue(rig_, buffers, largest_.empty() ? buffers : Buffers{largest_, driver_->outputs_for(largest_)});
  return buffers.outputs;
}

void run_on_cpu(const std::function<void(Launcher&, const Rig::View&)>& steps) {
  Launcher launcher({}, {});
  steps(launcher, [](const Buffer& buffer) { return buffer.view(); });
}

void enqueue_on_cpu(const Layer& layer, const Buffers& buffers, const Buffers& largest) {
  for (const Device device : {Device{}, Device::cuda()}) {
    EXPECT_LE(layer.workspace_bytes(buffers, device), layer.workspace_bytes(largest, device));
  }
  std::vector<char> workspace(layer.workspace_bytes(buffers, {}), char(0xFF));
  layer.enqueue(buffers, {}, {.workspace = workspace.data(), .workspace_size = workspace.size()});
}

}  // namespace foveal::trt
