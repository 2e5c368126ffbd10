// Plans calls for made-up GPUs and compiles their kernels, so it needs NVRTC but no GPU. It fails if a kernel does not
// compile, spills in a main loop, or draws a C75xx note, which means that ptxas serialised its products.
//
//   foveal_compile_check [OPTION]... [PROBLEM [KERNEL]]
//
//   PROBLEM      only the problems whose name holds this
//   KERNEL       only the kernels whose name holds this, such as "hopper" or "decode.sm_90"
//   --all        on every GPU, rather than on sm_90a and one other for each problem
//   --sample     only one variant of each kernel
//   --keep DIR   also writes each kernel's source, cubin and ptxas report there
//   --write DIR  only writes the sources that `make lint` reads
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <regex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "../cpp/gpus.h"
#include "cuda/jit/compiler.h"
#include "problems.h"
#include "sass.h"

namespace foveal::compile_check {
namespace {

namespace fs = std::filesystem;

struct Arguments {
  std::string problem, kernel;
  bool all = false, sample = false;
  fs::path keep, write;
};

struct Job {
  const Problem* problem;
  int arch;
  cuda::KernelSource source;

  std::string kernel() const { return source.name + ".sm_" + std::to_string(arch); }
  std::string file(const char* extension) const {
    return std::regex_replace(problem->name, std::regex("\\W+"), "_") + "." + kernel() + extension;
  }
};

std::vector<Job> plan_jobs(const Arguments& arguments) {
  const cuda::GpuInfo others[] = {{"A100", 80, 108, 163 << 10, 40 << 20},
                                  {"Jetson Orin", 87, 16, 163 << 10, 4 << 20},
                                  {"RTX 4090", 89, 128, 99 << 10, 72 << 20},
                                  {"B200", 100, 148, 227 << 10, 126 << 20},
                                  {"RTX 5090", 120, 170, 99 << 10, 96 << 20}};

  std::vector<Job> jobs;
  std::set<std::pair<int, std::string>> met;
  const auto plan = [&](const Problem& problem, const cuda::GpuInfo& gpu) {
    for (cuda::KernelSource& source : kernels_of(problem, gpu)) {
      if (!met.emplace(gpu.arch, source.text).second) continue;
      Job job{&problem, gpu.arch, std::move(source)};
      if (job.kernel().find(arguments.kernel) != std::string::npos) jobs.push_back(std::move(job));
    }
  };
  for (const Problem& problem : problems()) {
    const std::string_view name = problem.name;
    if (name.find(arguments.problem) == std::string::npos) continue;
    // By name, so that a new problem moves no other to another GPU.
    const cuda::GpuInfo& chosen = others[std::accumulate(name.begin(), name.end(), 0U) % std::size(others)];
    plan(problem, cuda::kH100);
    for (const cuda::GpuInfo& gpu : others) {
      if (arguments.all || problem.everywhere || &gpu == &chosen) plan(problem, gpu);
    }
  }
  return jobs;
}

void write_file(const fs::path& path, std::string_view contents) {
  fs::create_directories(path.parent_path());
  if (!(std::ofstream(path, std::ios::binary) << contents)) throw std::runtime_error("cannot write " + path.string());
}

// One variant of each kernel: the one with the most features, whose source is the longest.
std::vector<Job> sample_of(const std::vector<Job>& jobs) {
  std::vector<Job> sample;
  for (const Job& job : jobs) {
    const auto same = std::ranges::find(sample, job.source.name, [](const Job& each) { return each.source.name; });
    if (same == sample.end()) {
      sample.push_back(job);
    } else if (job.source.text.size() > same->source.text.size()) {
      *same = job;
    }
  }
  return sample;
}

int number_before(const std::string& log, const std::string& words) {
  std::smatch match;
  if (!std::regex_search(log, match, std::regex("(\\d+) " + words))) {
    throw std::runtime_error("the log does not count the " + words + ":\n" + log);
  }
  return std::stoi(match[1]);
}

double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

std::string disassemble(const std::string& cubin) {
  const fs::path path = KERNEL_CACHE "/listing." + std::to_string(gettid());
  write_file(path, cubin);
  FILE* pipe = popen(("'" NVDISASM "' --print-code '" + path.string() + "'").c_str(), "r");
  std::string listing;
  for (int letter = 0; pipe && (letter = std::getc(pipe)) != EOF;) listing += static_cast<char>(letter);
  const bool listed = pipe && pclose(pipe) == 0;
  fs::remove(path);
  if (!listed) throw std::runtime_error("nvdisasm cannot read the kernel");
  return listing;
}

enum class Verdict { kPassed, kFailed, kNeedsNvdisasm };

std::pair<Verdict, std::string> judge(const cuda::Binary& binary) {
  if (std::regex_search(binary.log, std::regex("C75\\d\\d|warning")))
    return {Verdict::kFailed, "FAILED\n" + binary.log};
  if (number_before(binary.log, "bytes stack frame") == 0) return {Verdict::kPassed, ""};
  if (!fs::exists(NVDISASM)) return {Verdict::kNeedsNvdisasm, "not judged, for want of nvdisasm"};

  std::string spills;
  for (const std::string& spill : spills_in_main_loops(disassemble(binary.cubin))) spills += "\n    " + spill;
  if (spills.empty()) return {Verdict::kPassed, "outside the main loop"};
  return {Verdict::kFailed, "FAILED: the main loop uses local memory" + spills};
}

// Prints a line of the table, and the reason for a failure.
Verdict check(const Job& job, const fs::path& keep) try {
  if (!keep.empty()) write_file(keep / job.file(".cu"), job.source.text);
  const double start = thread_seconds();
  const cuda::Binary binary = cuda::compile(job.source, job.arch, cuda::KernelCache(KERNEL_CACHE));
  const double seconds = thread_seconds() - start;
  if (!keep.empty()) {
    write_file(keep / job.file(".cubin"), binary.cubin);
    write_file(keep / job.file(".log"), binary.log);
  }

  const auto [verdict, remark] = judge(binary);
  std::printf("%-36s %-28s %7.3f %9d %7d  %s\n", job.problem->name, job.kernel().c_str(), seconds,
              number_before(binary.log, "registers"), number_before(binary.log, "bytes spill stores"), remark.c_str());
  return verdict;
} catch (const std::runtime_error& error) {
  std::printf("%-36s %-28s FAILED\n%s\n", job.problem->name, job.kernel().c_str(), error.what());
  return Verdict::kFailed;
}

std::vector<Verdict> check_all(const std::vector<Job>& jobs, const fs::path& keep) {
  std::vector<Verdict> verdicts(jobs.size());
  std::atomic<std::size_t> next = 0;
  std::vector<std::thread> workers(std::max(std::thread::hardware_concurrency(), 1U));
  for (std::thread& worker : workers) {
    worker = std::thread([&] {
      for (std::size_t i = next++; i < jobs.size(); i = next++) verdicts[i] = check(jobs[i], keep);
    });
  }
  for (std::thread& worker : workers) worker.join();
  return verdicts;
}

Arguments parse(std::span<char*> words) {
  Arguments arguments;
  for (std::size_t i = 0, names = 0; i < words.size(); ++i) {
    const std::string word = words[i];
    if (word == "--all") {
      arguments.all = true;
    } else if (word == "--sample") {
      arguments.sample = true;
    } else if ((word == "--keep" || word == "--write") && i + 1 < words.size()) {
      (word == "--keep" ? arguments.keep : arguments.write) = fs::absolute(words[++i]);
    } else if (!word.starts_with("-") && names < 2) {
      (names++ == 0 ? arguments.problem : arguments.kernel) = word;
    } else {
      throw std::runtime_error(
          "usage: foveal_compile_check [--all] [--sample] [--keep DIR | --write DIR] [PROBLEM [KERNEL]]");
    }
  }
  return arguments;
}

}  // namespace
}  // namespace foveal::compile_check

int main(int argc, char** argv) try {
  using namespace foveal::compile_check;
  const Arguments arguments = parse({argv + 1, argv + argc});
  std::vector<Job> jobs = plan_jobs(arguments);
  if (arguments.sample || !arguments.write.empty()) jobs = sample_of(jobs);
  if (!arguments.write.empty()) {
    for (const Job& job : jobs) write_file(arguments.write / (job.source.name + ".cpp"), job.source.text);
    return 0;
  }

  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  std::printf("%s\n%-36s %-28s %7s %9s %7s\n", foveal::cuda::describe_compiler().c_str(), "problem", "kernel", "CPU s",
              "registers", "spilled");
  const std::vector<Verdict> verdicts = check_all(jobs, arguments.keep);
  const auto failed = std::count(verdicts.begin(), verdicts.end(), Verdict::kFailed);
  const auto unjudged = std::count(verdicts.begin(), verdicts.end(), Verdict::kNeedsNvdisasm);
  std::printf("%zu kernels, %td failed, %td not judged\n", jobs.size(), failed, unjudged);
  constexpr int kSkipped = 77;
  return jobs.empty() || failed > 0 ? 1 : unjudged > 0 ? kSkipped : 0;
} catch (const std::exception& error) {
  std::printf("%s\n", error.what());
  return 1;
}
