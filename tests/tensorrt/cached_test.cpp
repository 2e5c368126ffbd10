// FovealCachedAttention serves a conversation. Each step is compared with the reference, on a linear cache of its own.
#include <algorithm>
#include <numeric>

#include "foveal/tables.h"
#include "idle_gpu.h"
#include "rig.h"

namespace foveal::trt {
namespace {

using Int = std::int64_t;
using Numbers = std::vector<double>;

constexpr Int kBatch = 2, kHeads = 4, kKvHeads = 2, kDim = 64, kCapacity = 96, kPage = 16;

struct CachedCase {
  const char* name;
  Type type = Type::kFloat16;
  bool in_place = true, rope = true, paged = false, fp8 = false;
  double tolerance = 0.005;
};

class CachedPlugin : public testing::TestWithParam<CachedCase> {};

TEST_P(CachedPlugin, ServesAConversation) {
  const CachedCase c = GetParam();
  Rig rig;
  Plugin plugin(rig, foveal_cached_attention(),
                {{"scale", {0.25}},
                 {"has_q_lengths", {1}},
                 {"has_rope", {double(c.rope)}},
                 {"paged", {double(c.paged)}},
                 {"fp8_cache", {double(c.fp8)}}});
  const Type stored = c.fp8 ? Type::kFloat8 : c.type;
  const Int slots = c.paged ? kPage : kCapacity, pages = kBatch * kCapacity / slots;
  Numbers backwards(pages);
  std::iota(backwards.rbegin(), backwards.rend(), 0);
  Named inputs{{"cache", rig.blank(stored, {pages, 2, kKvHeads, slots, kDim})},
               {"page_table", rig.listed(Type::kInt32, {kBatch, pages / kBatch}, backwards)},
               {"rope", rig.blank(Type::kFloat32, {kCapacity, kDim / 2, 2})},
               {"k_scale", rig.listed(Type::kFloat32, {1}, {0.5})},
               {"v_scale", rig.listed(Type::kFloat32, {kKvHeads}, {0.25, 2})}};
  fill_rope_table(inputs["rope"].view(), {.theta = 1e4});
  const auto if_fp8 = [&](const char* name) { return c.fp8 ? inputs[name].view() : Tensor{}; };
  KVCache own{.k = rig.blank(stored, {kBatch, kCapacity, kKvHeads, kDim}).view(),
              .v = rig.blank(stored, {kBatch, kCapacity, kKvHeads, kDim}).view(),
              .k_scale = if_fp8("k_scale"),
              .v_scale = if_fp8("v_scale")};

  Numbers lengths{0, 0};
  for (const Numbers& counts : {Numbers{40, 3}, {1, 1}, {5, 24}, {1, 0}}) {
    const Int rows = Int(std::ranges::max(counts));
    inputs["q"] = rig.random(c.type, {kBatch, rows, kHeads, kDim});
    for (const char* name : {"k", "v"}) inputs[name] = rig.random(c.type, {kBatch, rows, kKvHeads, kDim});
    own.lengths = (inputs["lengths"] = rig.ints(lengths)).view();
    const Tensor new_tokens = (inputs["q_lengths"] = rig.ints(counts)).view();
    const Buffer expected = rig.blank(c.type, inputs["q"].shape), cache = inputs["cache"], before = rig.copy(cache);
    cached_attention({inputs["q"].view(), inputs["k"].view(), inputs["v"].view(), expected.view()}, own,
                     {.sequences = {.q_lengths = new_tokens, .kv_lengths = new_tokens},
                      .rope = {.table = c.rope ? inputs["rope"].view() : Tensor{}},
                      .score = {.scale = 0.25}},
                     {.backend = Backend::kReference});

    const std::vector<Buffer> outputs = plugin.enqueue(inputs, c.in_place ? Named{{"present", cache}} : Named{});
    EXPECT_TRUE(test::near(values_of(outputs[0]), values_of(expected), c.tolerance)) << "in a step of " << rows;
    EXPECT_NE(same_bits(cache, before), c.in_place);
    inputs["cache"] = outputs[1];
    for (Int b = 0; b < kBatch; ++b) lengths[b] += counts[b];
  }

  // The layout: V of sequence 1, head 1 and token 20.
  const Int page = c.paged ? Int(backwards[pages / kBatch + 20 / kPage]) : 1;
  const Int first = (((page * 2 + 1) * kKvHeads + 1) * slots + 20 % slots) * kDim;
  EXPECT_EQ(test::values_of(inputs["cache"].view({kDim}, first)),
            test::values_of(slice(slice(slice(own.v, 0, 1, 1), 1, 20, 1), 2, 1, 1)));
}

// A key that lies between two FP8 numbers may round either way, by how its rotation was rounded. So FP8 has no RoPE.
const CachedCase kCases[] = {
    {.name = "InPlace"},
    {.name = "TwoBuffers", .type = Type::kFloat32, .in_place = false, .tolerance = 1e-4},
    {.name = "Paged", .type = Type::kBFloat16, .paged = true, .tolerance = 0.04},
    {.name = "PagedFp8", .rope = false, .paged = true, .fp8 = true},
};
INSTANTIATE_TEST_SUITE_P(, CachedPlugin, testing::ValuesIn(kCases), [](const auto& each) { return each.param.name; });

// Shapes of Llama 3 8B, without data.
Buffers decode_step(const Layer& layer, Int capacity) {
  const Buffer q{nullptr, Type::kFloat16, {1, 1, 32, 128}}, k{nullptr, q.type, {1, 1, 8, 128}};
  const std::vector<Buffer> inputs{q,
                                   k,
                                   k,
                                   {nullptr, q.type, {1, 2, 8, capacity, 128}},
                                   {nullptr, Type::kInt32, {1}},
                                   {nullptr, Type::kFloat32, {capacity, 64, 2}}};
  return {inputs, layer.outputs_for(inputs)};
}

TEST(CachedDecode, InPlaceIsOneKernelAtAnyCapacity) {
  const Layer layer = layer_of(foveal_cached_attention(), {{"has_rope", {1}}});
  const auto kernels = [&](Int capacity, bool in_place) {
    Buffers buffers = decode_step(layer, capacity);
    std::vector<std::unique_ptr<char[]>> memory;  // never touched
    const auto allocate = [&](std::size_t bytes) { return memory.emplace_back(new char[bytes]).get(); };
    for (Buffer& input : buffers.inputs) input.data = allocate(input.bytes());
    for (Buffer& output : buffers.outputs) output.data = allocate(output.bytes());
    if (in_place) buffers.outputs[1].data = buffers.inputs[3].data;
    static IdleGpu gpu;
    cuda::Gpu* usual = cuda::host_gpu();
    cuda::attach_host_gpu(&gpu);
    const std::size_t bytes = layer.workspace_bytes(buffers, {}, Backend::kCudaHopper);
    layer.enqueue(buffers, {}, {Backend::kCudaHopper, nullptr, allocate(bytes), bytes});
    cuda::attach_host_gpu(usual);
    return std::exchange(gpu.launches, 0);
  };
  EXPECT_EQ(kernels(1024, true), 1);
  EXPECT_EQ(kernels(131072, true), 1);
  EXPECT_EQ(kernels(1024, false), 2);
}

TEST(CachedWorkspace, DoesNotGrowWithTheCapacity) {
  const Layer layer = layer_of(foveal_cached_attention(), {{"has_rope", {1}}});
  Buffers larger = decode_step(layer, 131072);
  larger.inputs[4].shape = {64};  // as a profile may have it
  EXPECT_EQ(layer.workspace_bytes(larger, Device::cuda()),
            layer.workspace_bytes(decode_step(layer, 1024), Device::cuda()));
}

TEST(CachedRefusals, NameTheInputAndWriteNothing) {
  Rig rig;
  Plugin plugin(rig, foveal_cached_attention(), {});
  const Buffer k = rig.random(Type::kFloat16, {1, 3, 2, 8}), cache = rig.random(k.type, {1, 2, 2, 5, 8});
  const Buffer before = rig.copy(cache);
  const Named good{{"q", k}, {"k", k}, {"v", k}, {"cache", cache}, {"lengths", rig.ints({0})}};
  const Named bad{{"k", rig.blank(k.type, {1, 2, 2, 8})},
                  {"v", rig.blank(k.type, {1, 3, 2, 4})},
                  {"q", rig.blank(k.type, {1, 3, 3, 8})},
                  {"lengths", rig.ints({0, 0})}};
  for (const auto& [name, buffer] : bad) {
    Named inputs = good;
    inputs[name] = buffer;
    EXPECT_TRUE(refuses([&] { plugin.enqueue(inputs, {{"present", cache}}); }, name + " has"));
    EXPECT_TRUE(same_bits(cache, before));
  }
}

}  // namespace
}  // namespace foveal::trt
