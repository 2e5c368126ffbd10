// Masks, scores, and what happens to the inputs before the scores.
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "core/errors.h"
#include "core/validate/validator.h"

namespace foveal::core {
namespace {

constexpr DTypes kMaskTypes{DType::kBool, DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
constexpr double kLargest = std::numeric_limits<float>::max(), kSmallest = std::numeric_limits<float>::min();

}  // namespace

void Validator::check_mask() const {
  const Mask& mask = options_.mask;
  if (mask.causal) check_enumerator("causal", *mask.causal, Causal::kTopLeft, "kNone, kBottomRight or kTopLeft");
  check_optional_bound("window.left", mask.window.left);
  check_optional_bound("window.right", mask.window.right);
  check_optional_bound("chunk", mask.chunk, 1);
  if (mask.window.left && mask.sink_tokens > *mask.window.left) {
    refuse("sink_tokens is ", mask.sink_tokens, "; it must be at most ", *mask.window.left,
           ", which is window.left, since sink tokens count toward the window");
  }
  if (mask.dense) {
    checks_.check_broadcast("mask", mask.dense, kMaskTypes,
                            std::array{batch(), heads(), mask_rows("Sq"), mask_keys("Sk")});
  }
  check_blocks();
  check_bits();
  check_tree();
  check_key_list();
}

void Validator::check_blocks() const {
  if (const std::optional<BlockSparse>& sparse = options_.mask.block_sparse) {
    check_range("block_sparse.block_size", sparse->block_size, 1, kMaxCount);
    check_range("block_sparse.local_blocks", sparse->local_blocks, 0, kMaxCount);
    // Kernels multiply a head by a step that is less than the stride.
    check_range("block_sparse.vertical_stride", sparse->vertical_stride, 1, kMaxCount / max<i64>(sizes_.heads, 1));
    check_range("block_sparse.head_step", sparse->head_step, 0, kMaxCount);
  }
  if (const BlockMap& map = options_.mask.block_map; map.keep) {
    check_range("block_map.rows", map.rows, 1, kMaxCount);
    check_range("block_map.keys", map.keys, 1, kMaxCount);
    const std::array shape{batch(), heads(), mask_rows("ceil(Sq / rows)", map.rows),
                           mask_keys("ceil(Sk / keys)", map.keys)};
    checks_.check_broadcast("block_map.keep", map.keep, {DType::kBool}, shape);
  }
}

void Validator::check_bits() const {
  const auto& [words, layout, first_rows] = options_.mask.bit_mask;
  check_companion("bit_mask.first_rows", first_rows, "bit_mask.words", words);
  check_enumerator("bit_mask.layout", layout, BitMask::Layout::kTensorRtLlm, "kRows or kTensorRtLlm");
  if (!words) return;
  if (layout != BitMask::Layout::kTensorRtLlm) {
    if (first_rows) refuse("bit_mask.first_rows is given with the layout of rows; only TensorRT-LLM's layout takes it");
    checks_.check_broadcast("bit_mask.words", words, kIndexTypes,
                            std::array{batch(), heads(), mask_rows("Sq"), Axis{"ceil(Sk / 32)"}});
    return;
  }

  checks_.check("bit_mask.words", words, kIndexTypes, {{"padded rows"}, {"8 ceil(Sk / 256)"}});
  check_count("bit_mask.words", words.shape[0], "rows", 0, std::numeric_limits<int>::max());
  check_count("bit_mask.words", words.shape[1], "words per row", 0, kMaxTokens / 32);
  if (words.shape[0] % 128 != 0 || words.shape[1] % 8 != 0) {
    refuse("bit_mask.words has shape ", shape_of(words),
           "; in TensorRT-LLM's layout they must be multiples of [128, 8]");
  }
  check_contiguous("bit_mask.words", words);
  if (first_rows) return;
  if (packed_) refuse("bit_mask.first_rows is missing; with q_offsets, TensorRT-LLM's layout needs it");
  const std::int64_t padded = round_up<std::int64_t>(sizes_.q_rows, 128);
  if (words.shape[0] < sizes_.batch * padded) {
    refuse("bit_mask.words has ", words.shape[0], " rows; it must have ", padded, " for each of the ", sizes_.batch,
           " sequences");
  }
}

void Validator::check_tree() const {
  const auto& [words, depths] = options_.mask.tree;
  check_companion("tree.depths", depths, "tree.words", words);
  if (!words) return;
  check_batched("tree.words", words, kIndexTypes, {batch_or_one(), rows(), {"ceil(Sq / 32)"}});
  if (options_.mask.causal == Causal::kTopLeft) {
    refuse("tree is given with top-left causal; a tree's tokens are the last keys, so use bottom-right or none");
  }
  if (sizes_.own_new_len) {
    refuse("tree is given with new keys of their own length; a tree's tokens are both the queries and the new keys, ",
           "so give k the rows of q, and no kv_offsets or kv_lengths");
  }
}

// A given mask or bias that treats keys by their positions, other than `causal` and a dense mask. Null if there is
// none.
const char* Validator::option_by_position() const {
  const Mask& mask = options_.mask;
  const std::pair<const char*, bool> options[] = {
      {"window", mask.window.left || mask.window.right}, {"chunk", mask.chunk.has_value()},
      {"prefix_lengths", bool(mask.prefix_lengths)},     {"sink_tokens", mask.sink_tokens != 0},
      {"block_sparse", mask.block_sparse.has_value()},   {"block_map", bool(mask.block_map.keep)},
      {"bit_mask", bool(mask.bit_mask.words)},           {"tree", bool(mask.tree.words)},
      {"alibi", bool(options_.score.alibi.slopes)},      {"relative_bias", bool(options_.score.relative_bias.table)}};
  for (const auto& [name, is_given] : options) {
    if (is_given) return name;
  }
  return nullptr;
}

// Kernels hold the scale, the cap and their quotient in float32.
void Validator::check_score() const {
  const Score& score = options_.score;
  const double scale = std::abs(score.scale.value_or(1));
  if (!(scale <= kLargest)) refuse("scale is ", score.scale.value_or(1), "; it must be finite in float32");
  if (score.softcap != 0) {
    const double least = max(kSmallest, 2 * scale / kLargest);
    if (!(least <= score.softcap && score.softcap <= kLargest)) {
      refuse("softcap is ", score.softcap, "; it must be 0 for none, or positive: from ", least, " to ", kLargest);
    }
  }
  if (const Tensor& slopes = score.alibi.slopes; slopes.rank == 2) {
    checks_.check("alibi.slopes", slopes, kWideFloats, {batch_or_one(), heads()});
  } else {
    check_if_given("alibi.slopes", slopes, kWideFloats, {heads()});
  }
  check_relative_bias();
}

void Validator::check_relative_bias() const {
  const auto& [table, max_distance, bidirectional] = options_.score.relative_bias;
  if (!table) return;
  if (max_distance == 0) {
    if (bidirectional) refuse("relative_bias.bidirectional is set, but only buckets have sides; give a max_distance");
    if (table.rank == 2) {
      refuse("relative_bias.table has shape ", shape_of(table),
             "; it must be [H, query positions, key positions], or else hold buckets and come with a max_distance");
    }
    checks_.check("relative_bias.table", table, kFloats, {heads(), {"query positions"}, {"key positions"}});
    check_count("relative_bias.table", table.shape[1], "query positions", 1, kMaxCount);
    check_count("relative_bias.table", table.shape[2], "key positions", 1, kMaxCount);
    return;
  }
  checks_.check("relative_bias.table", table, kFloats, {heads(), {"buckets"}});
  const std::int64_t sides = bidirectional ? 2 : 1, exact_distances = table.shape[1] / sides / 2;
  check_count("relative_bias.table", table.shape[1], "buckets", 2 * sides, kMaxCount);
  check_range("relative_bias.max_distance", max_distance, exact_distances + 1, kMaxCount);
}

void Validator::check_inputs() const {
  const Inputs& inputs = options_.inputs;
  if (inputs.qkv_bias.v && sizes_.latent) {
    refuse("qkv_bias.v is given, but cache.v is a view of cache.k; put the bias in the first channels of qkv_bias.k");
  }
  const QKNorm& norm = inputs.qk_norm;
  const auto check_weights = [&](const char* name, const Tensor& weights, Axis own_heads, Axis channels) {
    const std::array shape{own_heads, channels};
    if (weights) checks_.check(name, weights, kWideFloats, std::span(shape).last(norm.across_heads ? 2 : 1));
  };
  check_weights("qk_norm.q", norm.q, heads(), dim());
  check_weights("qk_norm.k", norm.k, kv_heads(), dim());
  check_weights("qk_norm.v", norm.v, kv_heads(), v_dim());
  if (norm.v && sizes_.latent)
    refuse("qk_norm.v is given, but cache.v is a view of cache.k; normalise k before the call");
  if (!(0 <= inputs.qk_norm.epsilon && inputs.qk_norm.epsilon <= kLargest)) {
    refuse("qk_norm.epsilon is ", inputs.qk_norm.epsilon, "; it must be at least 0, and finite in float32");
  }
  check_count("logn", size_of(inputs.logn, -1), "positions", 1, kMaxCount);
}

void Validator::check_rope() const {
  const Rope& rope = options_.rope;
  if (rope.table && rope.cos)
    refuse("rope.table is given with rope.cos; pass the table, or else rope.cos and rope.sin");
  check_companion("rope.cos", rope.cos, "rope.sin", rope.sin);
  check_companion("rope.sin", rope.sin, "rope.cos", rope.cos);
  const Tensor& table = rope.cos ? rope.cos : rope.table;
  check_companion("positions", rope.positions, "rope.table", table);
  check_companion("position_offsets", rope.position_offsets, "rope.table", table);
  check_companion("rope.axes", rope.axes, "positions", rope.positions);
  check_enumerator("rope.style", rope.style, Rope::Style::kGptj, "kNeox or kGptj");
  if (!table) return;

  const char* name = rope.cos ? "rope.cos" : "rope.table";
  if (rope.cos) {
    check_cos_and_sin();
  } else {
    const std::array shape{batch_or_one(), Axis{"positions"}, Axis{"R / 2"}, Axis{"(cos, sin)", 2}};
    checks_.check(name, table, kWideFloats, std::span(shape).last(table.rank == 4 ? 4 : 3));
  }
  const int pair_axis = rope.cos ? -1 : -2;
  check_count(name, size_of(table, pair_axis - 1), "positions", 1, kMaxCount);
  const std::int64_t pairs = size_of(table, pair_axis);
  if (pairs < 1 || pairs > sizes_.dim / 2) {
    refuse(name, " has shape ", shape_of(table), "; it must rotate at least one pair, and at most the ", sizes_.dim,
           " channels of a head");
  }
  if (rope.table) check_contiguous(name, table, /*last_axes=*/3);
  check_range("rope.first_channel", rope.first_channel, 0, sizes_.dim - 2 * pairs);
  if (sizes_.latent && cache_->position_shift && rope.first_channel < sizes_.v_dim) {
    refuse("rope.first_channel is ", rope.first_channel,
           "; with position_shift and a latent cache it must be at least ", sizes_.v_dim, ", so that no value turns");
  }
  check_if_given("rope.axes", rope.axes, kIndexTypes, {{"R / 2", pairs}});
  if (rope.positions) check_positions();
}

void Validator::check_cos_and_sin() const {
  const Tensor &cos = options_.rope.cos, &sin = options_.rope.sin;
  const std::size_t rank = cos.rank == 3 ? 3 : 2;
  const std::array shape{batch_or_one(), Axis{"positions"}, Axis{"R / 2"}};
  checks_.check("rope.cos", cos, kWideFloats | like_q(), std::span(shape).last(rank));
  const std::array same{Axis{"B", size_of(cos, -3)}, Axis{"positions", size_of(cos, -2)},
                        Axis{"R / 2", size_of(cos, -1)}};
  checks_.check("rope.sin", sin, {cos.dtype}, std::span(same).last(rank));
}

void Validator::check_positions() const {
  const Rope& rope = options_.rope;
  if (!rope.axes) {
    check_batched("positions", rope.positions, kIndexTypes, {batch_or_one(), rows()});
  } else {
    const std::array batched{Axis{"A"}, batch_or_one(), rows()};
    const std::array packed{Axis{"A"}, rows()};
    checks_.check("positions", rope.positions, kIndexTypes, packed_ ? std::span<const Axis>(packed) : batched);
    check_count("positions", rope.positions.shape[0], "axes", 1, kMaxCount);
  }
  const bool other_rows = !packed_ && tensors_.k && size_of(tensors_.k, kTokenAxis) != sizes_.q_rows;
  if (other_rows || options_.sequences.kv_offsets) {
    refuse("positions is given for the rows of q, but k has other rows; give it the same, and no kv_offsets");
  }
  if (cache_ != nullptr && cache_->position_shift) {
    refuse("positions is given with position_shift, which makes a key's rank its position; pass only one of them");
  }
}

}  // namespace foveal::core
