#include "gpu.h"

#include <algorithm>
#include <chrono>
#include <cstdio>

namespace foveal::trt {
namespace {

using cuda::driver;
using cuda::find_symbol;

struct HostDriver {
  void* library = driver().library;
  FOVEAL_IMPORT(allocate, cuMemAlloc);
  FOVEAL_IMPORT(free, cuMemFree);
  FOVEAL_IMPORT(set_bytes, cuMemsetD8);
  FOVEAL_IMPORT(set_words, cuMemsetD32);
  FOVEAL_IMPORT(upload, cuMemcpyHtoD);
  FOVEAL_IMPORT(download, cuMemcpyDtoH);
  FOVEAL_IMPORT(create_stream, cuStreamCreate);
  FOVEAL_IMPORT(wait, cuStreamSynchronize);
  FOVEAL_IMPORT(begin_capture, cuStreamBeginCapture);
  FOVEAL_IMPORT(end_capture, cuStreamEndCapture);
  FOVEAL_IMPORT(instantiate, cuGraphInstantiateWithFlags);
  FOVEAL_IMPORT(launch_graph, cuGraphLaunch);
  FOVEAL_IMPORT(destroy_graph, cuGraphDestroy);
  FOVEAL_IMPORT(destroy_executable, cuGraphExecDestroy);
  CUstream stream = nullptr;
};

void check(CUresult status) { driver().check(status, "serve the test host"); }

const HostDriver& api() {
  static const HostDriver opened = [] {
    HostDriver host;
    CUcontext context = nullptr;
    check(driver().retain_primary_context(&context, 0));
    check(driver().push_context(context));
    check(host.create_stream(&host.stream, CU_STREAM_DEFAULT));  // so that the copies above are ordered with it
    return host;
  }();
  return opened;
}

CUdeviceptr address_of(const void* twin) { return reinterpret_cast<CUdeviceptr>(twin); }

std::vector<char> contents(CUdeviceptr address, std::size_t bytes) {
  std::vector<char> copy(bytes);
  check(api().download(copy.data(), address, bytes));
  return copy;
}

using Graph = std::unique_ptr<CUgraph_st, decltype(HostDriver::destroy_graph)>;

Graph capture(const std::function<void()>& enqueue) {
  check(api().begin_capture(api().stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  std::exception_ptr refusal;
  try {
    enqueue();
  } catch (...) {
    refusal = std::current_exception();
  }
  CUgraph captured = nullptr;
  const CUresult status = api().end_capture(api().stream, &captured);
  Graph graph(captured, api().destroy_graph);
  if (status == CUDA_SUCCESS || !refusal) check(status);
  if (refusal) std::rethrow_exception(refusal);
  return graph;
}

void replay(const Graph& graph) {
  CUgraphExec executable = nullptr;
  check(api().instantiate(&executable, graph.get(), 0));
  check(api().launch_graph(executable, api().stream));
  check(api().destroy_executable(executable));
}

}  // namespace

bool has_gpu() {
  static const bool found = [] {
    try {
      api();
      std::puts("Plugins are enqueued on cuda:0.");
      return true;
    } catch (const std::runtime_error& error) {
      std::printf("Plugins are not enqueued, and their logic runs on the CPU: %s\n", error.what());
      return false;
    }
  }();
  return found;
}

void* allocate_twin(std::size_t bytes) {
  CUdeviceptr address = 0;
  if (has_gpu()) check(api().allocate(&address, bytes));
  return reinterpret_cast<void*>(address);
}

void free_twin(void* twin) {
  if (twin) api().free(address_of(twin));
}

void fill_words(void* twin, std::size_t count, std::uint32_t word) {
  check(api().set_words(address_of(twin), word, count));
}

double time_in_graph(const std::function<void(CUstream)>& enqueue) {
  constexpr int kEnqueues = 200, kRounds = 7;
  const Graph graph = capture([&] {
    for (int i = 0; i < kEnqueues; ++i) enqueue(api().stream);
  });
  CUgraphExec executable = nullptr;
  check(api().instantiate(&executable, graph.get(), 0));
  auto fastest = std::chrono::steady_clock::duration::max();
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    check(api().launch_graph(executable, api().stream));
    check(api().wait(api().stream));
    fastest = std::min(fastest, std::chrono::steady_clock::now() - start);
  }
  check(api().destroy_executable(executable));
  return std::chrono::duration<double, std::micro>(fastest).count() / kEnqueues;
}

void Rig::run(const std::function<void(Launcher&, const View&)>& steps) {
  if (!has_gpu()) return run_on_cpu(steps);
  run_captured_and_eager(*this, 0, [&](void*, CUstream stream) {
    Launcher launcher(Device::cuda(), {.stream = stream});
    steps(launcher, [&](Buffer buffer) {
      buffer.data = reinterpret_cast<void*>(address_of(buffer.data));
      buffer.device = launcher.device();
      return buffer.view();
    });
  });
}

void run_captured_and_eager(Rig& rig, std::size_t workspace_bytes,
                            const std::function<void(void*, CUstream)>& enqueue) {
  constexpr std::size_t kFenceBytes = 4096;
  const DeviceMemory workspace(allocate_twin(workspace_bytes + kFenceBytes), free_twin);
  const auto run = [&](const std::function<void()>& act) {
    for (const Rig::Block& block : rig.blocks())
      check(api().upload(address_of(block.twin), block.host.data(), block.host.size()));
    check(api().set_bytes(address_of(workspace.get()), 0xFF, workspace_bytes + kFenceBytes));
    act();
    check(api().wait(api().stream));
    EXPECT_EQ(contents(address_of(workspace.get()) + workspace_bytes, kFenceBytes),
              std::vector<char>(kFenceBytes, char(0xFF)));
    std::vector<std::vector<char>> after;
    for (const Rig::Block& block : rig.blocks()) after.push_back(contents(address_of(block.twin), block.host.size()));
    return after;
  };

  const auto directly = [&] { enqueue(workspace.get(), api().stream); };
  const Graph graph = capture(directly);
  const auto replayed = run([&] { replay(graph); });
  EXPECT_TRUE(run(directly) == replayed) << "a captured enqueue gives other bits than a direct one";
  for (std::size_t i = 0; i < replayed.size(); ++i) std::ranges::copy(replayed[i], rig.blocks()[i].host.begin());
}

}  // namespace foveal::trt
