// The masks, scores and transforms of a random call.
#include "random_call.h"

namespace foveal::test {

void RandomCall::choose_band() {
  Mask& mask = options_.mask;
  mask.causal = data_.pick({Causal::kNone, Causal::kBottomRight, Causal::kBottomRight, Causal::kTopLeft});
  if (data_.one_in(2)) mask.window.left = data_.below(data_.pick({max_kv_, 1 + max_kv_ / 8}));
  if (mask.causal == Causal::kNone && data_.one_in(2)) mask.window.right = data_.below(40);
  if (sometimes()) mask.chunk = 1 + data_.below(max_kv_);
  if (sometimes()) mask.prefix_lengths = data_.indices(random_lengths(max_kv_ + max_q_));
  if (sometimes()) mask.sink_tokens = std::min<Int>(data_.pick({1, 4, 37, 130}), mask.window.left.value_or(4));
}

// Hides single entries, whole rows, or runs of keys that are long enough to cover tiles.
void RandomCall::choose_mask() {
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

void RandomCall::choose_patterns() {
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
  if (sometimes()) choose_key_list();
}

// Entries repeat, and some lie past a short sequence's end.
void RandomCall::choose_key_list() {
  KeyList& list = options_.mask.key_list;
  list.rows = data_.pick({1, 1, 7, 64});
  list.keys = data_.pick({1, 1, 12, 64});
  const Int keys = cached_ ? max_kv_ : std::min(max_kv_, tensors_.k.shape[tensors_.k.rank - 3]);
  const Int entries = blocks(keys, list.keys), width = data_.below(int(entries) + 2);
  const Int heads = data_.pick<Int>({1, kv_heads_, heads_}), lists = or_broadcast(blocks(max_q_, list.rows), 4);
  list.indices = filled(data_.blank(DType::kInt32, {or_broadcast(batch_), heads, lists, width}, scattered_),
                        [&](const Index&) { return data_.below(int(entries) + 1) - 1; });
  if (data_.one_in(2)) return;
  list.counts = filled(data_.blank(DType::kInt32, {or_broadcast(batch_), or_broadcast(heads), lists}, scattered_),
                       [&](const Index&) { return data_.below(int(width) + 1); });
}

void RandomCall::choose_bits() {
  BitMask& bits = options_.mask.bit_mask;
  if (data_.one_in(2)) {
    bits.words = data_.words({or_broadcast(batch_), or_broadcast(heads_), or_broadcast(max_q_, 4), blocks(max_kv_, 32)},
                             scattered_);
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

void RandomCall::choose_tree() {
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
void RandomCall::choose_score() {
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

void RandomCall::choose_inputs() {
  Inputs& inputs = options_.inputs;
  const auto bias = [&](Int heads, Int channels) {
    return filled(data_.blank(dtype_, {heads, channels}, scattered_), [&](const Index&) { return data_.normal() / 4; });
  };
  if (sometimes()) inputs.qkv_bias.q = bias(heads_, dim_);
  if (sometimes()) inputs.qkv_bias.k = bias(kv_heads_, dim_);
  if (!latent_ && sometimes()) inputs.qkv_bias.v = bias(kv_heads_, v_dim_);
  if (sometimes()) inputs.qk_norm.q = data_.uniform({dim_}, 0.5, 1.25, scattered_);
  if (sometimes()) inputs.qk_norm.k = data_.uniform({dim_}, 0.5, 1.25, scattered_);
  if (sometimes()) inputs.qk_norm.epsilon = 0.25;
  if (sometimes()) inputs.logn = data_.uniform({std::max(max_q_, max_kv_)}, 0.5, 1.25, scattered_);
}

void RandomCall::choose_rope() {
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

}  // namespace foveal::test
