// When GPTAttention does nothing: it refuses by name, or is told to skip.
#include <cstdlib>

#include "gpt_server.h"

namespace foveal::trt::model {
namespace {

std::vector<std::vector<char>> snapshot(Rig& rig) {
  std::vector<std::vector<char>> blocks;
  for (const Rig::Block& block : rig.blocks()) blocks.push_back(block.host);
  return blocks;
}

// Whether the enqueue leaves all memory as it was.
bool writes_nothing(Server& server, const Named& inputs,
                    const std::function<void(const std::function<void()>&)>& check) {
  const Buffers buffers = server.buffers_for(inputs);
  Named outputs;
  for (const Buffer& output : buffers.outputs) outputs[std::string(output.name)] = output;
  const auto before = snapshot(server.rig);
  check([&] { server.plugin.enqueue(inputs, outputs); });
  return snapshot(server.rig) == before;
}

TEST(GptFields, AreAllRequired) {
  const Fields all = fields_with("");
  EXPECT_EQ(all.size(), 58);
  EXPECT_EQ(gpt_attention().fields.size(), 58);
  for (const auto& field : all) {
    Fields fields = all;
    fields.erase(field.first);
    EXPECT_TRUE(refuses([&] { layer_of(gpt_attention(), fields); }, field.first));
  }
}

TEST(GptFields, ThatDoNotGoTogetherAreRefusedByName) {
  const std::string neox = "position_embedding_type 2 rotary_embedding_dim 16 ";
  const std::pair<std::string, const char*> cases[] = {
      {"type_id 3", "type_id is 3"},
      {"num_kv_heads 3", "num_heads is 4"},
      {"unidirectional 0", "unidirectional is 0"},
      {"q_scaling 0", "q_scaling is 0"},
      {"tp_rank 1", "tp_rank is 1"},
      {"is_mla_enabled 1", "is_mla_enabled is 1"},
      {"position_embedding_type 10", "position_embedding_type is 10"},
      {"position_embedding_type 7 rotary_embedding_dim 16", "rotary_embedding_dim is 16"},
      {"position_embedding_type 2", "rotary_embedding_dim is 0"},
      {"position_embedding_type 1 rotary_embedding_dim 34", "rotary_embedding_dim is 34"},
      {neox + "rotary_embedding_scale_type 2 rotary_embedding_scale 0", "rotary_embedding_scale"},
      {"vision_start 1 vision_length 4", "vision_start is 1"},
      {neox + "vision_length 4", "vision_length is 4"},
      {neox + "do_cross_attention 1", "position_embedding_type is 2 with do_cross_attention"},
      {"use_logn_scaling 1 do_cross_attention 1", "use_logn_scaling is 1 with do_cross_attention"},
      {"mask_type 5 do_cross_attention 1", "mask_type is 5 with do_cross_attention"},
      {"mask_type 5 block_sparse_vertical_stride 0", "block_sparse_vertical_stride"},
      {"tokens_per_block 0", "tokens_per_block is 0"},
      {"kv_cache_quant_mode 192", "kv_cache_quant_mode is 192"},
      {"kv_cache_quant_mode 8192", "kv_cache_quant_mode is 8192"},
      {"fuse_fp4_quant 1 head_size 24", "head_size is 24"},
      {"cp_rank 1", "cp_rank is 1"},
      {"cp_size 2 cp_group 9", "cp_group has 3"},
      {"cp_size 3", "cp_size is 3"},
      {"cp_size 2 remove_input_padding 0", "remove_input_padding is 0"},
      {"cp_size 2 do_cross_attention 1", "do_cross_attention is 1"},
      {"cp_size 2 mask_type 6 has_full_attention_mask 1", "has_full_attention_mask is 1"},
      {"cp_size 2 fuse_fp4_quant 1", "fuse_fp4_quant is 1"},
  };
  for (const auto& change : cases) {
    EXPECT_TRUE(refuses([&] { layer_of(gpt_attention(), fields_with(change.first)); }, change.second)) << change.first;
  }
}

// No layer has all inputs, but between them these put each beside its neighbours.
TEST(GptInputs, ComeInTheOrderOfTensorRtLlm) {
  const auto names = [](const std::string& changes) {
    std::string text;
    const Layer layer = layer_of(gpt_attention(), fields_with(changes));
    for (const Port& port : layer.inputs()) text += (text.empty() ? "" : " ") + std::string(port.name);
    return text;
  };
  const std::string lengths =
      "sequence_length host_past_key_value_lengths host_max_attention_window_sizes host_sink_token_length "
      "context_lengths cache_indirection host_request_types ";
  const std::string drafts =
      "spec_decoding_generation_lengths spec_decoding_packed_mask spec_decoding_position_offsets spec_decoding_use ";
  const std::string last = "host_runtime_perf_knobs host_context_progress";
  EXPECT_EQ(
      names("use_cache 0 remove_input_padding 0 position_embedding_type 4 kv_cache_quant_mode 64"),
      "qkv host_max_attention_window_sizes host_sink_token_length context_lengths host_request_types alibi_slopes " +
          last);
  EXPECT_EQ(
      names("unfuse_qkv_gemm 1 mask_type 6 has_full_attention_mask 1 kv_cache_quant_mode 384 use_fp8_context_fmha 1 "
            "fuse_fp4_quant 1 position_embedding_type 3 rotary_embedding_dim 16 qkv_bias_enabled 1 "
            "is_spec_decoding_enabled 1 skip_attn 1 use_logn_scaling 1"),
      "qkv k v attention_mask attention_packed_mask " + lengths +
          "kv_cache_block_offsets host_kv_cache_block_offsets host_kv_cache_pool_pointers host_kv_cache_pool_mapping "
          "kv_orig_quant_scale kv_quant_orig_scale attention_output_orig_quant_scale attention_output_sf_scale "
          "rotary_inv_freq rotary_cos_sin host_context_lengths qkv_bias " +
          drafts + "long_rope_rotary_inv_freq long_rope_rotary_cos_sin " + last + " skip_attn logn_scaling");
  EXPECT_EQ(names("paged_kv_cache 0 position_embedding_type 9 rotary_embedding_dim 16 is_spec_decoding_enabled 1"),
            "qkv " + lengths + "past_key_value rotary_inv_freq rotary_cos_sin host_context_lengths " + drafts +
                "mrope_rotary_cos_sin mrope_position_deltas " + last);
  EXPECT_EQ(names("paged_kv_cache 0 do_cross_attention 1 kv_cache_quant_mode 64"),
            "qkv " + lengths +
                "past_key_value kv_orig_quant_scale kv_quant_orig_scale cross_kv cross_kv_length "
                "encoder_input_lengths host_context_lengths " +
                last);
}

// The second enqueue of a staggered scenario has a prompt of 5 tokens, and then a request in decode.
TEST(GptInputs, ThatAreWrongAreRefusedByNameBeforeAnyWrite) {
  struct Case {
    std::string changes;
    const char* input;
    Type type;
    Shape shape;
    Values values;
    const char* words;
  };
  using enum Type;
  const std::string linear = "paged_kv_cache 0 ", mrope = "position_embedding_type 9 rotary_embedding_dim 16";
  const Case cases[] = {
      {"", "qkv", kFloat16, {6, 128}, {}, "qkv has shape [6, 128]"},
      {"", "qkv", kFloat16, {7, 256}, {}, "qkv has 7 tokens"},
      {"", "sequence_length", kInt32, {1}, {5}, "sequence_length has shape [1]"},
      {"", "host_request_types", kInt32, {2}, {1, 0}, "host_request_types[0] is 1"},
      {"", "host_request_types", kInt32, {2}, {0, 2}, "host_request_types[1] is 2"},
      {"", "host_context_lengths", kInt32, {2}, {-1, 21}, "host_context_lengths holds -1"},
      {"", "host_max_attention_window_sizes", kInt32, {1}, {8}, "host_max_attention_window_sizes has 1 values"},
      {"", "host_max_attention_window_sizes", kInt32, {2}, {8, 0}, "host_max_attention_window_sizes[1] is 0"},
      {"", "host_sink_token_length", kInt32, {1}, {64}, "host_sink_token_length is 64"},
      {"", "cache_indirection", kInt32, {1, 2, 64}, {}, "cache_indirection has 2 beams"},
      {"", "kv_cache_block_offsets", kInt32, {2, 1, 2, 8}, {}, "kv_cache_block_offsets has shape [2, 1, 2, 8]"},
      {"", "host_kv_cache_pool_mapping", kInt32, {2, 2}, {0, 0, 2, 0}, "host_kv_cache_pool_mapping[1] is (2, 0)"},
      {"", "host_kv_cache_pool_pointers", kInt64, {2, 2}, {0, 0, 0, 0}, "host_kv_cache_pool_pointers[1, 0] is null"},
      {"unfuse_qkv_gemm 1", "v", kFloat16, {6, 32}, {}, "v has shape [6, 32]"},
      {"qkv_bias_enabled 1", "qkv_bias", kFloat16, {128}, {}, "qkv_bias has 128 values"},
      {"position_embedding_type 4", "alibi_slopes", kFloat16, {12}, {}, "alibi_slopes has 12 values"},
      {"position_embedding_type 6",
       "relative_attention_bias",
       kFloat16,
       {4, 8},
       {},
       "relative_attention_bias has shape"},
      {"mask_type 6", "attention_packed_mask", kInt32, {128, 5}, {}, "attention_packed_mask has shape [128, 5]"},
      {"do_cross_attention 1", "cross_kv", kFloat16, {9, 256}, {}, "cross_kv has shape [9, 256]"},
      {mrope, "mrope_position_deltas", kInt32, {0, 1}, {}, "mrope_position_deltas has shape [0, 1]"},
      {linear, "host_request_types", kInt32, {3}, {0, 0, 1}, "host_request_types mixes prefill and decode"},
      {linear, "past_key_value", kFloat16, {3, 2, 4, 64, 32}, {}, "past_key_value has shape"},
      {linear + "use_cache 0", "host_request_types", kInt32, {3}, {1, 1, 1}, "needs use_cache"},
      {linear + "remove_input_padding 0", "host_request_types", kInt32, {3}, {1, 1, 1}, "qkv has 40 tokens for each"},
  };
  for (const Case& c : cases) {
    SCOPED_TRACE(c.words);
    const Scenario scenario{.changes = c.changes, .staggered = !c.changes.starts_with(linear)};
    Server server(scenario);
    Named inputs = server.next_inputs();
    if (scenario.staggered) inputs = server.next_inputs();
    inputs[c.input] =
        c.values.empty() ? server.rig.blank(c.type, c.shape) : server.rig.listed(c.type, c.shape, c.values);
    EXPECT_TRUE(writes_nothing(server, inputs, [&](const auto& enqueue) { EXPECT_TRUE(refuses(enqueue, c.words)); }));
  }
}

TEST(GptInputs, OfBeamsCannotAlsoBeDrafts) {
  const Scenario scenario{.changes = "is_spec_decoding_enabled 1", .chunks = 0, .beams = 2, .draft_length = 2};
  Server server(scenario);
  server.next_inputs();
  EXPECT_TRUE(refuses([&] { server.plugin.enqueue(server.next_inputs()); }, "2 beams; with spec_decoding_use"));
}

TEST(GptSkip, WritesNothing) {
  const Scenario scenario{.changes = "skip_attn 1 paged_kv_cache 0"};
  Server server(scenario);
  const Named inputs = server.next_inputs();
  Named skipping = inputs;
  skipping["skip_attn"] = server.rig.listed(Type::kBool, {1}, {1});
  skipping["host_context_progress"] = server.rig.listed(Type::kInt64, {1}, {64});
  EXPECT_TRUE(writes_nothing(server, skipping, [](const auto& enqueue) { enqueue(); }));
  server.check(server.plugin.enqueue(inputs));
}

TEST(GptSkip, IsWhatABuilderGets) {
  const Scenario scenario;
  Server server(scenario);
  Named inputs = server.next_inputs();
  for (auto& [name, input] : inputs) input = server.rig.blank(input.type, input.shape);
  setenv("IS_BUILDING", "1", 1);
  EXPECT_NO_THROW(layer_of(gpt_attention(), fields_with("cp_size 2")).initialize());
  EXPECT_TRUE(writes_nothing(server, inputs, [](const auto& enqueue) { EXPECT_NO_THROW(enqueue()); }));
  unsetenv("IS_BUILDING");
}

}  // namespace
}  // namespace foveal::trt::model
