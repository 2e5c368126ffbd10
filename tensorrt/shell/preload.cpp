// For LD_PRELOAD. The plugin library itself must not be preloaded: its getCreators and setLoggerFinder would take the
// place of those in NVIDIA's plugin libraries. This library exports nothing, and opens it with local symbols.
#include <dlfcn.h>

#include <cstdio>

namespace {

[[gnu::constructor]] void open_plugins() {
  if (!dlopen("libfoveal_tensorrt.so", RTLD_NOW | RTLD_LOCAL)) std::fprintf(stderr, "Foveal: %s\n", dlerror());
}

}  // namespace
