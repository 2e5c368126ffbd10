// Runs the steps of steps.h where the buffers are.
#pragma once

#include "cuda/gpu.h"
#include "gpt/settings.h"
#include "gpt/steps.h"
#include "plugin/run.h"

namespace foveal::trt::gpt {

struct StepVariant {
  std::string_view name;

  bool operator==(const StepVariant&) const = default;
};
cuda::KernelSource source_of(const StepVariant& variant);

void launch(const StepVariant& variant, const void* params, Size count, const Run& run);

template <class Step>
void for_each(const Run& run, Size count, const Step& step) {
  if (!run.writes() || count == 0) return;
  if (run.device().kind == Device::Kind::kCuda) {
    const StepParams<Step> params{step, count};
    return launch({Step::kName}, &params, count, run);
  }
  for (Size index = 0; index < count; ++index) step(index);
}

template <class T>
T* data_of(const Tensor& tensor) {
  return static_cast<T*>(tensor.data);
}

}  // namespace foveal::trt::gpt
