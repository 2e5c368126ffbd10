// Lengths and positions.
#include "reference/sequence.h"

#include <algorithm>

namespace foveal::reference {
namespace {

struct Rows {
  Int start, count;
};

Rows rows_of(const Tensor& tensor, const Tensor& offsets, const Tensor& lengths, Int index) {
  if (offsets) return {entry(offsets, index), entry(offsets, index + 1) - entry(offsets, index)};
  return {0, lengths ? entry(lengths, index) : tokens_of(tensor)};
}

Rows given_keys(const core::Call& call, Rows queries, Int index) {
  const Tensor &q = call.tensors.q, &k = call.tensors.k;
  const Sequences& sequences = call.options.sequences;
  if (!k) return {0, 0};
  const bool follow_queries = sequences.q_offsets || (call.cache != nullptr && tokens_of(k) == tokens_of(q));
  if (follow_queries && !sequences.kv_offsets && !sequences.kv_lengths) return queries;
  return rows_of(k, sequences.kv_offsets, sequences.kv_lengths, index);
}

}  // namespace

Sequence::Sequence(const core::Call& call, Int index)
    : tensors_(call.tensors),
      cache_(call.cache),
      options_(call.options),
      index_(index),
      causal_(options_.mask.causal.value_or(cache_ != nullptr ? Causal::kBottomRight : Causal::kNone)) {
  const Rows queries = rows_of(tensors_.q, options_.sequences.q_offsets, options_.sequences.q_lengths, index);
  const Rows keys = given_keys(call, queries, index);
  q_start_ = queries.start;
  q_len_ = queries.count;
  k_start_ = keys.start;
  kv_len_ = keys.count;
  if (cache_ == nullptr) return;

  first_given_ = entry(cache_->lengths, index) - (cache_->lengths_include_new ? keys.count : 0);
  kv_len_ = first_given_ + keys.count;
  if (cache_->left_padding) padding_ = entry(cache_->left_padding, index);
  if (!shifts() || causal_ == Causal::kTopLeft) return;
  for (Int j = padding_; j < kv_len_ - q_len_; ++j) unranked_ += within_left_bounds(kv_len_ - q_len_, j) ? 0 : 1;
}

Int Sequence::depth(Int i) const {
  const Tensor& depths = options_.mask.tree.depths;
  return depths ? Int(load(depths, {0, 0, index_, q_start_ + i})) : i;
}

Int Sequence::aligned(Int i) const { return (causal_ == Causal::kTopLeft ? 0 : kv_len_ - q_len_) + depth(i); }

Int Sequence::position(Int j) const {
  return j - padding_ - (j - padding_ < options_.mask.sink_tokens ? 0 : unranked_);
}

Int Sequence::key_position(Int j) const {
  const Int own_query = j - (kv_len_ - q_len_);
  return std::max<Int>(position(options_.mask.tree.words && own_query >= 0 ? aligned(own_query) : j), 0);
}

}  // namespace foveal::reference
