// GPTAttention on a GPU, as far as that can be tested without one: its workspace, and the halving of a batch that does
// not fit in it.
#include "gpt/call.h"
#include "gpt/plugin.h"
#include "gpt_server.h"
#include "idle_gpu.h"

namespace foveal::trt::model {
namespace {

class GptWorkspace : public testing::Test {
 protected:
  void SetUp() override {
    if (plugins_run_on_gpu()) GTEST_SKIP() << "it runs on host memory";
    cuda::attach_host_gpu(&gpu);
  }
  void TearDown() override { cuda::attach_host_gpu(nullptr); }

  // Memory that is never touched costs nothing.
  void* untouched(std::size_t bytes) { return memory_.emplace_back(new char[bytes]).get(); }

  static std::size_t bytes_for(const Layer& layer, const Buffers& buffers) {
    return layer.workspace_bytes(buffers, {}, Backend::kCudaHopper);
  }

  // In the workspace that these very shapes ask for, as the shell assumes.
  int launches_of(const Layer& layer, const Buffers& buffers) {
    const std::size_t bytes = bytes_for(layer, buffers);
    const std::unique_ptr<char[]> workspace(new char[bytes]);
    gpu.launches = 0;
    layer.enqueue(buffers, {}, {Backend::kCudaHopper, nullptr, workspace.get(), bytes});
    return gpu.launches;
  }

  // A layer of Llama 3 8B. Requests are a prompt's length, or 0 for decode.
  Buffers llama(const Layer& layer, const std::vector<int>& requests, int blocks, int window, int past) {
    const auto sequences = std::ssize(requests);
    Values types, lengths, pasts(sequences, past);
    std::int64_t tokens = 0;
    for (const int prompt : requests) {
      types.push_back(prompt == 0);
      lengths.push_back(prompt);
      tokens += max(prompt, 1);
    }
    Named inputs{
        {"qkv", {nullptr, Type::kFloat16, {tokens, 48 * 128}}},
        {"host_past_key_value_lengths", rig_.ints(pasts)},
        {"host_max_attention_window_sizes", rig_.ints({0, double(window)})},
        {"host_sink_token_length", rig_.ints({0})},
        {"cache_indirection", {nullptr, Type::kInt32, {sequences, 1, window}}},
        {"host_request_types", rig_.ints(types)},
        {"kv_cache_block_offsets", {nullptr, Type::kInt32, {1, sequences, 2, blocks}}},
        {"host_kv_cache_pool_pointers", rig_.listed(Type::kInt64, {2}, {double(std::intptr_t(untouched(1 << 20))), 0})},
        {"host_kv_cache_pool_mapping", rig_.ints({0, 0, 0, 0})},
        {"rotary_inv_freq", {nullptr, Type::kFloat32, {64}}},
        {"rotary_cos_sin", {nullptr, Type::kFloat32, {1, 131072 * 128}}},
        {"host_context_progress", rig_.listed(Type::kInt64, {1}, {0})}};
    for (const char* name : {"sequence_length", "context_lengths", "host_context_lengths"})
      inputs[name] = rig_.ints(lengths);
    Buffers buffers;
    for (const Port& port : layer.inputs()) {
      buffers.inputs.push_back(inputs.contains(port.name) ? inputs[port.name] : Buffer{nullptr, port.types[0], {1}});
    }
    buffers.outputs = layer.outputs_for(buffers.inputs);
    for (std::vector<Buffer>* side : {&buffers.inputs, &buffers.outputs}) {
      for (Buffer& buffer : *side) buffer.data = buffer.data ? buffer.data : untouched(buffer.bytes());
    }
    return buffers;
  }

  static Layer llama_layer(const std::string& changes) {
    return layer_of(gpt_attention(),
                    fields_with(changes + " num_heads 32 num_kv_heads 8 head_size 128 tokens_per_block 64 "
                                          "position_embedding_type 2 rotary_embedding_dim 128"));
  }

  static inline IdleGpu gpu;

 private:
  Rig rig_;
  std::vector<std::unique_ptr<char[]>> memory_;
};

TEST_F(GptWorkspace, SufficesInEveryMode) {
  for (const Scenario& scenario : scenarios()) {
    SCOPED_TRACE(scenario.name);
    Server server(scenario);
    for (Named inputs; !(inputs = server.next_inputs()).empty(); server.skip()) {
      EXPECT_GT(launches_of(server.plugin.layer(), server.buffers_for(inputs)), 0);
    }
  }
}

// A profile bounds each axis on its own, so here each grows on its own. Those that the fields fix are left alone.
TEST_F(GptWorkspace, NeverShrinksWhenAnAxisGrows) {
  std::mt19937 random;
  for (const Scenario& scenario : scenarios()) {
    SCOPED_TRACE(scenario.name);
    Server server(scenario);
    const Layer& layer = server.plugin.layer();
    std::vector<Buffer> inputs = server.buffers_for(server.next_inputs()).inputs;
    std::vector<std::int64_t*> axes;
    for (Buffer& input : inputs) {
      const std::string_view name = input.name;
      for (int axis = 0; axis < input.rank(); ++axis) {
        const bool is_last = axis == input.rank() - 1;
        const bool grows = name == gpt::kQkv || name == gpt::kCrossKv ? !is_last
                           : name == gpt::kBlockOffsets               ? is_last
                           : name == gpt::kPastCache                  ? axis == 3
                                                     : name == gpt::kContextLengths || name == gpt::kIndirection ||
                                                           name == gpt::kDraftDepths || name == gpt::kLongestEncoder ||
                                                           name == gpt::kBoolMask;
        if (grows) axes.push_back(&input.shape[axis]);
      }
    }
    std::size_t last = 0;
    for (int trial = 0; trial < 60; ++trial) {
      std::int64_t& size = *axes[random() % axes.size()];
      size += size < 1000 ? 1 + std::int64_t(random() % (2 * size + 1)) : 1;
      const std::size_t bytes = layer.workspace_bytes({inputs, layer.outputs_for(inputs)}, Device::cuda());
      ASSERT_GE(bytes, last);
      last = bytes;
    }
  }
}

TEST_F(GptWorkspace, OfAModelIsAboutTheKeysOfOneRequest) {
  constexpr std::size_t kKeysOfOneRequest = std::size_t{131072} * 8 * 128 * 2 * 2;
  const std::vector<int> requests(256, 32);
  const Layer plain = llama_layer(""), fp8 = llama_layer("kv_cache_quant_mode 128 use_fp8_context_fmha 1");
  EXPECT_LE(bytes_for(plain, llama(plain, requests, 2048, 131072, 0)), 1.4 * kKeysOfOneRequest);
  EXPECT_LE(bytes_for(fp8, llama(fp8, requests, 2048, 131072, 0)), 2.2 * kKeysOfOneRequest);
}

TEST_F(GptWorkspace, TakesAnOrdinaryBatchWhole) {
  const Layer layer = llama_layer("");
  EXPECT_EQ(launches_of(layer, llama(layer, std::vector(256, 0), 2048, 131072, 100000)), 1);
  const int of_two_prompts = launches_of(layer, llama(layer, {900, 400}, 128, 8192, 5000));
  EXPECT_EQ(launches_of(layer, llama(layer, std::vector(16, 500), 128, 8192, 5000)), of_two_prompts);
}

TEST_F(GptWorkspace, TakesInPartsABatchWhoseKeysAreAllCopied) {
  const Layer layer = llama_layer("");
  const int of_one_request = launches_of(layer, llama(layer, {128}, 64, 4096, 9000));
  EXPECT_GT(launches_of(layer, llama(layer, std::vector(32, 128), 64, 4096, 9000)), 4 * of_one_request);
}

// Results cannot show it, since they may always be more exact.
TEST_F(GptWorkspace, Fp8PrefillQuantisesItsOperands) {
  const Layer plain = llama_layer(""), fp8 = llama_layer("use_fp8_context_fmha 1");
  EXPECT_GT(launches_of(fp8, llama(fp8, {900}, 64, 4096, 900)), launches_of(plain, llama(plain, {900}, 64, 4096, 900)));
}

void attend_by_requests(const gpt::Batch& batch, const gpt::Part& part, const Launcher& launcher) {
  if (!can_halve(batch, part)) return attend(batch, part, tokens_of(batch), launcher);
  const auto [front, back] = halve(batch, part);
  attend_by_requests(batch, back, launcher);
  attend_by_requests(batch, front, launcher);
}

// The CPU needs too little workspace for the plugin to halve most batches itself.
TEST_F(GptWorkspace, PartsOfABatchAgreeWithTheModel) {
  for (const Scenario& scenario : scenarios()) {
    SCOPED_TRACE(scenario.name);
    Server server(scenario);
    const PluginSpec& spec = gpt_attention();
    const Instance instance =
        spec.instantiate(parse_fields(spec.fields, EncodedFields(spec, server.model.fields).given, ""));
    for (Named inputs; !(inputs = server.next_inputs()).empty();) {
      const Buffers buffers = server.buffers_for(inputs);
      std::vector<char> workspace(server.plugin.layer().workspace_bytes(buffers, {}), char(0xFF));
      Launcher launcher({}, {.workspace = workspace.data(), .workspace_size = workspace.size()});
      launcher.copy_unless_same(buffers.output(gpt::kPresentCache), buffers.input(gpt::kPastCache));
      const gpt::Batch batch = read_batch(dynamic_cast<const gpt::Plugin&>(*instance.logic).settings(), buffers);
      for (const gpt::Part& phase : batch.phases) attend_by_requests(batch, phase, launcher);
      server.check(buffers.outputs);
    }
  }
}

}  // namespace
}  // namespace foveal::trt::model
