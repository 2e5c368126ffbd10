// The settings and the counts of the stand-ins for NVIDIA's libraries. Each exports one, named `stub`.
#pragma once

#include <atomic>
#include <string>
#include <utility>
#include <vector>

struct StubDriver {
  static constexpr unsigned long long kFirstAllocation = 1ULL << 50;

  int version = 13000, arch = 90;
  int largest_cluster = 16, green_sms = 0;  // with SMs of its own, every stream is a green context's
  int load_status = 0, launch_status = 0, allocate_status = 0;  // each a CUresult
  unsigned long long capture = 0;                               // the id of one that takes every stream
  std::vector<std::pair<void (*)(void*), void*>> user_objects;  // of all graphs, as destructors and their arguments
  std::atomic<int> modules = 0, repeated_modules = 0, launches = 0, allocations = 0;

  // Of the last launch, while `records`.
  bool records = false, pdl = false;
  int cluster = 1, ctas = 0;
  std::string image, params;
};

struct StubNvrtc {
  int major = 13, minor = 0;
  std::vector<int> archs{80, 86, 89, 90, 100, 101, 120};
  std::atomic<int> compiles = 0;
};
