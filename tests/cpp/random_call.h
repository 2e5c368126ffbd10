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
                      Size size = Size::kUsual)
      : data_(seed), dtype_(kDTypes[seed % 3]), codes_(codes), tiny_(size == Size::kTiny) {
    tiny_ ? choose_tiny_sizes() : choose_sizes();
    choose_form();
    choose_queries();
    choose_band();
    cached_ ? choose_cache() : choose_keys();
    if (data_.one_in(3)) choose_mask();
    choose_patterns();
    choose_score();
    choose_inputs();
    if (dim_ > 1 && data_.one_in(2)) choose_rope();
    options_.quantization.precision = precision;
    options_.batch_invariant = sometimes();
  }

  // Each has results of its own.
  Arguments arguments() {
    Arguments arguments{tensors_, {}, options_};
    arguments.tensors.out = data_.blank(dtype_, token_shape(q_rows_, {heads_, v_dim_}), scattered_);
    arguments.tensors.lse =
        data_.blank(DType::kFloat32, packed_ ? std::vector{heads_, q_rows_} : std::vector{batch_, heads_, q_rows_});
    if (cached_) arguments.cache = cache_;
    return arguments;
  }

  // Each run has a cache of its own too.
  Result run(const Context& context = {}) {
    const Tensors tensors = arguments().tensors;
    Result result{tensors.out, tensors.lse};
    if (!cached_) {
      attention(tensors, options_, context);
      return result;
    }
    KVCache cache = cache_;
    const unsigned layout = data_.below(1000);  // the same for both pools
    const auto copy_pool = [&](Tensor& k, Tensor& v) {
      Data& data = pools_.emplace_back(layout);
      result.key_pools.push_back(k = data.copy(k, scattered_));
      if (!latent_) return result.value_pools.push_back(v = data.copy(v, scattered_));
      v = k;
      v.shape[3] = v_dim_;
    };
    copy_pool(cache.k, cache.v);
    if (cache.second_k) copy_pool(cache.second_k, cache.second_v);
    cached_attention(tensors, cache, options_, context);
    return result;
  }

  bool is_latent() const { return latent_; }
  bool changes_values() const { return bool(options_.inputs.qkv_bias.v); }
  bool changes_inputs() const {
    const Inputs& in = options_.inputs;
    return options_.rope.table || in.qkv_bias.q || in.qkv_bias.k || in.qkv_bias.v || in.qk_norm.q || in.qk_norm.k ||
           in.logn;
  }

 private:
  static constexpr double kCodeSpread = 45;  // some new tokens saturate INT8

  // Some calls have most of the rarer features, and others few.
  bool sometimes() { return data_.one_in(rarity_); }
  Int or_broadcast(Int size, int odds = 2) { return data_.one_in(odds) ? 1 : size; }
  static Int blocks(Int count, Int size) { return (count + size - 1) / size; }

  // Either heads are small, or there are few keys and queries, so that the reference is quick.
  void choose_sizes() {
    const bool wide = data_.one_in(3);
    dim_ = wide ? data_.pick({64, 80, 128, 131, 192, 576}) : data_.pick({1, 2, 7, 16, 24, 32});
    v_dim_ = data_.one_in(2) ? dim_ : wide ? data_.pick({3, 96, 128, 512, 576}) : data_.pick({1, 5, 16, 48});
    batch_ = 1 + data_.below(4);
    kv_heads_ = 1 + data_.below(wide ? 2 : 3);
    const int group = data_.pick({1, 1, 2, 3, 4, 7, 33});
    heads_ = kv_heads_ * group;
    max_kv_ = 1 + data_.below(wide ? 150 : data_.pick({20, 300, 1200}));
    max_q_ = 1 + data_.below(1 + (wide || max_kv_ > 300 ? data_.pick({0, 8, 70}) : data_.pick({4, 60, 500})) / group);
  }

  void choose_tiny_sizes() {
    dim_ = data_.pick({1, 2, 7, 8, 16, 16, 32, 64});
    v_dim_ = data_.one_in(2) ? dim_ : data_.pick({1, 8, 16, 32});
    batch_ = 1 + data_.below(4);
    kv_heads_ = 1 + data_.below(2);
    heads_ = kv_heads_ * data_.pick({1, 1, 2, 5});
    max_kv_ = 1 + data_.below(data_.pick({6, 20, 140}));
    max_q_ = 1 + data_.below(data_.pick({1, 4, 36}));
  }

  void choose_form() {
    cached_ = !data_.one_in(3);
    packed_ = data_.one_in(3);
    scattered_ = data_.one_in(3);
    own_keys_ = cached_ ? data_.one_in(6) : !data_.one_in(3);
  }

  std::vector<int> random_lengths(Int most) {
    std::vector<int> lengths(batch_);
    for (int& length : lengths) length = data_.pick({int(most), data_.below(most + 1), data_.below(2)});
    return lengths;
  }

  // The sequences of a tensor.
  struct Layout {
    std::vector<int> lengths, starts;
    Int rows;
  };

  // Packing leaves rows that no sequence owns at both ends.
  Layout choose_layout(Int most, Tensor& offsets, Tensor& lengths) {
    if (!packed_ && data_.one_in(2)) return {std::vector<int>(batch_, int(most)), {}, most};
    Layout layout{random_lengths(most), {data_.below(3)}, most};
    for (const int length : layout.lengths) layout.starts.push_back(layout.starts.back() + length);
    if (packed_) layout.rows = layout.starts.back() + 1;
    (packed_ ? offsets : lengths) = data_.indices(packed_ ? layout.starts : layout.lengths);
    return layout;
  }

  std::vector<Int> token_shape(Int rows, std::vector<Int> rest = {}) const {
    rest.insert(rest.begin(), rows);
    if (!packed_) rest.insert(rest.begin(), batch_);
    return rest;
  }

  void choose_queries() {
    queries_ = choose_layout(max_q_, options_.sequences.q_offsets, options_.sequences.q_lengths);
    q_rows_ = queries_.rows;
    tensors_.q = data_.normal(dtype_, token_shape(q_rows_, {heads_, dim_}), scattered_);
  }

  // Returns how many each sequence has.
  std::vector<int> choose_k_and_v(Int most) {
    const Layout keys =
        own_keys_ ? choose_layout(most, options_.sequences.kv_offsets, options_.sequences.kv_lengths) : queries_;
    tensors_.k = data_.normal(dtype_, token_shape(keys.rows, {kv_heads_, dim_}), scattered_);
    if (!latent_) tensors_.v = data_.normal(dtype_, token_shape(keys.rows, {kv_heads_, v_dim_}), scattered_);
    const bool follows_queries = !packed_ && !options_.sequences.kv_lengths && keys.rows == q_rows_;
    return follows_queries ? queries_.lengths : keys.lengths;
  }

  void choose_keys() {
    if (!own_keys_) max_kv_ = max_q_;
    choose_k_and_v(max_kv_);
  }

  void choose_band() {
    Mask& mask = options_.mask;
    mask.causal = data_.pick({Causal::kNone, Causal::kBottomRight, Causal::kBottomRight, Causal::kTopLeft});
    if (data_.one_in(2)) mask.window.left = data_.below(data_.pick({max_kv_, 1 + max_kv_ / 8}));
    if (mask.causal == Causal::kNone && data_.one_in(2)) mask.window.right = data_.below(40);
    if (sometimes()) mask.chunk = 1 + data_.below(max_kv_);
    if (sometimes()) mask.prefix_lengths = data_.indices(random_lengths(max_kv_ + max_q_));
    if (sometimes()) mask.sink_tokens = std::min<Int>(data_.pick({1, 4, 37, 130}), mask.window.left.value_or(4));
  }

  // A sequence's tokens in the cache, by their indices.
  struct History {
    Int padding, sink_end, first_seen, stored, end;
  };

  void choose_cache() {
    const bool appends = !data_.one_in(4);
    latent_ = v_dim_ <= dim_ && sometimes();
    const Int most_new = own_keys_ ? 1 + data_.below(70) : max_q_;
    const std::vector<int> added = appends ? choose_k_and_v(most_new) : std::vector<int>(batch_);
    std::vector<int> stored = random_lengths(max_kv_);
    std::vector<int> padding = data_.one_in(3) ? random_lengths(max_kv_ / 2) : std::vector<int>(batch_);
    max_kv_ += most_new;

    const Int beams = !sometimes() ? 1 : batch_ == 4 ? 2 : batch_;
    std::vector<History> histories;
    for (Int b = 0; b < batch_; ++b) {
      stored[b] = stored[b / beams * beams];
      padding[b] = padding[b / beams * beams];
      const Mask& mask = options_.mask;
      const Int end = stored[b] + added[b], diagonal = mask.causal == Causal::kTopLeft ? 0 : end - queries_.lengths[b];
      const Int sink_end = padding[b] + mask.sink_tokens;
      const Int edge = mask.window.left ? diagonal - (*mask.window.left - mask.sink_tokens) : 0;
      histories.push_back({padding[b], sink_end, std::max(sink_end, edge), stored[b], end});
    }
    cache_.lengths_include_new = data_.one_in(4);
    for (Int b = 0; b < batch_ && cache_.lengths_include_new; ++b) stored[b] += added[b];
    cache_.lengths = data_.indices(stored);
    cache_.left_padding = data_.indices(padding);
    cache_.position_shift = sometimes();

    const Int slots = data_.one_in(3) ? choose_ring(histories) : max_kv_;
    choose_pages(slots);
    if (beams > 1) {
      cache_.beams.indirection = data_.blank(DType::kInt32, {batch_ / beams, beams, slots}, scattered_);
      if (data_.one_in(2)) cache_.beams.prompt_lengths = data_.indices(random_lengths(max_kv_ / 2));
    }
    for (Int b = 0; b < batch_; ++b) store_history(b, histories[b], beams);
  }

  // It holds little more than the stored tokens that are seen, so new ones overwrite those. Returns its end.
  Int choose_ring(const std::vector<History>& histories) {
    Int size = 1;
    for (const History& history : histories) size = std::max(size, history.stored - history.first_seen);
    cache_.ring = Ring{.size = size + data_.pick({0, 1, 9}), .start = options_.mask.sink_tokens + data_.below(3)};
    return *cache_.ring->start + *cache_.ring->size;
  }

  void choose_pages(Int slots) {
    const bool paged = data_.one_in(2);
    const Int page_size = paged ? data_.pick({1, 3, 16, tiny_ ? 32 : 200}) : slots, width = blocks(slots, page_size);
    const auto pool = [&](Int channels) {
      return data_.blank(codes_.value_or(dtype_), {batch_ * width, page_size, kv_heads_, channels});
    };
    cache_.k = pool(dim_);
    cache_.v = pool(v_dim_);
    if (codes_) {
      cache_.k_scale = data_.uniform({or_broadcast(kv_heads_)}, 0.8 / kCodeSpread, 1.2 / kCodeSpread);
      if (!latent_) cache_.v_scale = data_.uniform({or_broadcast(kv_heads_)}, 0.8 / kCodeSpread, 1.2 / kCodeSpread);
    }
    if (!paged) return;
    cache_.page_table = data_.blank(DType::kInt32, {batch_, width}, scattered_);
    if (!latent_ && sometimes()) cache_.v_page_table = data_.blank(DType::kInt32, {batch_, width}, scattered_);
    if (sometimes()) {
      cache_.second_k = pool(dim_);
      cache_.second_v = pool(v_dim_);
    }
    for (std::vector<int>& ids : page_ids_) {
      ids = data_.permutation(int(batch_ * width));
      for (int& id : ids) id |= cache_.second_k && data_.one_in(2) ? std::numeric_limits<int>::min() : 0;
    }
  }

  void store_history(Int b, const History& history, Int beams) {
    const Beams& rules = cache_.beams;
    const Int prompt_end = history.padding + (rules.prompt_lengths ? Int(values_of(rules.prompt_lengths)[b]) : 0);
    for (Int index = 0; index < history.end; ++index) {
      Int slot = index;
      if (cache_.ring) {
        const Int past_sinks = index - history.sink_end;
        slot = past_sinks < 0 ? index - history.padding : *cache_.ring->start + past_sinks % *cache_.ring->size;
      }
      if (index >= history.stored) {
        if (slot >= 0) use_slot(b, slot, false);
      } else if (index >= history.first_seen || (history.padding <= index && index < history.sink_end)) {
        const Int beam = index < prompt_end ? 0 : data_.below(beams);
        if (beams > 1 && index >= prompt_end) {
          reference::store(rules.indirection, {0, b / beams, b % beams, slot}, double(beam));
        }
        use_slot(b / beams * beams + beam, slot, true);
      }
    }
  }

  // Gives the slot its pages, and perhaps a token.
  void use_slot(Int b, Int slot, bool filled) {
    const Int page_size = cache_.k.shape[1];
    for (const bool is_value : {false, true}) {
      const bool own_table = is_value && cache_.v_page_table;
      const Tensor& table = own_table ? cache_.v_page_table : cache_.page_table;
      const int id = table ? page_ids_[own_table ? 1 : 0][b * table.shape[1] + slot / page_size] : int(b);
      if (table) reference::store(table, {0, 0, b, slot / page_size}, id);
      const Tensor& pool = id < 0 ? (is_value ? cache_.second_v : cache_.second_k) : (is_value ? cache_.v : cache_.k);
      for (Int head = 0; filled && head < kv_heads_; ++head) {
        for (Int c = 0; c < pool.shape[3]; ++c) {
          reference::store(pool, {id & std::numeric_limits<int>::max(), slot % page_size, head, c},
                           data_.normal() * (codes_ ? kCodeSpread : 1));
        }
      }
    }
  }

  // Hides single entries, whole rows, or runs of keys that are long enough to cover tiles.
  void choose_mask() {
    const DType dtype = data_.pick({DType::kBool, DType::kBool, DType::kFloat16, DType::kBFloat16, DType::kFloat32});
    const std::vector shape{or_broadcast(batch_), or_broadcast(heads_), or_broadcast(max_q_, 3),
                            or_broadcast(max_kv_, 9)};
    const int run = data_.pick({1, 9, 150}), slope = data_.below(3), phase = data_.below(300);
    const bool speckled = data_.one_in(3), biased = data_.one_in(2);
    options_.mask.dense = filled(data_.blank(dtype, shape, scattered_), [&](const Index& i) {
      const bool hidden =
          speckled ? data_.one_in(3) || i[2] == 2 : (i[3] + slope * (i[1] + i[2]) + phase + i[0]) / run % 2;
      if (dtype == DType::kBool) return hidden ? 0.0 : 1.0;
      return hidden ? -kInf : biased ? data_.normal() : 0.0;
    });
  }

  void choose_patterns() {
    Mask& mask = options_.mask;
    if (sometimes()) {
      mask.block_sparse = BlockSparse{.block_size = data_.pick({1, 5, 64, 150}),
                                      .local_blocks = 1 + data_.below(3),
                                      .vertical_stride = 1 + data_.below(4),
                                      .head_step = data_.below(3)};
    }
    if (sometimes()) {
      const Int rows = data_.pick({1, 7, 64}), keys = data_.pick({1, 12, 128});
      const std::vector shape{or_broadcast(batch_), or_broadcast(heads_), or_broadcast(blocks(max_q_, rows), 4),
                              or_broadcast(blocks(max_kv_, keys), 9)};
      const auto keep = [&](const Index&) { return data_.one_in(3) ? 0 : 1; };
      mask.block_map = {filled(data_.blank(DType::kBool, shape, scattered_), keep), rows, keys};
    }
    if (sometimes()) choose_bits();
    if (mask.causal != Causal::kTopLeft && !(cached_ && own_keys_) && sometimes()) choose_tree();
  }

  void choose_bits() {
    BitMask& bits = options_.mask.bit_mask;
    if (data_.one_in(2)) {
      bits.words = data_.words(
          {or_broadcast(batch_), or_broadcast(heads_), or_broadcast(max_q_, 4), blocks(max_kv_, 32)}, scattered_);
      return;
    }
    const Int rows = 128 * blocks(max_q_, 128);
    bits.layout = BitMask::Layout::kTensorRtLlm;
    bits.words = data_.words({batch_ * rows, 8 * blocks(max_kv_, 256)});
    if (!packed_ && data_.one_in(2)) return;
    std::vector<int> first_rows = data_.permutation(int(batch_));
    for (int& row : first_rows) row *= int(rows);
    bits.first_rows = data_.indices(first_rows);
  }

  void choose_tree() {
    Tree& tree = options_.mask.tree;
    tree.words = data_.words(token_shape(q_rows_, {blocks(max_q_, 32)}), scattered_);
    if (data_.one_in(3)) return;
    tree.depths = data_.blank(DType::kInt32, token_shape(q_rows_), scattered_);
    for (Int b = 0; b < batch_; ++b) {
      for (Int i = 0; i < queries_.lengths[b]; ++i) {
        reference::store(tree.depths, {0, 0, b, packed_ ? queries_.starts[b] + i : i}, data_.below(i + 1));
      }
    }
  }

  // Biases stay of order 1, like the scores.
  void choose_score() {
    Score& score = options_.score;
    if (data_.one_in(4)) score.scale = data_.pick({-1.0, 0.0, 2.0}) / std::sqrt(dim_);
    if (data_.one_in(4)) score.softcap = data_.pick({0.5, 50.0});
    if (data_.one_in(4)) score.sinks = data_.normal(DType::kFloat32, {heads_});
    if (sometimes()) {
      const std::vector shape = data_.one_in(2) ? std::vector{heads_} : std::vector{batch_, heads_};
      score.alibi = {.slopes = data_.uniform(shape, 0, 4.0 / double(max_kv_ + max_q_), scattered_),
                     .scaled = data_.one_in(3),
                     .symmetric = data_.one_in(2)};
    }
    if (!sometimes()) return;
    const DType dtype = kDTypes[data_.below(3)];
    if (data_.one_in(3)) {
      score.relative_bias.table = data_.normal(dtype, {heads_, std::max(max_q_, max_kv_), max_kv_}, scattered_);
    } else {
      score.relative_bias = {.table = data_.normal(dtype, {heads_, data_.pick({8, 32})}, scattered_),
                             .max_distance = data_.pick({20, 128}),
                             .bidirectional = data_.one_in(2)};
    }
  }

  void choose_inputs() {
    Inputs& inputs = options_.inputs;
    const auto bias = [&](Int heads, Int channels) {
      return filled(data_.blank(dtype_, {heads, channels}, scattered_),
                    [&](const Index&) { return data_.normal() / 4; });
    };
    if (sometimes()) inputs.qkv_bias.q = bias(heads_, dim_);
    if (sometimes()) inputs.qkv_bias.k = bias(kv_heads_, dim_);
    if (!latent_ && sometimes()) inputs.qkv_bias.v = bias(kv_heads_, v_dim_);
    if (sometimes()) inputs.qk_norm.q = data_.uniform({dim_}, 0.5, 1.25, scattered_);
    if (sometimes()) inputs.qk_norm.k = data_.uniform({dim_}, 0.5, 1.25, scattered_);
    if (sometimes()) inputs.qk_norm.epsilon = 0.25;
    if (sometimes()) inputs.logn = data_.uniform({std::max(max_q_, max_kv_)}, 0.5, 1.25, scattered_);
  }

  void choose_rope() {
    Rope& rope = options_.rope;
    const Int fixed = latent_ && cache_.position_shift ? v_dim_ : 0;  // channels that may not turn
    if (dim_ - fixed < 2) return;
    const Int most = (dim_ - fixed) / 2, pairs = data_.one_in(2) ? most : 1 + data_.below(most);
    if (fixed > 0 || data_.one_in(2)) rope.first_channel = fixed + data_.below(dim_ - fixed - 2 * pairs + 1);
    rope.style = data_.pick({Rope::Style::kNeox, Rope::Style::kGptj});

    constexpr Int kMostOffset = 5;
    const Int positions = std::max(max_q_, max_kv_), rows = positions + kMostOffset;
    const std::vector shape = sometimes() ? std::vector<Int>{batch_, rows, pairs, 2} : std::vector<Int>{rows, pairs, 2};
    rope.table = filled(data_.blank(DType::kFloat32, shape), [](const Index& i) {
      const double angle = double(i[0] + i[1]) / double(1 + i[2]);
      return i[3] == 0 ? std::cos(angle) : std::sin(angle);
    });
    if (sometimes()) rope.position_offsets = data_.indices(random_lengths(kMostOffset));
    if (own_keys_ || cache_.position_shift || !data_.one_in(3)) return;

    const auto below = [&](const std::vector<Int>& extents, Int limit) {
      return filled(data_.blank(DType::kInt32, extents, scattered_), [&](const Index&) { return data_.below(limit); });
    };
    std::vector<Int> extents = token_shape(q_rows_);
    if (data_.one_in(2)) {
      extents.insert(extents.begin(), 3);
      rope.axes = below({pairs}, 3);
    }
    rope.positions = below(extents, positions);
  }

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
