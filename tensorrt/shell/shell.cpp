#include "shell/shell.h"

#include <algorithm>

#include "plugin/errors.h"

namespace foveal::trt {
namespace {

static_assert(int(Type::kBFloat16) == int(nv::DataType::kBF16) && int(Type::kInt4) == int(nv::DataType::kINT4));
static_assert(int(FieldType::kInt8) == int(nv::PluginFieldType::kINT8) &&
              int(FieldType::kInt64) == int(nv::PluginFieldType::kINT64));

const nv::PluginTensorDesc& plain(const nv::PluginTensorDesc& description) { return description; }
const nv::PluginTensorDesc& plain(const nv::DynamicPluginTensorDesc& description) { return description.desc; }
const nv::Dims& largest(const nv::PluginTensorDesc& description) { return description.dims; }
const nv::Dims& largest(const nv::DynamicPluginTensorDesc& description) { return description.max; }

template <class Description>
std::vector<Buffer> buffers_of(Side<Description> side, const void* const* data = nullptr) {
  std::vector<Buffer> buffers;
  buffers.reserve(side.count);
  for (int i = 0; i < side.count; ++i) {
    const nv::Dims& dims = largest(side.descriptions[i]);
    buffers.push_back({data ? const_cast<void*>(data[i]) : nullptr, Type(plain(side.descriptions[i]).type),
                       Shape(dims.d, dims.d + std::max(dims.nbDims, 0))});
  }
  return buffers;
}

const nv::IDimensionExpr* expression_of(const DimExpr& dim, const nv::DimsExprs* shapes, nv::IExprBuilder& builder) {
  if (dim.op == DimExpr::Op::kConstant) return builder.constant(dim.value);
  if (dim.op == DimExpr::Op::kInput) return shapes[dim.input].d[dim.value];
  const auto operation = dim.op == DimExpr::Op::kSum       ? nv::DimensionOperation::kSUM
                         : dim.op == DimExpr::Op::kProduct ? nv::DimensionOperation::kPROD
                                                           : nv::DimensionOperation::kCEIL_DIV;
  return builder.operation(operation, *expression_of(dim.operands[0], shapes, builder),
                           *expression_of(dim.operands[1], shapes, builder));
}

}  // namespace

std::vector<GivenField> given_fields(const nv::PluginFieldCollection* collection) {
  std::vector<GivenField> fields;
  for (int i = 0; collection && i < collection->nbFields; ++i) {
    const nv::PluginField& field = collection->fields[i];
    fields.push_back({field.name ? field.name : "", FieldType(field.type), field.data, field.length});
  }
  return fields;
}

AdvertisedFields::AdvertisedFields(const PluginSpec& spec) {
  for (const Field& field : spec.fields) {
    fields_.emplace_back(field.name, nullptr, nv::PluginFieldType(field.type), field.is_list ? 0 : 1);
  }
  for (const char* name : spec.identity.later_fields)
    fields_.emplace_back(name, nullptr, nv::PluginFieldType::kUNKNOWN, 0);
  collection_ = {static_cast<int>(fields_.size()), fields_.data()};
}

nv::DataType Shell::output_type(int output, const nv::DataType* types, int inputs) const {
  std::vector<Type> own(inputs);
  std::transform(types, types + inputs, own.begin(), [](nv::DataType type) { return Type(type); });
  return nv::DataType(layer_.output_type(output, own));
}

nv::DimsExprs Shell::output_shape(int output, const nv::DimsExprs* shapes, int inputs,
                                  nv::IExprBuilder& builder) const {
  std::vector<int> ranks(inputs);
  std::transform(shapes, shapes + inputs, ranks.begin(), [](const nv::DimsExprs& shape) { return shape.nbDims; });
  nv::DimsExprs shape{};
  for (const DimExpr& dim : layer_.output_shape(output, ranks)) {
    shape.d[shape.nbDims++] = expression_of(dim, shapes, builder);
  }
  return shape;
}

// Only the descriptions up to `position` are valid.
template <class Description>
bool Shell::supports_any(int position, const Description* all, int inputs) const noexcept {
  return guard(false, [&] {
    layer_.check_input_count(inputs);
    std::vector<Type> types(position + 1);
    std::transform(all, all + position + 1, types.begin(), [](const Description& x) { return Type(plain(x).type); });
    return plain(all[position]).format == nv::TensorFormat::kLINEAR && layer_.accepts(types);
  });
}

bool Shell::supports(int position, const nv::PluginTensorDesc* all, int inputs) const noexcept {
  return supports_any(position, all, inputs);
}

bool Shell::supports(int position, const nv::DynamicPluginTensorDesc* all, int inputs) const noexcept {
  return supports_any(position, all, inputs);
}

// There is no way to fail but to ask for more than any GPU has.
template <class Description>
std::size_t Shell::workspace_of(Side<Description> inputs, Side<Description> outputs) const noexcept {
  constexpr std::size_t kTooMuch = std::size_t{1} << 48;
  return guard(kTooMuch, [&] {
    return layer_.workspace_bytes({buffers_of(inputs), buffers_of(outputs)}, Device::cuda());
  });
}

std::size_t Shell::workspace_bytes(Described inputs, Described outputs) const noexcept {
  return workspace_of(inputs, outputs);
}

std::size_t Shell::workspace_bytes(Profiled inputs, Profiled outputs) const noexcept {
  return workspace_of(inputs, outputs);
}

int Shell::enqueue(const nv::PluginTensorDesc* input_descriptions, const nv::PluginTensorDesc* output_descriptions,
                   const void* const* inputs, void* const* outputs, void* workspace, void* stream) noexcept {
  return guard(kFailed, [&] {
    const Device device = device_of(workspace);
    if (device.kind != Device::Kind::kCuda) refuse("the workspace at ", workspace, " is not in a GPU's memory");
    Buffers buffers{buffers_of(Described{input_descriptions, static_cast<int>(layer_.inputs().size())}, inputs),
                    buffers_of(Described{output_descriptions, output_count()}, outputs)};
    if (!std::ranges::equal(buffers.inputs, last_shapes_, {}, &Buffer::shape)) {
      last_workspace_bytes_ = layer_.workspace_bytes(buffers, device);
      last_shapes_.clear();
      for (const Buffer& input : buffers.inputs) last_shapes_.push_back(input.shape);
    }
    layer_.enqueue(std::move(buffers), device,
                   {.stream = stream, .workspace = workspace, .workspace_size = last_workspace_bytes_});
    return kSucceeded;
  });
}

}  // namespace foveal::trt
