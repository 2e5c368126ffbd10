// The sizes and the tokens of a random call, and how it runs.
#include "random_call.h"

namespace foveal::test {

RandomCall::RandomCall(unsigned seed, std::optional<DType> codes, Precision precision, Size size)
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

RandomCall::Arguments RandomCall::arguments() {
  Arguments arguments{tensors_, {}, options_};
  arguments.tensors.out = data_.blank(dtype_, token_shape(q_rows_, {heads_, v_dim_}), scattered_);
  arguments.tensors.lse =
      data_.blank(DType::kFloat32, packed_ ? std::vector{heads_, q_rows_} : std::vector{batch_, heads_, q_rows_});
  if (cached_) arguments.cache = cache_;
  return arguments;
}

RandomCall::Result RandomCall::run(const Context& context) {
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

bool RandomCall::changes_inputs() const {
  const Inputs& in = options_.inputs;
  return options_.rope.table || in.qkv_bias.q || in.qkv_bias.k || in.qkv_bias.v || in.qk_norm.q || in.qk_norm.k ||
         in.logn;
}

// Either heads are small, or there are few keys and queries, so that the reference is quick.
void RandomCall::choose_sizes() {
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

void RandomCall::choose_tiny_sizes() {
  dim_ = data_.pick({1, 2, 7, 8, 16, 16, 32, 64});
  v_dim_ = data_.one_in(2) ? dim_ : data_.pick({1, 8, 16, 32});
  batch_ = 1 + data_.below(4);
  kv_heads_ = 1 + data_.below(2);
  heads_ = kv_heads_ * data_.pick({1, 1, 2, 5});
  max_kv_ = 1 + data_.below(data_.pick({6, 20, 140}));
  max_q_ = 1 + data_.below(data_.pick({1, 4, 36}));
}

void RandomCall::choose_form() {
  cached_ = !data_.one_in(3);
  packed_ = data_.one_in(3);
  scattered_ = data_.one_in(3);
  own_keys_ = cached_ ? data_.one_in(6) : !data_.one_in(3);
}

std::vector<int> RandomCall::random_lengths(Int most) {
  std::vector<int> lengths(batch_);
  for (int& length : lengths) length = data_.pick({int(most), data_.below(most + 1), data_.below(2)});
  return lengths;
}

// Packing leaves rows that no sequence owns at both ends.
RandomCall::Layout RandomCall::choose_layout(Int most, Tensor& offsets, Tensor& lengths) {
  if (!packed_ && data_.one_in(2)) return {std::vector<int>(batch_, int(most)), {}, most};
  Layout layout{random_lengths(most), {data_.below(3)}, most};
  for (const int length : layout.lengths) layout.starts.push_back(layout.starts.back() + length);
  if (packed_) layout.rows = layout.starts.back() + 1;
  (packed_ ? offsets : lengths) = data_.indices(packed_ ? layout.starts : layout.lengths);
  return layout;
}

std::vector<Int> RandomCall::token_shape(Int rows, std::vector<Int> rest) const {
  rest.insert(rest.begin(), rows);
  if (!packed_) rest.insert(rest.begin(), batch_);
  return rest;
}

void RandomCall::choose_queries() {
  queries_ = choose_layout(max_q_, options_.sequences.q_offsets, options_.sequences.q_lengths);
  q_rows_ = queries_.rows;
  tensors_.q = data_.normal(dtype_, token_shape(q_rows_, {heads_, dim_}), scattered_);
}

// Returns how many each sequence has.
std::vector<int> RandomCall::choose_k_and_v(Int most) {
  const Layout keys =
      own_keys_ ? choose_layout(most, options_.sequences.kv_offsets, options_.sequences.kv_lengths) : queries_;
  tensors_.k = data_.normal(dtype_, token_shape(keys.rows, {kv_heads_, dim_}), scattered_);
  if (!latent_) tensors_.v = data_.normal(dtype_, token_shape(keys.rows, {kv_heads_, v_dim_}), scattered_);
  const bool follows_queries = !packed_ && !options_.sequences.kv_lengths && keys.rows == q_rows_;
  std::vector<int> lengths = follows_queries ? queries_.lengths : keys.lengths;
  if (cached_ && options_.sequences.q_lengths && (own_keys_ || options_.mask.causal == Causal::kNone)) {
    options_.sequences.kv_lengths = data_.indices(lengths);
    own_keys_ = true;
  }
  return lengths;
}

void RandomCall::choose_keys() {
  if (!own_keys_) max_kv_ = max_q_;
  choose_k_and_v(max_kv_);
}

}  // namespace foveal::test
