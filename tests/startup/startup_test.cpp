// The first GPU call of a process, and calls under load, with stand-ins for the driver and NVRTC.
#include <cuda.h>
#include <dlfcn.h>
#include <malloc.h>
#include <unistd.h>

#include <filesystem>
#include <functional>
#include <latch>
#include <thread>

#include "../cpp/random_call.h"
#include "core/backend.h"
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

// A paged step or prompt, whose tensors have addresses and no memory.
void call_gpu(std::int64_t batch = 1, std::int64_t tokens = 1, std::int64_t pages = 4, void* stream = nullptr) {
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
                   {}, {.stream = stream, .workspace = address(), .workspace_size = kSpacing, .state = address()});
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
    unsetenv("FOVEAL_NVRTC");
  }
  ~Startup() override { std::filesystem::remove_all(folder); }

  static StubDriver& add_driver() { return *static_cast<StubDriver*>(dlsym(dlopen(STUB_DRIVER, RTLD_NOW), "stub")); }
  static StubNvrtc& add_nvrtc() { return *static_cast<StubNvrtc*>(dlsym(dlopen(STUB_NVRTC, RTLD_NOW), "stub")); }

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
  driver.load_status = CUDA_ERROR_INVALID_IMAGE;
  add_nvrtc();
  EXPECT_TRUE(first_call_says({"CUDA 12.8", "NVRTC 13.0", "pip install nvidia-cuda-nvrtc-cu12"}));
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
