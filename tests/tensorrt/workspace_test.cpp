// What is asked for on the largest shapes must serve every smaller call, on every GPU. Nothing here is computed.
#include <algorithm>

#include "idle_gpu.h"
#include "rig.h"

namespace foveal::trt {
namespace {

using Int = std::int64_t;

class Workspace : public testing::Test {
 protected:
  void TearDown() override { cuda::attach_host_gpu(nullptr); }

  // Half of the time an H100.
  Backend attach_some_gpu() {
    static IdleGpu h100;
    static IdleGpu others[] = {IdleGpu({"A100", 80, 108, 163 << 10, 40 << 20}),
                               IdleGpu({"Jetson Orin", 87, 16, 163 << 10, 4 << 20}),
                               IdleGpu({"RTX 5090", 120, 170, 99 << 10, 96 << 20})};
    const bool hopper = one_in(2);
    cuda::attach_host_gpu(hopper ? &h100 : &others[random_() % 3]);
    return hopper ? Backend::kCudaHopper : Backend::kCudaPortable;
  }

  bool one_in(int n) { return random_() % n == 0; }
  Int pick(Axes choices) { return choices.begin()[random_() % choices.size()]; }

  // Often the most, and otherwise as likely below ten as in the thousands.
  Int up_to(Int most) {
    return one_in(3) ? most : std::llround(std::pow(most, std::uniform_real_distribution<>()(random_)));
  }

  std::mt19937 random_;
};

struct Sizes {
  Int batch, tokens, keys;
};

// What a plugin's fields would fix.
struct Choices {
  Int kv_heads, group, dim;
  DType dtype, stored;
  bool cached, paged, packed, rope, ring, beams, window, mask, bits, invariant;
  Precision precision;
};

struct Call {
  Call(const Choices& s, Sizes z) {
    const auto planned = [](DType dtype, Axes shape) { return contiguous(nullptr, dtype, shape); };
    const auto rows = [&](Int count, Int heads) {
      return s.packed ? planned(s.dtype, {z.batch * count, heads, s.dim})
                      : planned(s.dtype, {z.batch, count, heads, s.dim});
    };
    const Int heads = s.kv_heads * s.group, given = s.cached || s.packed ? z.tokens : z.keys;
    tensors = {rows(z.tokens, heads), rows(given, s.kv_heads), rows(given, s.kv_heads), rows(z.tokens, heads)};
    options.sequences.max_q_len = z.tokens;
    options.quantization.precision = s.precision;
    options.batch_invariant = s.invariant;
    if (s.packed) options.sequences.q_offsets = planned(DType::kInt32, {z.batch + 1});
    if (s.rope) options.rope.table = planned(DType::kFloat32, {1 << 20, s.dim / 2, 2});
    if (s.window || s.ring) options.mask = {.window = {.left = 300}, .sink_tokens = s.ring ? 4 : 0};
    const Int keys = s.cached ? z.keys : given;
    if (s.mask) options.mask.dense = planned(DType::kBool, {z.batch, s.window ? heads : 1, z.tokens, keys});
    if (s.bits) options.mask.bit_mask.words = planned(DType::kInt32, {z.batch, 1, z.tokens, (keys + 31) / 32});
    if (!s.cached) return;

    const Int width = (z.keys + 63) / 64, slots = s.paged ? 64 * width : z.keys;
    cache.k = cache.v = planned(s.stored, {z.batch * (s.paged ? width : 1), s.paged ? 64 : slots, s.kv_heads, s.dim});
    cache.lengths = planned(DType::kInt32, {z.batch});
    options.sequences.max_kv_len = z.keys;
    if (s.paged) cache.page_table = planned(DType::kInt32, {z.batch, width});
    if (s.ring) cache.ring = Ring{};
    if (s.beams) cache.beams.indirection = planned(DType::kInt32, {1, z.batch, slots});
  }

  Tensors tensors;
  KVCache cache;
  Options options;
};

TEST_F(Workspace, CoversEverySmallerCall) {
  int needs_more_than_the_largest = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    Choices s{pick({1, 2, 8}),
              pick({1, 4, 7, 48}),
              pick({32, 64, 72, 128, 256, 512}),
              {},
              {},
              !one_in(3),
              one_in(2),
              one_in(2),
              one_in(2),
              one_in(6),
              one_in(8),
              one_in(4),
              one_in(5),
              one_in(8),
              one_in(10),
              Precision(pick({0, 0, 1, 2, 3}))};
    s.dtype = one_in(6) ? DType::kFloat32 : DType::kFloat16;
    s.stored = one_in(3) ? DType::kFloat8E4M3 : s.dtype;
    const Sizes most{up_to(256), up_to(4096), 8 + up_to(32768)};
    const Int scores = most.batch * s.kv_heads * s.group * most.tokens * most.keys;
    if (scores > Int{1} << 34) s.mask = s.bits = false;  // no GPU could hold it
    const Call largest(s, most);
    std::size_t bound = 0;
    Launcher launcher = Launcher::for_sizing({}, Backend::kCudaHopper, bound);
    launcher.attend(largest.tensors, s.cached ? &largest.cache : nullptr, largest.options);

    const Context context{.backend = attach_some_gpu()};
    const auto need = [&](const Call& c) {
      return s.cached ? workspace_bytes(c.tensors, c.cache, c.options, context)
                      : workspace_bytes(c.tensors, c.options, context);
    };
    const std::size_t own_need = need(largest);
    for (int smaller = 0; smaller < 30; ++smaller) {
      const Call call(s, {up_to(most.batch), up_to(most.tokens), 8 + up_to(most.keys - 8)});
      const std::size_t bytes = need(call);
      needs_more_than_the_largest += bytes > own_need;

      // The shell takes the bound of an enqueue's own shapes for the size of the workspace.
      std::size_t own_bound = 0;
      launcher = Launcher::for_sizing({}, Backend::kCudaHopper, own_bound);
      launcher.attend(call.tensors, s.cached ? &call.cache : nullptr, call.options);
      ASSERT_LE(bytes, own_bound) << "trial " << trial;
      ASSERT_LE(own_bound, bound) << "trial " << trial;
    }
  }
  EXPECT_GT(needs_more_than_the_largest, 500) << "the shapes no longer show why a bound is needed";
}

Buffers with_outputs(const Layer& layer, const std::vector<Buffer>& inputs) {
  return {inputs, layer.outputs_for(inputs)};
}

TEST_F(Workspace, OfAModelIsLittleMoreThanItsQueries) {
  const Layer layer =
      layer_of(edge_llm_attention(),
               {{"num_q_heads", {32}}, {"num_kv_heads", {8}}, {"head_size", {128}}, {"enable_tree_attention", {1}}});
  // As in a real profile, the largest tree is far smaller than the largest prompt.
  const Buffers largest = with_outputs(layer, {{nullptr, Type::kFloat16, {8, 4096, 48 * 128}},
                                               {nullptr, Type::kFloat16, {8, 2, 8, 32768, 128}},
                                               {nullptr, Type::kInt32, {8}},
                                               {nullptr, Type::kFloat32, {1, 32768, 128}},
                                               {nullptr, Type::kInt32, {8}},
                                               {nullptr, Type::kInt32, {8, 60, 2}},
                                               {nullptr, Type::kInt32, {8, 60}}});
  const std::size_t queries = largest.outputs[0].bytes(), bytes = layer.workspace_bytes(largest, Device::cuda());
  EXPECT_GE(bytes, queries);
  EXPECT_LE(bytes, queries + (64 << 20));
}

TEST_F(Workspace, IsFoundForLargestShapesThatDisagree) {
  const Layer layer = layer_of(foveal_attention(), {{"has_mask", {1}}});
  const auto bytes = [&](const Shape& v, const Shape& mask) {
    const Buffer q{nullptr, Type::kFloat16, {4, 8, 512, 64}};
    return layer.workspace_bytes(with_outputs(layer, {q, q, {nullptr, q.type, v}, {nullptr, Type::kBool, mask}}),
                                 Device::cuda());
  };
  EXPECT_EQ(bytes({4, 8, 600, 64}, {9, 1, 1024, 1024}), bytes({4, 8, 512, 64}, {4, 1, 512, 512}));
}

}  // namespace
}  // namespace foveal::trt
