// What each plugin provides: tables of its fields, inputs and outputs, and its logic. None of it knows TensorRT.
//
// Whatever is wrong is thrown as an exception, best by `refuse`. The shell logs it and tells TensorRT.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "plugin/buffer.h"
#include "plugin/dim_expr.h"
#include "plugin/errors.h"
#include "plugin/fields.h"
#include "plugin/launcher.h"

namespace foveal::trt {

// An input or an output.
struct Port {
  const char* name;
  std::vector<Type> types;     // all that it may have; an output has the first, unless it is `like` an input
  const char* shape = "";      // for the docs, with its meaning
  const char* when = "";       // for the docs: the condition on the fields, or empty for "always"
  const char* like = nullptr;  // an earlier input, whose type it must have
  bool on_host = false;
};

// What a plugin computes. Clones of a layer share it, and may run at once.
class Logic {
 public:
  Logic() = default;
  Logic(const Logic&) = delete;
  Logic& operator=(const Logic&) = delete;
  virtual ~Logic() = default;

  // Before the first enqueue, and again for each clone.
  virtual void initialize() const {}

  // `inputs` are those that are present, in order, and their ranks have not been checked.
  virtual ShapeExpr output_shape(std::string_view output, std::span<const ShapeExpr> inputs) const = 0;

  // The buffers have the right count and types. Their shapes have not been checked.
  virtual void enqueue(const Buffers& buffers, Launcher& launcher) const = 0;

  // Takes every path that `enqueue` could take on these or smaller shapes, each at its largest. No buffer has data.
  // The size must grow with the shapes: TensorRT does not tell an enqueue how large its workspace is, so the shell
  // assumes the size that the enqueue's own shapes would get.
  virtual void size_workspace(const Buffers& largest, Launcher& launcher) const { enqueue(largest, launcher); }
};

// A plugin whose fields have values.
struct Instance {
  std::shared_ptr<const Logic> logic;
  std::vector<Port> inputs, outputs;  // those that are present
};

struct PluginSpec {
  enum class Interface { kV2, kV3 };
  struct Identity {
    const char* name;
    const char* name_space;
    Interface interface;
    const char* note = "";    // which release it follows, for refusals of fields and of a count of inputs
    bool is_nvidias = false;  // the name is that of NVIDIA's plugin, which this one replaces only on request

    // Fields that later releases gave NVIDIA's plugin. They are advertised so that they can be refused: the ONNX parser
    // silently drops every other attribute.
    std::vector<const char*> later_fields{};
  };

  Identity identity;
  std::vector<Field> fields;
  std::vector<Port> inputs, outputs;
  std::function<Instance(const Values&)> instantiate;
};

// A row of the table of fields, which fills one member of the plugin's struct of settings.
template <class Settings>
struct FieldOf {
  // The member is a number, a bool, an enum, or a std::vector<int>, which makes the field a list.
  template <class Member>
  FieldOf(Member Settings::*member, Field row) : field(row) {
    constexpr bool kIsList = std::is_same_v<Member, std::vector<int>>;
    field.is_list = kIsList;
    store = [member](Settings& settings, const std::vector<double>& numbers) {
      if constexpr (kIsList) {
        settings.*member = Member(numbers.begin(), numbers.end());
      } else if constexpr (std::is_floating_point_v<Member> || std::is_same_v<Member, std::optional<double>>) {
        settings.*member = static_cast<Member>(numbers[0]);
      } else {
        settings.*member = static_cast<Member>(static_cast<int>(numbers[0]));
      }
    };
  }

  Field field;
  std::function<void(Settings&, const std::vector<double>&)> store;
};

// A row of the table of inputs or of outputs.
template <class Settings>
struct PortOf {
  Port port;
  bool (*present)(const Settings&) = nullptr;  // always, if null
  Type (*type)(const Settings&) = nullptr;     // the one of Port::types that the settings choose, if they do
};

// PluginLogic is constructed from the settings, and refuses those that do not go together.
template <class PluginLogic, class Settings>
PluginSpec describe(const PluginSpec::Identity& identity, const std::vector<FieldOf<Settings>>& fields,
                    const std::vector<PortOf<Settings>>& inputs, const std::vector<PortOf<Settings>>& outputs) {
  const auto instantiate = [=](const Values& values) {
    Settings settings{};
    for (std::size_t row = 0; row < fields.size(); ++row) {
      if (!values[row].empty()) fields[row].store(settings, values[row]);
    }
    const auto present = [&](const std::vector<PortOf<Settings>>& table) {
      std::vector<Port> ports;
      for (const PortOf<Settings>& row : table) {
        if (row.present && !row.present(settings)) continue;
        ports.push_back(row.port);
        if (row.type) ports.back().types = {row.type(settings)};
      }
      return ports;
    };
    return Instance{std::make_shared<PluginLogic>(settings), present(inputs), present(outputs)};
  };
  PluginSpec spec{identity, {}, {}, {}, instantiate};
  for (const FieldOf<Settings>& row : fields) spec.fields.push_back(row.field);
  for (const PortOf<Settings>& row : inputs) spec.inputs.push_back(row.port);
  for (const PortOf<Settings>& row : outputs) spec.outputs.push_back(row.port);
  return spec;
}

const PluginSpec& foveal_attention();
const PluginSpec& foveal_cached_attention();
const PluginSpec& edge_llm_attention();
const PluginSpec& gpt_attention();
std::span<const PluginSpec* const> all_plugins();

// Foveal's own plugins, and those of NVIDIA's that `replaced` names, with commas between them.
std::vector<const PluginSpec*> chosen_plugins(std::string_view replaced);

}  // namespace foveal::trt
