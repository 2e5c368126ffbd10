// Says what went wrong, in which thread, and at which line of the kernel.
#include <dlfcn.h>
#include <execinfo.h>

#include <cstdarg>
#include <cstdio>
#include <set>
#include <sstream>

#include "machine.h"

namespace foveal::emulator {
namespace {

// The calls on the running thread's stack that lie in the kernel, as arguments for addr2line.
std::string call_sites() {
  std::array<void*, 64> frames{};
  const int count = backtrace(frames.data(), frames.size());
  std::string sites;
  for (int i = 0; i < count; ++i) {
    Dl_info object;
    if (!dladdr(frames[i], &object) || object.dli_fname != grid->kernel.path) continue;
    sites += format(" %tx", static_cast<char*>(frames[i]) - static_cast<char*>(object.dli_fbase) - 1);
  }
  return sites;
}

std::string source_lines(const std::string& sites) {
  if (sites.empty()) return "";
  std::istringstream lines(run_command("addr2line --inlines --basenames -e '" + grid->kernel.path + "'" + sites).text);
  std::string text;
  for (std::string line; std::getline(lines, line);) {
    text += (text.empty() ? "\n    at " : " < ") + line.substr(0, line.find(" (discriminator"));
  }
  return text;
}

std::string name_of(const Cta& cta) { return format("CTA (%u, %u, %u)", cta.index[0], cta.index[1], cta.index[2]); }

// Such as "0-31, 64".
std::string ranges_of(const std::set<int>& numbers) {
  std::string text;
  for (const int n : numbers) {
    if (!numbers.contains(n - 1)) {
      text += format(text.empty() ? "%d" : ", %d", n);
    } else if (!numbers.contains(n + 1)) {
      text += format("-%d", n);
    }
  }
  return text;
}

// The threads of one CTA, by what they wait for and where.
std::map<std::pair<std::string, std::string>, std::set<int>> testimonies;

}  // namespace

std::string format(const char* pattern, ...) {
  std::array<char, 512> text{};
  va_list arguments;
  va_start(arguments, pattern);
  std::vsnprintf(text.data(), text.size(), pattern, arguments);
  va_end(arguments);
  return text.data();
}

void fail(const std::string& what) {
  grid->failure = format("%s: thread %d of %s ", grid->kernel.name.c_str(), self->index, name_of(*self->cta).c_str()) +
                  what + source_lines(call_sites());
  leave();
}

void require_sm89(const char* instruction) {
  if (grid->gpu.arch < 89) fail(format("uses %s, which sm_%d lacks", instruction, grid->gpu.arch));
}

void require_sm90(const char* instruction) {
  if (grid->gpu.arch != 90) fail(format("uses %s, which sm_%d lacks", instruction, grid->gpu.arch));
}

void testify(const std::string& awaited) {
  if (!awaited.empty()) {
    std::set<int>& threads = testimonies[{awaited, call_sites()}];
    const bool speaks_for_warp = self->warp->arrived == kAllLanes;
    for (const Thread& thread : self->warp->threads) {
      if (speaks_for_warp || &thread == self) threads.insert(thread.index);
    }
  }
  leave();
}

std::string describe_deadlock() {
  constexpr int kMostCtas = 8;
  grid->is_stuck = true;
  std::string text = grid->kernel.name + ": deadlock";
  int ctas = 0;
  for (Cluster& cluster : grid->resident) {
    for (Cta& cta : cluster.ctas) {
      if (cta.has_ended || ++ctas > kMostCtas) continue;
      testimonies.clear();
      for (Warp& warp : cta.warps) {
        for (Thread& thread : warp.threads) {
          if (!(warp.exited & thread.bit())) resume(thread);
        }
      }
      for (const auto& [wait, threads] : testimonies) {
        text += "\n  " + name_of(cta) + ", threads " + ranges_of(threads) + " wait for " + wait.first;
        text += source_lines(wait.second);
      }
    }
  }
  return ctas > kMostCtas ? text + format("\n  and %d more CTAs", ctas - kMostCtas) : text;
}

}  // namespace foveal::emulator
