// Masks and biases, a score at a time. p is the key that the query lines up with.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/sequence.h"

namespace foveal::reference {
namespace {

bool bit_of(double word, Int bit) { return (std::uint32_t(std::int32_t(word)) >> bit & 1U) != 0; }

Int bucket_of(Int ahead, Int buckets, const RelativeBias& relative) {
  const Int side = relative.bidirectional ? buckets / 2 : buckets, exact = side / 2;
  const Int base = relative.bidirectional && ahead > 0 ? side : 0;
  const Int distance = relative.bidirectional ? std::abs(ahead) : std::max<Int>(-ahead, 0);
  if (distance < exact) return base + distance;
  constexpr double kMargin = 1e-12;  // for a distance that starts a bucket exactly
  const double share =
      std::log(double(distance) / double(exact)) / std::log(double(relative.max_distance) / double(exact));
  return base + std::min(side - 1, exact + Int(double(side - exact) * share + kMargin));
}

}  // namespace

std::vector<Int> Sequence::candidates(Int head, Int i) const {
  const auto& [indices, rows, keys, counts, slots] = options_.mask.key_list;
  std::vector<Int> all(indices ? 0 : kv_len_);
  std::iota(all.begin(), all.end(), 0);
  if (!indices) return all;

  const auto own = [&](const Tensor& tensor, int axis) {  // the axis has 1, Hkv or H entries
    return tensor.rank < -axis ? 0 : head * tensor.shape[tensor.rank + axis] / heads_of(tensors_.q);
  };
  const Int width = indices.rank > 0 ? indices.shape[indices.rank - 1] : 1;
  const Int count = counts ? Int(load(counts, {0, index_, own(counts, -2), i / rows})) : width;
  const Int end = slots ? batch_of(cache_->k) * tokens_of(cache_->k) : kv_len_;
  for (Int n = 0; n < count; ++n) {
    const Int first = keys * Int(load(indices, {index_, own(indices, -3), i / rows, n}));
    for (Int j = first; first >= 0 && j < std::min(first + keys, end); ++j) all.push_back(j);
  }
  return all;
}

double Sequence::bias(Int head, Int i, Int j) const {
  if (lists_slots()) return 0;
  if (!sees(head, i, j)) return kHidden;
  const Tensor& dense = options_.mask.dense;
  const double added = dense && dense.dtype != DType::kBool ? load(dense, {index_, head, i, j}) : 0;
  if (added == kHidden) return kHidden;
  const Int from = position(aligned(i)), to = key_position(j);
  return added + alibi(head, to - from) + relative_bias(head, from, to);
}

bool Sequence::sees(Int head, Int i, Int j) const {
  const Mask& mask = options_.mask;
  if (j < padding_) return false;
  const Int p = aligned(i), own_query = j - (kv_len_ - q_len_);
  if (mask.tree.words && own_query >= 0) {
    if (!bit_of(load(mask.tree.words, {0, index_, q_start_ + i, own_query / 32}), own_query % 32)) return false;
  } else if (!within_left_bounds(p, j) || !within_right_bounds(p, j) || !in_sparse_pattern(head, p, j)) {
    return false;
  }
  const BlockMap& map = mask.block_map;
  if (map.keep && load(map.keep, {index_, head, i / map.rows, j / map.keys}) == 0) return false;
  if (mask.dense && mask.dense.dtype == DType::kBool && load(mask.dense, {index_, head, i, j}) == 0) return false;
  return in_bit_mask(head, i, j);
}

bool Sequence::within_left_bounds(Int p, Int j) const {
  const Mask& mask = options_.mask;
  if (j - padding_ < mask.sink_tokens) return true;
  if (mask.window.left && p - j > *mask.window.left - mask.sink_tokens) return false;
  return !mask.chunk || (j - padding_) / *mask.chunk >= (p - padding_) / *mask.chunk;
}

bool Sequence::within_right_bounds(Int p, Int j) const {
  const Mask& mask = options_.mask;
  if (j <= p) return true;
  if (mask.prefix_lengths && j - padding_ < entry(mask.prefix_lengths, index_)) return true;
  if (causal_ != Causal::kNone || mask.chunk || mask.block_sparse) return false;
  return !mask.window.right || j - p <= *mask.window.right;
}

bool Sequence::in_sparse_pattern(Int head, Int p, Int j) const {
  if (!options_.mask.block_sparse) return true;
  const auto [block_size, local_blocks, vertical_stride, head_step] = *options_.mask.block_sparse;
  const Int own = std::max<Int>(p - padding_, 0) / block_size, block = (j - padding_) / block_size;
  return own - block < local_blocks || (block + head * head_step + 1) % vertical_stride == 0;
}

bool Sequence::in_bit_mask(Int head, Int i, Int j) const {
  const auto& [words, layout, first_rows] = options_.mask.bit_mask;
  if (!words) return true;
  if (layout != BitMask::Layout::kTensorRtLlm) return bit_of(load(words, {index_, head, i, j / 32}), j % 32);

  const Int r = i + (first_rows ? entry(first_rows, index_) : index_ * ((tokens_of(tensors_.q) + 127) / 128 * 128));
  const Int width = words.shape[1];
  const Int word = 128 * (r / 64 * (width / 2) + j / 64) + 32 * (r % 64 / 16) + 4 * (r % 8) + j % 8 / 2;
  return bit_of(load(words, {0, 0, word / width, word % width}), 4 * (j % 64 / 8) + 2 * (r % 16 / 8) + j % 2);
}

double Sequence::alibi(Int head, Int ahead) const {
  const auto& [slopes, scaled, symmetric] = options_.score.alibi;
  if (!slopes) return 0;
  const double slope = load(slopes, {0, 0, index_, head}) * (scaled ? scale() : 1);
  return slope * double(symmetric ? -std::abs(ahead) : ahead);
}

double Sequence::relative_bias(Int head, Int from, Int to) const {
  const RelativeBias& relative = options_.score.relative_bias;
  if (!relative.table) return 0;
  if (relative.max_distance == 0) return load(relative.table, {0, head, std::max<Int>(from, 0), to});
  return load(relative.table, {0, 0, head, bucket_of(to - from, relative.table.shape[1], relative)});
}

}  // namespace foveal::reference
