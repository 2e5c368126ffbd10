#include "rig.h"

namespace foveal::trt {
namespace {

struct SdpaCase {
  const char* name;
  Type type = Type::kFloat16;
  std::int64_t kv_heads = 4, tokens = 70, keys = 150, v_dim = 64;
  Fields fields{};
  Options options{};
  Type mask_type = Type::kBool;
  Shape mask{};
  double tolerance = 0.004;
};

// Spelled out, so that it shares nothing with the plugin's own views.
Tensor tokens_first(const Buffer& x) {
  Tensor tensor = contiguous(x.data, x.dtype(), {x.shape[0], x.shape[1], x.shape[2], x.shape[3]});
  std::swap(tensor.shape[1], tensor.shape[2]);
  std::swap(tensor.strides[1], tensor.strides[2]);
  return tensor;
}

class SdpaPlugin : public testing::TestWithParam<SdpaCase> {};

TEST_P(SdpaPlugin, AgreesWithTheReference) {
  SdpaCase c = GetParam();
  Rig rig;
  Named inputs{{"q", rig.random(c.type, {2, 4, c.tokens, 64})},
               {"k", rig.random(c.type, {2, c.kv_heads, c.keys, 64})},
               {"v", rig.random(c.type, {2, c.kv_heads, c.keys, c.v_dim})}};
  if (!c.mask.empty()) {
    c.fields["has_mask"] = {1};
    c.options.mask.dense = (inputs["mask"] = rig.random(c.mask_type, c.mask)).view();
  }
  const Buffer expected = rig.blank(c.type, {2, 4, c.tokens, c.v_dim});
  attention({tokens_first(inputs["q"]), tokens_first(inputs["k"]), tokens_first(inputs["v"]), tokens_first(expected)},
            c.options, {.backend = Backend::kReference});

  const Buffer out = Plugin(rig, foveal_attention(), c.fields).enqueue(inputs)[0];
  EXPECT_EQ(out.type, c.type);
  EXPECT_EQ(out.shape, expected.shape);
  EXPECT_TRUE(test::near(values_of(out), values_of(expected), c.tolerance));
}

const SdpaCase kCases[] = {
    {.name = "Plain"},
    {.name = "Float32", .type = Type::kFloat32, .tolerance = 1e-5},
    {.name = "BottomRight",
     .type = Type::kBFloat16,
     .kv_heads = 2,
     .fields = {{"causal", {1}}},
     .options = {.mask = {.causal = Causal::kBottomRight}},
     .tolerance = 0.02},
    {.name = "TopLeft",
     .v_dim = 32,
     .fields = {{"causal", {2}}, {"scale", {0.25}}},
     .options = {.mask = {.causal = Causal::kTopLeft}, .score = {.scale = 0.25}}},
    {.name = "ScaleOfZero", .fields = {{"scale", {0}}}, .options = {.score = {.scale = 0}}},
    {.name = "Decode", .kv_heads = 1, .tokens = 1, .keys = 3000},
    {.name = "PaddingMask", .mask = {2, 1, 1, 150}},
    {.name = "CausalWithMask",
     .fields = {{"causal", {1}}},
     .options = {.mask = {.causal = Causal::kBottomRight}},
     .mask = {70, 150}},
    {.name = "Bias", .mask_type = Type::kFloat32, .mask = {2, 4, 70, 150}},
    {.name = "EightBit", .fields = {{"precision", {1}}}, .tolerance = 0.08},
    {.name = "Int8", .fields = {{"precision", {3}}}, .tolerance = 0.08},
    {.name = "Fp8", .fields = {{"precision", {2}}}, .tolerance = 0.2},
};
INSTANTIATE_TEST_SUITE_P(, SdpaPlugin, testing::ValuesIn(kCases), [](const auto& each) { return each.param.name; });

// TensorRT's own fused attention has been silently wrong in 16 bits on this shape.
TEST(SdpaOfAVisionBlock, In16BitsAgreesWithFloat32) {
  const Shape shape{1, 16, 576, 64};
  for (const Type type : {Type::kFloat16, Type::kBFloat16}) {
    Rig rig;
    Named narrow, wide;
    for (const char* name : {"q", "k", "v"}) {
      wide[name] = rig.listed(Type::kFloat32, shape, values_of(narrow[name] = rig.random(type, shape)));
    }
    Plugin plugin(rig, foveal_attention(), {});
    EXPECT_TRUE(test::near(values_of(plugin.enqueue(narrow)[0]), values_of(plugin.enqueue(wide)[0]),
                           type == Type::kFloat16 ? 0.001 : 0.008));
  }
}

TEST(SdpaRefusals, NameTheInput) {
  Rig rig;
  const Buffer x = rig.random(Type::kFloat16, {1, 2, 3, 8});
  Plugin plugin(rig, foveal_attention(), {});
  const auto with_k = [&](Type type, const Shape& shape) {
    return [&, k = rig.random(type, shape)] { plugin.enqueue({{"q", x}, {"k", k}, {"v", x}}); };
  };
  EXPECT_TRUE(refuses(with_k(Type::kFloat32, x.shape), "k is float32; it must be float16"));
  EXPECT_TRUE(refuses(with_k(Type::kFloat16, {1, 2, 3, 16}), "k has shape [1, 2, 3, 16]; it must be [1, any, any, 8]"));
  EXPECT_TRUE(refuses(with_k(Type::kFloat16, {2, 3, 8}), "k has shape [2, 3, 8]"));
}

}  // namespace
}  // namespace foveal::trt
