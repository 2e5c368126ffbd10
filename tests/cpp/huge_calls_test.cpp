// Calls whose every size is in range, but whose products are too large for a GPU's grid or memory.
#include "cuda/kernels/mask_summary/plan.h"
#include "gpus.h"
#include "planned.h"

namespace foveal::test {
namespace {

std::string refusal_of(const Tensors& tensors, const Options& options) {
  try {
    cuda::plan_call(lowered(tensors, options), cuda::kHopper);
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

Tensor broadcast(Shape shape) {
  Tensor tensor{.dtype = DType::kBFloat16, .rank = 4, .strides = {0, 0, 0, 1}};
  std::ranges::copy(shape, tensor.shape.begin());
  return tensor;
}

TEST(HugeCalls, TooManyTokensToPrepare) {
  const Tensor q = planned({4096, 128, 1, 64}), k = planned({4096, 1 << 28, 1, 64});
  const Options options{.inputs = {.qkv_bias = {.k = planned({1, 64})}}};
  EXPECT_NE(refusal_of({q, k, k, q}, options).find("groups of tokens to prepare"), std::string::npos);
}

TEST(HugeCalls, TooManyTilesOfAMask) {
  const Tensor q = planned({1, 1 << 28, 1, 64});
  const Options options{.sequences = {.q_lengths = planned({1}, DType::kInt32)},
                        .mask = {.dense = planned({1 << 28, 1}, DType::kBool)}};
  const rules::Problem problem = lowered({q, q, q, q}, options);
  EXPECT_THROW(cuda::plan_mask_summary(problem, 128, 128), std::invalid_argument);
}

TEST(HugeCalls, TooManyBytesOfWorkspace) {
  const Tensor q = planned({1 << 16, 128, 1 << 16, 64}), k = broadcast({1 << 16, 1 << 28, 1 << 16, 64});
  const Options options{.inputs = {.qkv_bias = {.k = planned({1 << 16, 64})}}};
  EXPECT_NE(refusal_of({q, k, k, q}, options).find("bytes of workspace"), std::string::npos);
}

}  // namespace
}  // namespace foveal::test
