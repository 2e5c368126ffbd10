// The settings and the counts of the stand-ins for NVIDIA's libraries. Each exports one, named `stub`.
#pragma once

#include <atomic>

struct StubDriver {
  int version = 13000, arch = 90;
  int load_status = 0, launch_status = 0;  // each a CUresult
  std::atomic<int> modules = 0, repeated_modules = 0, launches = 0;
};

struct StubNvrtc {
  int major = 13, minor = 0;
  std::atomic<int> compiles = 0;
};
