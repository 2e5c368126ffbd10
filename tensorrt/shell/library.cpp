// The two ways in which TensorRT finds the plugins: they register themselves when the library is opened, and
// IPluginRegistry::loadLibrary asks for them.
#include <dlfcn.h>

#include <atomic>
#include <cstdio>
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

class Creators {
 public:
  Creators() {
    if (auto* find_registry = tensorrt_function<decltype(getPluginRegistry)>("getPluginRegistry"))
      registry_ = find_registry();
    for (const PluginSpec* spec : all_plugins()) {
      const bool v2 = spec->identity.interface == PluginSpec::Interface::kV2;
      nv::IPluginCreatorInterface* creator =
          all_.emplace_back((v2 ? make_v2_creator(*spec) : make_v3_creator(*spec)).release());
      if (registry_ && registry_->registerCreator(*creator, spec->identity.name_space)) registered_.push_back(creator);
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
