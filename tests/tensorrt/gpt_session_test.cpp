// What GPTAttention takes from TensorRT-LLM's process: NCCL between ranks, which are threads here, and progress events.
#include <dlfcn.h>

#include <algorithm>
#include <condition_variable>
#include <future>

#include "gpt_server.h"
#include "tools/tensorrt_llm.h"

namespace foveal::trt::model {
namespace {

constexpr int kMostRanks = 4, kFirstOfGroup = 4, kRemoteError = 6;

struct Receipt {
  void* data;
  std::size_t bytes;
  int from, to;
};
thread_local int own_rank = 0;
thread_local std::vector<Receipt> pending;

class GptSession : public testing::Test, public StandIn {
 protected:
  void SetUp() override {
    if (plugins_run_on_gpu()) GTEST_SKIP() << "the stand-in moves host memory";
  }
  void TearDown() override {
    if (library_) dlclose(library_);
  }

  void load_tensorrt_llm() {
    library_ = dlopen(FOVEAL_STAND_IN, RTLD_NOW | RTLD_LOCAL);
    ASSERT_NE(library_, nullptr) << dlerror();
    *static_cast<StandIn**>(dlsym(library_, "foveal_stand_in")) = this;
  }

  void serve_on_ranks(int ranks, const Scenario& scenario) {
    SCOPED_TRACE(scenario.changes);
    std::vector<std::future<void>> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      threads.push_back(std::async(std::launch::async, [=, own = scenario]() mutable {
        own_rank = rank;
        own.changes += " cp_size " + std::to_string(ranks) + " cp_rank " + std::to_string(rank);
        Server(own).serve();
      }));
    }
    for (std::future<void>& thread : threads) thread.get();
  }

  void record_event(void* progress, int layer) override { on_event(progress, layer); }

  std::shared_ptr<void*> communicator_for(const std::set<int>& group) override {
    EXPECT_EQ(*group.begin(), kFirstOfGroup);
    ++communicators;
    return std::make_shared<void*>(&ranks_[own_rank]);
  }

  int send(const void* data, std::size_t bytes, int peer, void* communicator) override {
    const std::lock_guard lock(mutex_);
    mail_[*static_cast<int*>(communicator)][peer].emplace_back(static_cast<const char*>(data), bytes);
    delivered_.notify_all();
    return 0;
  }

  int receive(void* data, std::size_t bytes, int peer, void* communicator) override {
    pending.push_back({data, bytes, peer, *static_cast<int*>(communicator)});
    return 0;
  }

  int end_group() override {
    std::unique_lock lock(mutex_);
    for (const Receipt& receipt : std::exchange(pending, {})) {
      std::deque<std::string>& box = mail_[receipt.from][receipt.to];
      if (!delivered_.wait_for(lock, patience, [&] { return !box.empty(); })) return kRemoteError;
      EXPECT_EQ(box.front().size(), receipt.bytes);
      box.front().copy(static_cast<char*>(receipt.data), receipt.bytes);
      box.pop_front();
    }
    return 0;
  }

  std::function<void(void*, int)> on_event;
  std::atomic<int> communicators = 0;
  std::chrono::seconds patience{60};

 private:
  void* library_ = nullptr;
  int ranks_[kMostRanks] = {0, 1, 2, 3};
  std::mutex mutex_;
  std::condition_variable delivered_;
  std::deque<std::string> mail_[kMostRanks][kMostRanks];
};

TEST_F(GptSession, RanksShareTokensAndThenHeads) {
  load_tensorrt_llm();
  const std::string rope = "position_embedding_type 2 rotary_embedding_dim 16 ";
  serve_on_ranks(2, {.changes = rope + "qkv_bias_enabled 1", .chunks = 2, .staggered = true});
  EXPECT_EQ(communicators, 2);
  serve_on_ranks(4, {.changes = "position_embedding_type 4 tp_size 2 tp_rank 1 qkv_bias_enabled 1 unfuse_qkv_gemm 1",
                     .prompts = {21, 1, 40, 6, 9}});
  serve_on_ranks(3, {.changes = "num_heads 6 num_kv_heads 6 head_size 9 position_embedding_type 6 max_distance 23 "
                                "paged_kv_cache 0"});
  serve_on_ranks(2, {.changes = rope + "use_fp8_context_fmha 1 kv_cache_quant_mode 128", .staggered = true});
  serve_on_ranks(2, {.changes = "mask_type 6 use_cache 0", .decodes = 0});
}

TEST_F(GptSession, ReportsARankThatDoesNotAnswer) {
  load_tensorrt_llm();
  patience = {};
  const Scenario alone{.changes = "cp_size 2"};
  EXPECT_THROW(Server(alone).serve(), std::runtime_error);
}

TEST_F(GptSession, RanksTakeNeitherBeamsNorDrafts) {
  load_tensorrt_llm();
  const Scenario beams{.changes = "cp_size 2", .chunks = 0, .beams = 2};
  EXPECT_TRUE(refuses([&] { Server(beams).serve(); }, "cache_indirection has 2 beams; with cp_size"));
  const Scenario drafts{.changes = "cp_size 2 is_spec_decoding_enabled 1", .chunks = 0, .draft_length = 2};
  Server server(drafts);
  Named inputs = server.next_inputs();
  inputs["spec_decoding_use"] = server.rig.ints({1});
  EXPECT_TRUE(refuses([&] { server.plugin.enqueue(inputs); }, "spec_decoding_use is set"));
}

TEST_F(GptSession, RecordsProgressBetweenPrefillAndDecode) {
  load_tensorrt_llm();
  const Scenario scenario{.prompts = {4, 6}, .decodes = 2, .staggered = true};
  Server server(scenario);
  int progress = 0;
  for (Named inputs; !(inputs = server.next_inputs()).empty();) {
    inputs["host_context_progress"] = server.rig.listed(Type::kInt64, {1}, {double(std::intptr_t(&progress))});
    const Buffers buffers = server.buffers_for(inputs);
    on_event = [&](void* object, int layer) {
      EXPECT_EQ(layer, kLayer);
      const Values out = values_of(buffers.outputs[0]);
      const int enqueue = (*static_cast<int*>(object))++;
      EXPECT_EQ(std::ranges::count_if(out, [](double x) { return !std::isnan(x); }),
                scenario.prompts.at(enqueue) * buffers.outputs[0].shape[1]);
    };
    enqueue_on_cpu(server.plugin.layer(), buffers, buffers);
    server.check(buffers.outputs);
  }
  EXPECT_EQ(progress, 2);
}

TEST_F(GptSession, IsNeededOnlyByTheModesThatUseIt) {
  const Layer parallel = layer_of(gpt_attention(), fields_with("cp_size 2"));
  EXPECT_TRUE(refuses([&] { parallel.initialize(); }, "a cp_size above 1 needs"));

  const Scenario scenario;
  Server server(scenario);
  Named inputs = server.next_inputs();
  inputs["host_context_progress"] = server.rig.listed(Type::kInt64, {1}, {64});
  EXPECT_TRUE(refuses([&] { server.plugin.enqueue(inputs); }, "host_context_progress needs"));
}

}  // namespace
}  // namespace foveal::trt::model
