// Compiling ahead: the kernels of a call and of all smaller ones, on every core.
#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <thread>

#include "core/backend.h"
#include "core/lower.h"
#include "cuda/jit/compiler.h"

namespace foveal::cuda {

std::vector<KernelSource> kernels_up_to(const core::Call& largest, const GpuInfo& gpu, Backend backend) {
  std::map<std::string, std::string> names;  // by the text
  std::exception_ptr refusal;
  core::for_each_smaller_problem(largest, backend, [&](const rules::Problem& problem) {
    try {
      for (KernelSource& kernel : kernels_of(problem, gpu, backend)) {
        names.try_emplace(std::move(kernel.text), std::move(kernel.name));
      }
    } catch (const std::invalid_argument&) {  // a size that no GPU takes needs no kernel
      if (!refusal) refusal = std::current_exception();
    }
  });
  if (names.empty() && refusal) std::rethrow_exception(refusal);
  std::vector<KernelSource> kernels;
  kernels.reserve(names.size());
  for (const auto& [text, name] : names) kernels.push_back({name, text});
  return kernels;
}

std::size_t precompile(const core::Call& largest, const Context& context, const Progress& progress) {
  const Tensor& out = largest.tensors.out;
  const GpuInfo gpu = gpu_to_plan_for(out.device, out.data, context);
  const std::vector<KernelSource> kernels = kernels_up_to(largest, gpu, context.backend);
  const KernelCache cache = KernelCache::from_environment();

  std::vector<std::packaged_task<bool()>> tasks;
  std::vector<std::future<bool>> results;
  results.reserve(kernels.size());
  for (const KernelSource& kernel : kernels) {
    results.push_back(tasks.emplace_back([&] { return precompile(kernel, gpu.arch, cache); }).get_future());
  }
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < tasks.size(); i = next++) tasks[i]();
  };
  std::vector<std::jthread> workers(
      std::min<std::size_t>(tasks.size(), std::max(std::thread::hardware_concurrency(), 1U)));

  std::size_t compiled = 0;
  try {
    for (std::jthread& worker : workers) worker = std::jthread(work);
    for (std::size_t done = 0; done <= results.size(); ++done) {
      if (progress) progress(done, results.size());
      if (done < results.size() && results[done].get()) ++compiled;
    }
  } catch (...) {
    next = tasks.size();  // each worker ends after the kernel that it has begun
    throw;
  }
  return compiled;
}

}  // namespace foveal::cuda
