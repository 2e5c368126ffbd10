// What all plugins share: fields, types and stored layers.
#include <chrono>
#include <cstdlib>

#include "gpt_model.h"
#include "plugin/errors.h"
#include "rig.h"

namespace foveal::trt {
namespace {

template <class Number>
Layer sdpa_with(const char* name, FieldType type, const std::vector<Number>& numbers) {
  return {foveal_attention(), std::array{GivenField{name, type, numbers.data(), std::ssize(numbers)}}};
}

TEST(PluginFields, TakeANumberInAnyWidth) {
  const std::string causal = sdpa_with<int>("causal", FieldType::kInt32, {2}).blob();
  EXPECT_NE(causal, layer_of(foveal_attention(), {}).blob());
  EXPECT_EQ(sdpa_with<std::int8_t>("causal", FieldType::kInt8, {2}).blob(), causal);
  EXPECT_EQ(sdpa_with<std::int16_t>("causal", FieldType::kInt16, {2}).blob(), causal);
  EXPECT_EQ(sdpa_with<std::int64_t>("causal", FieldType::kInt64, {2}).blob(), causal);
  EXPECT_EQ(sdpa_with<double>("scale", FieldType::kFloat64, {0.1}).blob(),
            sdpa_with<float>("scale", FieldType::kFloat32, {0.1F}).blob());
}

TEST(PluginFields, AreRefusedByName) {
  EXPECT_TRUE(
      refuses([] { sdpa_with<int>("causal", FieldType::kInt32, {3}); }, "field causal is 3; it must be from 0 to 2"));
  EXPECT_TRUE(
      refuses([] { sdpa_with<std::int64_t>("causal", FieldType::kInt64, {1LL << 32}); }, "causal is 4294967296"));
  EXPECT_TRUE(
      refuses([] { sdpa_with<float>("causal", FieldType::kFloat32, {1}); }, "causal is float32; it must be int32"));
  EXPECT_TRUE(refuses([] { sdpa_with<char>("causal", FieldType(6), {'1'}); }, "causal is of PluginFieldType 6"));
  EXPECT_TRUE(refuses([] { sdpa_with<int>("causal", FieldType::kInt32, {1, 1}); }, "causal has length 2"));
  EXPECT_TRUE(refuses([] { sdpa_with<float>("scale", FieldType::kFloat32, {NAN}); }, "scale is nan"));
  EXPECT_TRUE(refuses([] { sdpa_with<double>("scale", FieldType::kFloat64, {1e39}); }, "scale is 1e+39"));
  EXPECT_TRUE(refuses([] { sdpa_with<int>("dropout", FieldType::kInt32, {0}); }, "there is no field dropout"));
  const GivenField empty{"causal", FieldType::kInt32, nullptr, 1};
  EXPECT_TRUE(refuses([&] { Layer(foveal_attention(), std::array{empty}); }, "causal has no data"));
  EXPECT_TRUE(refuses([&] { Layer(foveal_attention(), std::array{empty, empty}); }, "causal is given twice"));
  Rig rig;
  EXPECT_TRUE(refuses([&] { Plugin(rig, edge_llm_attention(), {}); }, "field num_q_heads is missing"));
}

TEST(PluginNames, OfNvidiaAreTakenOnlyOnRequest) {
  using Specs = std::vector<const PluginSpec*>;
  const PluginSpec *plain = &foveal_attention(), *cached = &foveal_cached_attention();
  EXPECT_EQ(chosen_plugins(""), (Specs{plain, cached}));
  EXPECT_EQ(chosen_plugins("GPTAttention"), (Specs{plain, cached, &gpt_attention()}));
  EXPECT_EQ(chosen_plugins("GPTAttention, AttentionPlugin,"),
            (Specs{plain, cached, &edge_llm_attention(), &gpt_attention()}));
  EXPECT_TRUE(refuses([] { chosen_plugins("1"); }, "it names 1; it may name AttentionPlugin and GPTAttention"));
}

TEST(PluginTypes, FollowTheFirstInput) {
  using enum Type;
  const Layer layer = layer_of(foveal_attention(), {{"has_mask", {1}}});
  EXPECT_FALSE(layer.accepts(std::array{kInt8}));
  EXPECT_FALSE(layer.accepts(std::array{kFloat16, kBFloat16}));
  EXPECT_TRUE(layer.accepts(std::array{kFloat16, kFloat16, kFloat16, kFloat32}));
  EXPECT_TRUE(layer.accepts(std::array{kFloat16, kFloat16, kFloat16, kBool, kFloat16}));
  EXPECT_FALSE(layer.accepts(std::array{kFloat16, kFloat16, kFloat16, kBool, kFloat32}));
  EXPECT_TRUE(refuses(
      [&] {
        layer.output_type(0, std::array{kFloat16, kFloat16, kFloat16});
      },
      "there are 3 inputs; with these fields there must be 4: q, k, v, mask"));
}

// Engines hold such bytes, so these files never change.
std::string stored_blob(const PluginSpec& spec) {
  return text_of(join("tests/tensorrt/blobs/", spec.identity.name, ".format1"));
}

TEST(StoredLayers, OfFormat1KeepTheirMeaning) {
  const std::pair<const PluginSpec&, Fields> layers[] = {
      {foveal_attention(), {{"causal", {2}}, {"scale", {0.125}}, {"has_mask", {1}}, {"precision", {1}}}},
      {foveal_cached_attention(),
       {{"scale", {0.125}}, {"has_q_lengths", {1}}, {"has_rope", {1}}, {"paged", {1}}, {"fp8_cache", {1}}}},
      {edge_llm_attention(),
       {{"num_q_heads", {14}},
        {"num_kv_heads", {2}},
        {"head_size", {64}},
        {"enable_tree_attention", {1}},
        {"enable_delta_kv_output", {1}}}},
      {gpt_attention(), model::fields_with("cp_size 2 cp_rank 1 position_embedding_type 2 rotary_embedding_dim 16")}};
  for (const auto& [spec, fields] : layers) {
    EXPECT_EQ(Layer::restore(spec, stored_blob(spec)).blob(), layer_of(spec, fields).blob()) << spec.identity.name;
  }
}

TEST(StoredLayers, AreRefusedWithTheReason) {
  for (const PluginSpec* spec : all_plugins()) {
    const std::string blob = stored_blob(*spec);
    const auto restores = [&](const std::string& bytes) { return [=] { Layer::restore(*spec, bytes); }; };
    for (std::size_t size = 0; size < blob.size(); ++size)
      ASSERT_TRUE(refuses(restores(blob.substr(0, size)), "truncated"));
    EXPECT_TRUE(refuses(restores(blob + "ab"), "2 bytes after its last field"));
    EXPECT_TRUE(refuses(restores(std::string(blob).replace(4, 1, "\2")), "format 2, which is newer than 1"));
    EXPECT_TRUE(
        refuses(restores(std::string(64, '\1')), "another library's plugin of this name; build the engine again"));
  }
  EXPECT_TRUE(refuses([] { Layer::restore(edge_llm_attention(), stored_blob(foveal_attention())); },
                      "belongs to the plugin FovealAttention"));
}

void mutate(std::string& blob, std::mt19937& random) {
  constexpr std::uint32_t kWords[] = {0,          1,          2,          3,          5,         7,
                                      9,          64,         128,        577,        1 << 20,   0x3FFFFFFF,
                                      0x7FFFFFFF, 0x80000000, 0x7F800000, 0x7FC00000, 0xFFFFFFFF};
  const std::uint32_t word = kWords[random() % std::size(kWords)];
  const std::size_t at = random() % (blob.size() + 1), size = random() % 48;
  const std::string_view bytes(reinterpret_cast<const char*>(&word), sizeof word);
  switch (random() % 8) {
    case 0:
      blob.erase(at, size);
      break;
    case 1:
      blob.insert(at, blob.substr(random() % (blob.size() + 1), size));
      break;
    case 2:
      blob.replace(at, 1, 1, char(random()));
      break;
    case 3:
      blob.replace(at, sizeof word, bytes);
      break;
    default:  // the value of an int32 field, so that many blobs get past the parser to the plugin's own checks
      if (const std::size_t head = blob.find(std::string_view("\5\0\0\0\1\0\0\0", 8), at); head != std::string::npos) {
        blob.replace(head + 8, sizeof word, bytes);
      }
  }
}

// Mutants that are accepted breed on. FOVEAL_FUZZ_SECONDS makes it a long run, with a seed of its own.
TEST(StoredLayers, SurviveFuzzing) {
  const char* seconds = std::getenv("FOVEAL_FUZZ_SECONDS");
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(seconds ? std::atoi(seconds) : 0);
  const unsigned seed = seconds ? std::random_device()() : 1;
  SCOPED_TRACE(seed);
  std::mt19937 random(seed);
  std::vector<std::vector<std::string>> pools;
  for (const PluginSpec* spec : all_plugins()) pools.emplace_back(64, stored_blob(*spec));

  std::int64_t tried = 0, accepted = 0;
  for (; tried < 30'000 || std::chrono::steady_clock::now() < end; ++tried) {
    const PluginSpec& spec = *all_plugins()[tried % pools.size()];
    std::vector<std::string>& pool = pools[tried % pools.size()];
    std::string blob = pool[random() % pool.size()];
    for (int count = 1 + random() % 3; count > 0; --count) mutate(blob, random);
    const std::vector<char> exact(blob.begin(), blob.end());  // so that a sanitizer sees a read past the end
    try {
      const Layer layer = Layer::restore(spec, {exact.data(), exact.size()});
      ++accepted;
      pool[1 + random() % (pool.size() - 1)] = blob;
      std::string again;
      ASSERT_NO_THROW(again = Layer::restore(spec, layer.blob()).blob());
      ASSERT_EQ(again, layer.blob());
      std::vector<Buffer> inputs;
      for (const Port& port : layer.inputs()) inputs.push_back({nullptr, port.types[0], Shape(random() % 6, 2)});
      layer.outputs_for(inputs);
    } catch (const std::invalid_argument&) {
      continue;
    }
  }
  if (seconds) std::cout << "seed " << seed << ": " << tried << " blobs, of which " << accepted << " were accepted\n";
  EXPECT_GT(accepted, tried / 50);
}

}  // namespace
}  // namespace foveal::trt
