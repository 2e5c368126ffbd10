// The two ways in which TensorRT finds the plugins: they register themselves when the library is opened, and
// IPluginRegistry::loadLibrary asks for them.
#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "plugin/errors.h"
#include "shell/shell.h"

namespace foveal::trt {
namespace {

// A function of the TensorRT that this process has loaded, if it has the headers' major version: the registries of 10
// and 11 differ. Python loads it with local symbols, so it is found by its name.
template <class Function>
Function* tensorrt_function(const char* name) {
  for (const char* runtime : {"libnvinfer", "libnvinfer_lean"}) {
    const std::string file = join(runtime, ".so.", NV_TENSORRT_MAJOR);
    if (void* library = dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD))
      return reinterpret_cast<Function*>(dlsym(library, name));
  }
  return nullptr;
}

// TensorRT has no logger yet when a library is opened.
void report(const std::string& message) { std::fprintf(stderr, "Foveal: %s\n", message.c_str()); }

std::vector<const PluginSpec*> plugins_to_register() {
  const char* replaced = std::getenv("FOVEAL_TENSORRT_REPLACE");
  try {
    return chosen_plugins(replaced ? replaced : "");
  } catch (const std::invalid_argument& error) {
    report(join("FOVEAL_TENSORRT_REPLACE is refused, and no plugin of NVIDIA's is replaced: ", error.what()));
    return chosen_plugins("");
  }
}

class Creators {
 public:
  Creators() {
    if (auto* find_registry = tensorrt_function<decltype(getPluginRegistry)>("getPluginRegistry")) {
      registry_ = find_registry();
    } else {
      report(join("no plugin is registered, since this process has not loaded libnvinfer.so.", NV_TENSORRT_MAJOR,
                  ". Load TensorRT first, and build Foveal with the headers of its major version."));
    }
    for (const PluginSpec* spec : plugins_to_register()) {
      const bool v2 = spec->identity.interface == PluginSpec::Interface::kV2;
      all_.push_back((v2 ? make_v2_creator(*spec) : make_v3_creator(*spec)).release());
      if (registry_) add_to_registry(*all_.back(), spec->identity);
    }
  }

  // loadLibrary fails if they are registered already, as opening the library has just left them.
  const std::vector<nv::IPluginCreatorInterface*>& hand_over() {
    std::call_once(handed_over_, [&] {
      for (nv::IPluginCreatorInterface* creator : registered_) registry_->deregisterCreator(*creator);
    });
    return all_;
  }

 private:
  void add_to_registry(nv::IPluginCreatorInterface& creator, const PluginSpec::Identity& identity) {
    bool added = registry_->registerCreator(creator, identity.name_space);
    if (!added && identity.is_nvidias) {
      const auto* theirs = registry_->getCreator(identity.name, kPluginVersion, identity.name_space);
      added =
          theirs && registry_->deregisterCreator(*theirs) && registry_->registerCreator(creator, identity.name_space);
    }
    if (added) return registered_.push_back(&creator);
    report(
        join(identity.name, " is not registered, since another library has that name. Open only one copy of Foveal."));
  }

  nv::IPluginRegistry* registry_ = nullptr;
  std::vector<nv::IPluginCreatorInterface*> all_, registered_;
  std::once_flag handed_over_;
};

Creators& creators = *new Creators;  // never destroyed, since a registry may outlive this library's statics
std::atomic<nv::ILoggerFinder*> logger_finder = nullptr;

nv::ILogger* find_logger() {
  if (nv::ILoggerFinder* finder = logger_finder) return finder->findLogger();
  auto* global_logger = tensorrt_function<decltype(getLogger)>("getLogger");
  return global_logger ? global_logger() : nullptr;
}

}  // namespace

// TensorRT has no logger until a builder or a runtime exists.
void log_error(const PluginSpec& spec, const char* layer_name, const char* message) noexcept {
  const std::string text = join("Foveal's ", spec.identity.name, " \"", layer_name ? layer_name : "", "\": ", message);
  if (nv::ILogger* logger = find_logger()) return logger->log(nv::ILogger::Severity::kERROR, text.c_str());
  std::fprintf(stderr, "%s\n", text.c_str());
}

// NOLINTBEGIN(readability-identifier-naming): TensorRT looks for these names
extern "C" void setLoggerFinder(nv::ILoggerFinder* finder) { logger_finder = finder; }

extern "C" nv::IPluginCreatorInterface* const* getCreators(std::int32_t& count) {
  const std::vector<nv::IPluginCreatorInterface*>& all = creators.hand_over();
  count = static_cast<std::int32_t>(all.size());
  return all.data();
}
// NOLINTEND(readability-identifier-naming)

}  // namespace foveal::trt
