// The plugin serves a whole conversation. Each step is compared with uncached reference attention over all that its
// tokens may see, so that nothing here depends on how the plugin maps its modes to a cache.
#include <algorithm>
#include <cstring>

#include "foveal/tables.h"
#include "rig.h"

namespace foveal::trt {
namespace {

using Int = std::int64_t;
using Numbers = std::vector<double>;

constexpr Int kBatch = 2, kHeads = 4, kKvHeads = 2, kDim = 64, kCapacity = 160, kPositions = 200;
constexpr Int kWidth = (kHeads + 2 * kKvHeads) * kDim;
const Fields kFields{
    {"num_q_heads", {kHeads}}, {"num_kv_heads", {kKvHeads}}, {"head_size", {kDim}}, {"enable_tree_attention", {0}}};

enum class Binding { kInPlace, kApart, kDelta };

struct EdgeCase {
  const char* name;
  Binding binding;
  bool tree = false;
  Type type = Type::kFloat16;
  Int rotated = kDim, tables = 1;
};

// Each token of a draft sees its ancestors, and the tokens of any other step see all before them.
int parent_of(Int token) { return token == 0 ? -1 : int(token - 1) / 2; }
bool descends(Int token, Int from) { return token >= 0 && (token == from || descends(parent_of(token), from)); }
int depth_of(Int token) { return token == 0 ? 0 : 1 + depth_of(parent_of(token)); }

class Conversation {
 public:
  explicit Conversation(const EdgeCase& c) : c_(c), plugin_(rig_, edge_llm_attention(), fields_of(c)) {
    const Int pairs = c.rotated / 2;
    Numbers rope;
    for (Int b = 0; b < c.tables; ++b) {
      fill_rope_table(tables_.emplace_back(arena_.filled(DType::kFloat32, {kPositions, pairs, 2}, 0)),
                      {.theta = 1e4 * (b + 1)});
      for (Int i = 0; i < kPositions * c.rotated; ++i) {
        rope.push_back(reference::load(tables_[b], {0, i / c.rotated, i % pairs, i % c.rotated / pairs}));
      }
    }
    inputs_ = {{"cache", rig_.blank(c.type, {kBatch, 2, kKvHeads, kCapacity, kDim})},
               {"rope", rig_.listed(Type::kFloat32, {c.tables, kPositions, c.rotated}, rope)},
               {"tree_mask", rig_.blank(Type::kInt32, {kBatch, 1, 1})},
               {"positions", rig_.blank(Type::kInt32, {kBatch, 1})}};
  }

  void prefill(Int rows, const Numbers& counts) { step(rows, counts, counts, {}); }
  void chunk(Int rows, const Numbers& counts) { step(rows, counts, counts, stored(0)); }
  void decode() { step(1, {1, 1}, stored(1), {0, 0}); }

  // None of its tokens is kept.
  void draft(Int rows, Int words) {
    const Buffer mask = rig_.listed(Type::kInt32, {kBatch, rows, words}, Numbers(kBatch * rows * words));
    Numbers positions;
    for (Int row = 0; row < kBatch * rows; ++row) {
      positions.push_back(stored(0)[row / rows] + depth_of(row % rows));
      for (Int key = 0; key < rows; ++key) {
        static_cast<unsigned*>(mask.data)[row * words + key / 32] |= unsigned{descends(row % rows, key)} << key % 32;
      }
    }
    const Buffer narrow = std::exchange(inputs_["positions"], rig_.listed(Type::kInt32, {kBatch, rows}, positions));
    inputs_["tree_mask"] = mask;
    step(rows, Numbers(kBatch, rows), stored(rows), stored(0), true);
    inputs_["positions"] = narrow;
    for (Numbers& history : histories_) history.resize(history.size() - rows * kWidth);
  }

 private:
  static Fields fields_of(const EdgeCase& c) {
    Fields fields = kFields;
    fields["enable_tree_attention"] = {double(c.tree)};
    if (c.binding == Binding::kDelta) fields["enable_delta_kv_output"] = {1};
    return fields;
  }

  Numbers stored(Int more) const {
    const Int first = std::ssize(histories_[0]) / kWidth, second = std::ssize(histories_[1]) / kWidth;
    return {double(first + more), double(second + more)};
  }

  void step(Int rows, const Numbers& counts, const Numbers& lengths, const Numbers& starts, bool drafts = false) {
    const Buffer qkv = inputs_["qkv"] = rig_.random(c_.type, {kBatch, rows, kWidth});
    inputs_["context_lengths"] = rig_.ints(lengths);
    inputs_["start_index"] = rig_.ints(starts);
    const Buffer cache = inputs_["cache"], before = rig_.copy(cache);
    const std::vector<Buffer> outputs =
        plugin_.enqueue(inputs_, c_.binding == Binding::kInPlace ? Named{{"present", cache}} : Named{});
    EXPECT_TRUE(c_.binding == Binding::kInPlace || same_bits(cache, before)) << "an input was written";
    if (c_.binding == Binding::kDelta) {
      merge_delta(outputs[1], counts);
    } else {
      inputs_["cache"] = outputs[1];
    }

    const Numbers given = values_of(qkv), got = values_of(outputs[0]);
    for (Int b = 0; b < kBatch; ++b) {
      const auto first = given.begin() + b * rows * kWidth;
      histories_[b].insert(histories_[b].end(), first, first + Int(counts[b]) * kWidth);
      Numbers expected = attend(b, Int(counts[b]), drafts);
      expected.resize(rows * kHeads * kDim);
      const auto own = got.begin() + b * std::ssize(expected);
      EXPECT_TRUE(test::near({own, own + std::ssize(expected)}, expected, c_.type == Type::kFloat16 ? 0.005 : 0.04))
          << "sequence " << b << ", in a step of " << rows;
    }
  }

  void merge_delta(const Buffer& delta, const Numbers& counts) {
    const Int rows = delta.shape[3], token_bytes = 2 * kDim;
    for (Int head = 0; head < kBatch * 2 * kKvHeads; ++head) {
      const Int b = head / (2 * kKvHeads);
      std::memcpy(static_cast<char*>(inputs_["cache"].data) + (head * kCapacity + Int(stored(0)[b])) * token_bytes,
                  static_cast<char*>(delta.data) + head * rows * token_bytes, Int(counts[b]) * token_bytes);
    }
    for (const double x : values_of(delta)) ASSERT_FALSE(std::isnan(x)) << "padding is left unwritten";
  }

  // The last `count` rows of attention over a sequence's whole history.
  Numbers attend(Int b, Int count, bool drafts) {
    const Int length = std::ssize(histories_[b]) / kWidth, old = length - count;
    const Tensor all = arena_.listed(DType::kFloat64, {1, length, kWidth / kDim, kDim}, histories_[b]);
    const Tensor out = arena_.filled(DType::kFloat64, {1, length, kHeads, kDim}, 0);
    const Tensor keep = arena_.generated(DType::kBool, {length, length}, [&](const test::Index& i) {
      return drafts && i[2] >= old && i[3] >= old ? descends(i[2] - old, i[3] - old) : i[3] <= i[2];
    });
    const Tensor positions = arena_.generated(DType::kInt32, {1, length}, [&](const test::Index& i) {
      return drafts && i[3] >= old ? old + depth_of(i[3] - old) : i[3];
    });
    attention(
        {slice(all, 2, 0, kHeads), slice(all, 2, kHeads, kKvHeads), slice(all, 2, kHeads + kKvHeads, kKvHeads), out},
        {.rope = {.table = tables_[b % c_.tables], .positions = positions}, .mask = {.dense = keep}},
        {.backend = Backend::kReference});
    return test::values_of(slice(out, 1, old, count));
  }

  EdgeCase c_;
  Rig rig_;
  Plugin plugin_;
  Named inputs_;
  test::Arena arena_;
  std::vector<Tensor> tables_;
  Numbers histories_[kBatch];  // every row of qkv so far
};

class EdgeLlmPlugin : public testing::TestWithParam<EdgeCase> {};

TEST_P(EdgeLlmPlugin, ServesAConversation) {
  Conversation conversation(GetParam());
  conversation.prefill(40, {40, 3});
  conversation.decode();
  conversation.chunk(24, {5, 24});
  if (GetParam().tree) conversation.draft(7, 1);
  conversation.decode();
  if (GetParam().tree) conversation.draft(35, 2);
  if (GetParam().tree) conversation.draft(30, 32);  // the shape at which Edge-LLM's builder times an EAGLE layer
  conversation.decode();
}

TEST(EdgeLlmStart, MayBeAChunkOrOneToken) {
  for (const Binding binding : {Binding::kInPlace, Binding::kDelta}) {
    Conversation({"", binding}).chunk(24, {24, 1});
    Conversation({"", binding}).decode();
    Conversation({"", binding}).prefill(1, {1, 1});
  }
}

const EdgeCase kCases[] = {
    {"InPlace", Binding::kInPlace},
    {"Apart", Binding::kApart, false, Type::kBFloat16, 32},
    {"Delta", Binding::kDelta},
    {"Tree", Binding::kInPlace, true, Type::kFloat16, kDim, kBatch},
    {"TreeWithDelta", Binding::kDelta, true},
};
INSTANTIATE_TEST_SUITE_P(, EdgeLlmPlugin, testing::ValuesIn(kCases), [](const auto& each) { return each.param.name; });

TEST(EdgeLlmRefusals, NameALaterContract) {
  Fields later = kFields;
  later["enable_fp8_kv_cache"] = {0};
  Rig rig;
  EXPECT_TRUE(refuses([&] { Plugin(rig, edge_llm_attention(), later); },
                      "no field enable_fp8_kv_cache. Foveal implements the contract of Edge-LLM 0.4.0"));
  EXPECT_TRUE(refuses([&] { layer_of(edge_llm_attention(), kFields).check_input_count(7); },
                      "there are 7 inputs; with these fields there must be 5: qkv, cache, context_lengths, rope, "
                      "start_index. Foveal implements"));
}

// The ONNX parser passes on only the attributes that a creator advertises.
TEST(EdgeLlmRefusals, CoverLaterAttributesThatNeedNoInput) {
  const std::vector<const char*>& advertised = edge_llm_attention().identity.later_fields;
  for (const std::string name : {"sliding_window_size", "attention_scale", "skip_softmax_scale_factor"}) {
    EXPECT_EQ(std::ranges::count(advertised, name), 1);
    Fields later = kFields;
    later[name] = {4};
    EXPECT_TRUE(refuses([&] { layer_of(edge_llm_attention(), later); }, "no field " + name + ". Foveal implements"));
  }
}

TEST(EdgeLlmRefusals, ComeBeforeAnyWrite) {
  Rig rig;
  Fields fields = kFields;
  fields["enable_tree_attention"] = {1};
  Plugin plugin(rig, edge_llm_attention(), fields);
  const Named good{{"qkv", rig.random(Type::kFloat16, {1, 3, kWidth})},
                   {"cache", rig.random(Type::kFloat16, {1, 2, kKvHeads, 8, kDim})},
                   {"context_lengths", rig.ints({3})},
                   {"rope", rig.random(Type::kFloat32, {1, 8, kDim})},
                   {"start_index", rig.ints({0})},
                   {"tree_mask", rig.blank(Type::kInt32, {1, 3, 1})},
                   {"positions", rig.listed(Type::kInt32, {1, 3}, {0, 1, 2})}};
  const Buffer before = rig.copy(good.at("cache"));
  const Named bad{
      {"qkv", rig.blank(Type::kFloat16, {1, 3, kHeads * kDim})}, {"context_lengths", rig.ints({3, 3})},
      {"rope", rig.blank(Type::kFloat32, {1, 8, kDim + 2})},     {"start_index", rig.ints({0, 0})},
      {"tree_mask", rig.blank(Type::kInt32, {1, 3, 0})},         {"positions", rig.blank(Type::kInt32, {1, 2})}};
  for (const auto& [name, buffer] : bad) {
    Named inputs = good;
    inputs[name] = buffer;
    EXPECT_TRUE(refuses([&] { plugin.enqueue(inputs, {{"present", good.at("cache")}}); }, name + " has"));
    EXPECT_TRUE(same_bits(good.at("cache"), before));
  }
  fields["num_kv_heads"] = {3};
  EXPECT_TRUE(refuses([&] { Plugin(rig, edge_llm_attention(), fields); }, "multiple of num_kv_heads, 3"));
}

}  // namespace
}  // namespace foveal::trt
