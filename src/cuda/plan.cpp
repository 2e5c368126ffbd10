#include "cuda/plan.h"

#include "core/errors.h"

namespace foveal::cuda {
namespace {

std::size_t padded_bytes(const Step& step) { return round_up<std::size_t>(step.workspace_bytes, 16); }

}  // namespace

std::size_t Plan::workspace_bytes() const {
  std::size_t bytes = 0;
  for (const auto& step : steps) bytes += padded_bytes(*step);
  return bytes;
}

void Plan::run(Runtime runtime) const {
  for (const auto& step : steps) {
    step->run(runtime);
    runtime.workspace += padded_bytes(*step);
  }
}

std::string Plan::describe() const {
  std::string text;
  for (const auto& step : steps) text += step->describe() + '\n';
  for (const auto& [what, why] : omissions) text += core::join("not ", what, ": ", why, '\n');
  return text;
}

std::vector<KernelSource> Plan::kernels() const {
  std::vector<KernelSource> all;
  for (const auto& step : steps) {
    for (KernelSource& source : step->kernels()) all.push_back(std::move(source));
  }
  return all;
}

}  // namespace foveal::cuda
