// The first GPU call of a process, and calls under load, with stand-ins for the driver and NVRTC.
#include <cuda.h>
#include <dlfcn.h>
#include <malloc.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <functional>
#include <latch>
#include <set>
#include <thread>

#include "../cpp/random_call.h"
#include "core/backend.h"
#include "core/errors.h"
#include "cuda/jit/nvrtc_search.h"
#include "cuda/kernels/decode/variant.h"
#include "stubs.h"

// The linker sends every dlopen here. A bare name finds only what a test has opened, and nothing of this machine's.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" void* __real_dlopen(const char* name, int flags);
extern "C" void* __wrap_dlopen(const char* name, int flags) {
  if (name[0] == '/') return __real_dlopen(name, flags);
  void* library = __real_dlopen(name, flags | RTLD_NOLOAD);
  return library ? library : __real_dlopen((std::string("/dev/null/") + name).c_str(), flags);
}
// NOLINTEND(readability-identifier-naming)

namespace foveal::test {
namespace {

std::size_t counters_offset() {
  const cuda::DecodeParams params{};
  return reinterpret_cast<const char*>(&params.counters) - reinterpret_cast<const char*>(&params);
}

// A paged step or prompt, whose tensors have addresses and no memory.
void call_gpu(std::int64_t batch = 1, std::int64_t tokens = 1, std::int64_t pages = 4, void* stream = nullptr,
              bool has_state = true) {
  constexpr std::uintptr_t kSpacing = std::uintptr_t{1} << 40;
  std::uintptr_t last = 0;
  const auto address = [&] { return reinterpret_cast<void*>(last += kSpacing); };
  const auto tensor = [&](Shape shape, DType dtype = DType::kBFloat16) {
    return contiguous(address(), dtype, shape, Device::cuda());
  };
  cached_attention({.q = tensor({batch, tokens, 8, 64}),
                    .k = tensor({batch, tokens, 2, 64}),
                    .v = tensor({batch, tokens, 2, 64}),
                    .out = tensor({batch, tokens, 8, 64})},
                   {.k = tensor({batch * pages, 16, 2, 64}),
                    .v = tensor({batch * pages, 16, 2, 64}),
                    .lengths = tensor({batch}, DType::kInt32),
                    .page_table = tensor({batch, pages}, DType::kInt32)},
                   {},
                   {.stream = stream,
                    .workspace = address(),
                    .workspace_size = kSpacing,
                    .state = has_state ? address() : nullptr,
                    .status = address()});
}

void call_gpu_with_drawn_sizes(unsigned seed, int calls, void* stream = nullptr) {
  std::minstd_rand draw(seed);
  const auto size = [&](unsigned bits) { return 1 + draw() % (1U << draw() % bits); };
  for (int i = 0; i < calls; ++i) {
    const std::int64_t batch = size(7), tokens = size(10);
    call_gpu(batch, tokens, tokens / 16 + size(10), stream);
  }
}

testing::AssertionResult first_call_says(std::initializer_list<std::string_view> phrases) try {
  call_gpu();
  return testing::AssertionFailure() << "the call worked";
} catch (const std::exception& error) {
  for (const std::string_view phrase : phrases) {
    if (std::string_view(error.what()).find(phrase) == std::string::npos) {
      return testing::AssertionFailure() << '"' << error.what() << "\" lacks \"" << phrase << '"';
    }
  }
  return testing::AssertionSuccess();
}

void run_in_threads(unsigned count, const std::function<void(unsigned)>& work) {
  std::latch start(count);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (unsigned index = 0; index < count; ++index) {
    threads.emplace_back([&, index] {
      start.arrive_and_wait();
      work(index);
    });
  }
}

class Startup : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(testing::UnitTest::GetInstance()->test_to_run_count(), 1) << "each test needs a process; use ctest";
    setenv("FOVEAL_CACHE_DIR", folder.c_str(), 1);
    for (const char* variable : {"FOVEAL_NVRTC", "CONDA_PREFIX", "CUDA_HOME"}) unsetenv(variable);
  }
  ~Startup() override { std::filesystem::remove_all(folder); }

  static StubDriver& add_driver() { return *static_cast<StubDriver*>(dlsym(dlopen(STUB_DRIVER, RTLD_NOW), "stub")); }
  static StubNvrtc& add_nvrtc() { return *static_cast<StubNvrtc*>(dlsym(dlopen(STUB_NVRTC, RTLD_NOW), "stub")); }

  // A copy of the stand-in, which reports that major version.
  void install_nvrtc(const std::string& below, int major) const {
    const std::string path = folder + "/" + below + "/libnvrtc.so." + std::to_string(major);
    std::filesystem::create_directories(folder + "/" + below);
    std::filesystem::copy_file(STUB_NVRTC, path);
    auto& nvrtc = *static_cast<StubNvrtc*>(dlsym(dlopen(path.c_str(), RTLD_NOW), "stub"));
    nvrtc.major = major;
    nvrtc.minor = 8;
  }

  const std::string folder = testing::TempDir() + "foveal-startup-" + std::to_string(getpid());
};

constexpr std::string_view kInstallDriver = "install NVIDIA's driver 525 or later";
constexpr std::string_view kInstallNvrtc = "pip install --upgrade nvidia-cuda-nvrtc";

TEST_F(Startup, NoDriver) { EXPECT_TRUE(first_call_says({"no NVIDIA driver was found", kInstallDriver})); }

TEST_F(Startup, OldDriver) {
  ASSERT_TRUE(dlopen(STUB_OLD_DRIVER, RTLD_NOW));
  EXPECT_TRUE(first_call_says({"driver is for CUDA 11.8", kInstallDriver}));
}

TEST_F(Startup, StubOfAToolkit) {
  add_driver().version = 0;
  EXPECT_TRUE(first_call_says({"libcuda.so.1 is no working driver", kInstallDriver}));
}

TEST_F(Startup, OldGpu) {
  add_driver().arch = 75;
  EXPECT_TRUE(first_call_says({"is sm_75", "sm_80 or later"}));
}

TEST_F(Startup, NoNvrtcUntilItIsInstalled) {
  const StubDriver& driver = add_driver();
  EXPECT_TRUE(first_call_says({"NVRTC, which compiles the GPU kernels, was not found", kInstallNvrtc}));
  add_nvrtc();
  call_gpu();
  EXPECT_EQ(driver.launches, 1);
}

TEST_F(Startup, WrongPathOfNvrtc) {
  add_driver();
  setenv("FOVEAL_NVRTC", (folder + "/absent.so").c_str(), 1);
  EXPECT_TRUE(first_call_says({"FOVEAL_NVRTC must be the path of libnvrtc", "absent.so"}));
}

TEST_F(Startup, OldNvrtc) {
  add_driver().version = 12000;
  StubNvrtc& nvrtc = add_nvrtc();
  nvrtc.major = 12;
  nvrtc.minor = 5;
  EXPECT_TRUE(first_call_says({"NVRTC 12.5", "needs 12.6", kInstallNvrtc}));
  nvrtc.minor = 6;
  EXPECT_NO_THROW(call_gpu());
}

TEST_F(Startup, NvrtcNewerThanTheDriver) {
  StubDriver& driver = add_driver();
  driver.version = 12080;
  add_nvrtc();
  EXPECT_TRUE(first_call_says({"CUDA 12.8", "NVRTC 13.0", "pip install nvidia-cuda-nvrtc-cu12"}));
}

TEST_F(Startup, TheDriverChoosesBetweenTwoWheels) {
  StubDriver& driver = add_driver();
  install_nvrtc("site-packages/nvidia/cu13/lib", 13);
  install_nvrtc("site-packages/nvidia/cuda_nvrtc/lib", 12);
  cuda::add_package_folder(folder + "/site-packages");
  EXPECT_EQ(cuda::find_nvrtc().version.major, 13);
  driver.version = 12080;
  EXPECT_EQ(cuda::find_nvrtc().version.major, 12);
}

TEST_F(Startup, CondaOfThePackages) {
  add_driver().version = 12080;
  install_nvrtc("lib", 12);
  cuda::add_package_folder(folder + "/lib/python3.12/site-packages");
  EXPECT_EQ(cuda::find_nvrtc().path, folder + "/lib/libnvrtc.so.12");
}

TEST_F(Startup, ActiveConda) {
  add_driver().version = 12080;
  install_nvrtc("lib", 12);
  setenv("CONDA_PREFIX", folder.c_str(), 1);
  EXPECT_EQ(cuda::find_nvrtc().path, folder + "/lib/libnvrtc.so.12");
}

class OtherGpu : public Startup {
 protected:
  OtherGpu() { driver.records = true; }

  // A decode that wants clusters of 16.
  static void step(void* stream = nullptr, bool has_state = true) { call_gpu(1, 1, 256, stream, has_state); }

  const void* counters_of_step(void* stream, bool has_state) const {
    step(stream, has_state);
    const void* counters = nullptr;
    std::memcpy(&counters, &driver.params[counters_offset()], sizeof counters);
    return counters;
  }

  StubDriver& driver = add_driver();
  StubNvrtc& nvrtc = add_nvrtc();
};

struct GpuCase {
  int arch, room;
  const char* target;
  int cluster;
};
class EachGpu : public OtherGpu, public testing::WithParamInterface<GpuCase> {};

TEST_P(EachGpu, GetsCodeThatRunsThereAndClustersThatFit) {
  const auto [arch, room, target, cluster] = GetParam();
  driver.arch = arch;
  driver.largest_cluster = room;
  step();
  EXPECT_EQ(driver.image.substr(0, driver.image.find('\n')), std::string("-arch=") + target);
  EXPECT_EQ(driver.cluster, cluster);
  EXPECT_EQ(driver.pdl, arch >= 90);
}

INSTANTIATE_TEST_SUITE_P(, EachGpu,
                         testing::Values(GpuCase{87, 1, "sm_80", 1}, GpuCase{90, 16, "sm_90a", 16},
                                         GpuCase{90, 8, "sm_90a", 8}, GpuCase{90, 2, "sm_90a", 1},
                                         GpuCase{100, 16, "sm_100", 16}, GpuCase{103, 16, "sm_100", 16},
                                         GpuCase{110, 4, "compute_100", 4}, GpuCase{120, 8, "sm_120", 8},
                                         GpuCase{121, 8, "sm_120", 8}, GpuCase{130, 8, "compute_120", 8}),
                         [](const auto& each) {
                           return core::join("sm_", each.param.arch, "_with_room_for_", each.param.room);
                         });

TEST_F(OtherGpu, AGreenContextGetsAPlanForItsOwnSms) {
  step();
  EXPECT_GT(driver.ctas, 16);
  driver.green_sms = 16;
  driver.largest_cluster = 2;
  step();
  EXPECT_LE(driver.ctas, 16);
}

TEST_F(OtherGpu, AnOldDriverCapturesNoDependentLaunch) {
  driver.version = 12020;
  nvrtc.major = 12;
  nvrtc.minor = 8;
  step();
  EXPECT_TRUE(driver.pdl);
  driver.capture = 1;
  step();
  EXPECT_FALSE(driver.pdl);
}

TEST_F(OtherGpu, CallsThatMayOverlapShareNoCounters) {
  char streams[2];
  std::set<const void*> all{counters_of_step(streams, true)};
  for (driver.capture = 0; driver.capture < 3; ++driver.capture) {
    for (char& stream : streams) {
      const void* counters = counters_of_step(&stream, driver.capture > 0);
      EXPECT_TRUE(all.insert(counters).second);
      EXPECT_EQ(counters_of_step(&stream, false), counters);
    }
  }
}

TEST_F(OtherGpu, GraphsHoldTheirCountersUntilTheyAreDestroyed) {
  constexpr int kGraphs = 300;
  const auto capture_many = [&] {
    std::set<const void*> all;
    for (int i = 0; i < kGraphs; ++i) ++driver.capture, all.insert(counters_of_step(nullptr, true));
    EXPECT_EQ(all.size(), kGraphs);
    for (const auto& [destroy, argument] : std::exchange(driver.user_objects, {})) destroy(argument);
    return int(driver.allocations);
  };
  const int allocations = capture_many();
  EXPECT_EQ(capture_many(), allocations);
}

TEST_F(OtherGpu, NothingIsLaunchedWithoutRoomForCounters) {
  driver.allocate_status = CUDA_ERROR_OUT_OF_MEMORY;
  for (driver.capture = 0; driver.capture < 2; ++driver.capture) EXPECT_THROW(step(nullptr, false), std::runtime_error);
  EXPECT_EQ(driver.launches, 0);
  driver.allocate_status = CUDA_SUCCESS;
  driver.capture = 1;
  EXPECT_NE(counters_of_step(nullptr, false), nullptr);
}

class Load : public Startup {
 protected:
  StubDriver& driver = add_driver();
};

TEST_F(Load, ACallWorksAfterTheDriverRanOutOfMemory) {
  const StubNvrtc& nvrtc = add_nvrtc();
  driver.load_status = CUDA_ERROR_OUT_OF_MEMORY;
  EXPECT_TRUE(first_call_says({"could not load a kernel: out of memory"}));
  EXPECT_EQ(driver.launches, 0);
  driver.load_status = CUDA_SUCCESS;
  call_gpu();
  EXPECT_EQ(driver.launches, 1);
  EXPECT_EQ(nvrtc.compiles, 1);
}

TEST_F(Load, AFailedLaunchThrows) {
  add_nvrtc();
  driver.launch_status = CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  EXPECT_TRUE(first_call_says({"could not launch a kernel"}));
  driver.launch_status = CUDA_SUCCESS;
  call_gpu();
  EXPECT_EQ(driver.launches, 1);
}

TEST_F(Load, CallsLeaveTheHeapAsItWas) {
  add_nvrtc();
  const auto serve = [] { call_gpu_with_drawn_sizes(1, 20'000); };
  serve();
  const std::size_t before = mallinfo2().uordblks;
  serve();
  EXPECT_LT(mallinfo2().uordblks, before + 20'000);  // malloc's own caches count too; a leak takes 32 bytes a call
  EXPECT_EQ(driver.repeated_modules, 0);
}

TEST_F(Load, ThreadsCompileEachKernelOnce) {
  constexpr int kThreads = 8, kCalls = 300;
  const StubNvrtc& nvrtc = add_nvrtc();
  run_in_threads(kThreads, [](unsigned index) {
    char stream = 0;
    if (index % 4 == 0) cuda::describe_machine();
    call_gpu_with_drawn_sizes(1 + index / 2, kCalls, &stream);  // in pairs, which meet each new kernel together
  });
  EXPECT_GT(driver.modules, 10);
  EXPECT_EQ(driver.repeated_modules, 0);
  EXPECT_EQ(nvrtc.compiles, driver.modules);
  EXPECT_GE(driver.launches, kThreads * kCalls);
}

TEST_F(Load, ThreadsGetTheResultsOfOneOnTheCpu) {
  constexpr unsigned kThreads = 4, kCalls = 12;
  const auto results = [] {
    std::vector<Values> all;
    for (unsigned seed = 0; seed < kCalls; ++seed) {
      RandomCall call(seed);
      all.push_back(values_of(call.run().out));
    }
    return all;
  };
  std::vector<Values> together[kThreads];
  run_in_threads(kThreads, [&](unsigned index) { together[index] = results(); });
  const std::vector<Values> alone = results();
  for (const std::vector<Values>& each : together) {
    for (unsigned call = 0; call < kCalls; ++call) EXPECT_TRUE(near(each[call], alone[call], 0)) << "seed " << call;
  }
}

}  // namespace
}  // namespace foveal::test
