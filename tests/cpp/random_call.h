// A call with a random choice of every feature. Slots, page ids and beams that it must not use hold NaN or -1.
#pragma once

#include "random_data.h"

namespace foveal::test {

class RandomCall {
 public:
  struct Result {
    Tensor out, lse;
    std::vector<Tensor> key_pools{}, value_pools{};
  };

  struct Arguments {
    Tensors tensors;
    std::optional<KVCache> cache;
    Options options;
  };

  enum class Size { kUsual, kTiny };

  // A cache holds `codes`, if that is given.
  explicit RandomCall(unsigned seed, std::optional<DType> codes = {}, Precision precision = Precision::kNative,
                      Size size = Size::kUsual);

  // Each has results of its own.
  Arguments arguments();

  // Each run has a cache of its own too.
  Result run(const Context& context = {});

  bool is_latent() const { return latent_; }
  bool changes_values() const { return bool(options_.inputs.qkv_bias.v); }
  bool changes_inputs() const;

 private:
  static constexpr double kCodeSpread = 45;  // some new tokens saturate INT8

  // Some calls have most of the rarer features, and others few.
  bool sometimes() { return data_.one_in(rarity_); }
  Int or_broadcast(Int size, int odds = 2) { return data_.one_in(odds) ? 1 : size; }
  static Int blocks(Int count, Int size) { return (count + size - 1) / size; }

  // The sequences of a tensor.
  struct Layout {
    std::vector<int> lengths, starts;
    Int rows;
  };

  // A sequence's tokens in the cache, by their indices.
  struct History {
    Int padding, sink_end, first_seen, stored, end;
  };

  // random_call.cpp
  void choose_sizes();
  void choose_tiny_sizes();
  void choose_form();
  std::vector<int> random_lengths(Int most);
  Layout choose_layout(Int most, Tensor& offsets, Tensor& lengths);
  std::vector<Int> token_shape(Int rows, std::vector<Int> rest = {}) const;
  void choose_queries();
  std::vector<int> choose_k_and_v(Int most);
  void choose_keys();

  // random_cache.cpp
  void choose_cache();
  Int choose_ring(const std::vector<History>& histories);
  void choose_pages(Int slots);
  void store_history(Int b, const History& history, Int beams);
  void use_slot(Int b, Int slot, bool filled);

  // random_options.cpp
  void choose_band();
  void choose_mask();
  void choose_patterns();
  void choose_bits();
  void choose_tree();
  void choose_key_list();
  void choose_score();
  void choose_inputs();
  void choose_rope();

  Data data_;
  std::deque<Data> pools_;
  DType dtype_;
  std::optional<DType> codes_;
  bool tiny_;
  int rarity_ = data_.pick({3, 6, 12});
  Int batch_ = 0, heads_ = 0, kv_heads_ = 0, dim_ = 0, v_dim_ = 0, max_q_ = 0, max_kv_ = 0, q_rows_ = 0;
  bool cached_ = false, packed_ = false, scattered_ = false, latent_ = false;
  bool own_keys_ = false;  // k and v need not have the rows of q
  Layout queries_{};
  std::vector<int> page_ids_[2];
  Tensors tensors_;
  Options options_;
  KVCache cache_;
};

}  // namespace foveal::test
