// Plays TensorRT-LLM's runtime: it serves a scenario's requests through the plugin, and holds every output and every
// stored token against the model.
#pragma once

#include "gpt_model.h"

namespace foveal::trt::model {

// Some tests work only where the plugin reads the rig's own memory.
inline bool plugins_run_on_gpu() {
  Rig rig;
  rig.ints({0});
  return rig.blocks()[0].twin != nullptr;
}

class Server {
 public:
  explicit Server(const Scenario& scenario);

  void serve();

  // The same, an enqueue at a time. There are no more once `next_inputs` is empty.
  Named next_inputs();
  void check(const std::vector<Buffer>& outputs);
  void skip();  // in its place, for an enqueue that has computed nothing

  // The layer's buffers, in order and named, with blank outputs. For tests that go around `plugin`.
  Buffers buffers_for(const Named& inputs);

  Rig rig;
  const Model model;
  Plugin plugin;

 private:
  struct Request {
    std::vector<std::vector<Token>> beams{};  // each beam's tokens
    std::vector<Values> encoder{};
    int length = 0;
  };
  struct Place {
    Tensor memory;  // of one axis
    std::int64_t first;
  };

  void add_constants();
  void add_pools();
  void plan_steps();
  void add_prefill(int request, int chunk);
  void add_decode(int request, int round);
  std::vector<Values> random_rows(int count, int width);

  void add_tokens(Named& inputs);
  void add_lengths(Named& inputs);
  void add_cache(Named& inputs);
  void add_masks(Named& inputs);
  void add_drafts(Named& inputs);
  void add_encoder(Named& inputs);
  void add_mrope(Named& inputs);

  int block_of(int request, int beam, int half, int block) const;
  Place place_of(int request, int beam, int half, int index) const;
  void check_cache(const Step& step) const;
  Values output_row(const std::vector<Buffer>& outputs, int row) const;

  const Scenario& scenario_ = model.scenario;
  const bool packed_ = model.field("remove_input_padding") != 0, paged_ = model.field("paged_kv_cache") != 0;
  const int ranks_ = model.field("cp_size"), rank_ = model.field("cp_rank");
  const int own_kv_heads_ = (model.kv_heads + ranks_ - 1) / ranks_;
  const int block_size_ = model.field("tokens_per_block"), blocks_ = scenario_.capacity / block_size_;

  std::mt19937 generator_;
  std::vector<Request> requests_;
  Named constants_;
  Buffer pools_[2], linear_;
  int time_ = 0;

  // Of the enqueue at hand. A row of padding has no step.
  struct Row {
    int step = -1, token = 0;
  };
  std::vector<Step> steps_;
  std::vector<Row> rows_;
  int prefills_ = 0, longest_step_ = 0;
};

}  // namespace foveal::trt::model
