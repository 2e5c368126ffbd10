// One sequence of a call, as docs/contract.md defines it. i is a query and j a key, counted from the sequence's start.
#pragma once

#include <cmath>
#include <limits>

#include "core/backend.h"
#include "reference/pool.h"

namespace foveal::reference {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

class Sequence {
 public:
  Sequence(const core::Call& call, Int index);

  Int q_len() const { return q_len_; }
  Int kv_len() const { return kv_len_; }
  double scale() const { return options_.score.scale.value_or(1 / std::sqrt(double(channels_of(tensors_.q)))); }
  Token query_token(Int i) const { return {index_, q_start_ + i}; }

  // scores.cpp. What is added to the capped score; kHidden if the query does not see the key.
  double bias(Int head, Int i, Int j) const;

  // scores.cpp. The keys that the query may see, each as often as it counts. With listed slots, j is a slot.
  std::vector<Int> candidates(Int head, Int i) const;

  // tokens.cpp. Each is ready for the scores. New keys and values are as the cache will hold them, appended or not.
  Vector query(Int head, Int i) const;
  Vector key(Int kv_head, Int j) const;
  Vector value(Int kv_head, Int j) const;
  void append() const;

 private:
  // sequence.cpp
  Int depth(Int i) const;
  Int aligned(Int i) const;  // the key that query i lines up with
  Int position(Int j) const;
  Int key_position(Int j) const;

  // scores.cpp
  bool sees(Int head, Int i, Int j) const;
  bool within_left_bounds(Int p, Int j) const;
  bool within_right_bounds(Int p, Int j) const;
  bool in_sparse_pattern(Int head, Int p, Int j) const;
  bool in_bit_mask(Int head, Int i, Int j) const;
  double alibi(Int head, Int ahead) const;
  double relative_bias(Int head, Int from, Int to) const;  // the positions of the query and the key

  // tokens.cpp
  struct Slot {
    Pool pool;
    Token token;
  };
  struct Operand {
    const Tensor &input, &scales, &bias, &weights;
  };
  Int place(Int j) const;
  Int holder(Int j) const;
  Slot slot(Kv kv, Int sequence, Int j) const;
  Vector stored(Kv kv, Int kv_head, Int j) const;
  double stored_scale(Kv kv, Int kv_head) const;
  Vector codes(Kv kv, Int kv_head, Int j) const;
  Vector to_store(Kv kv, Int kv_head, Int j) const;
  Vector given_key(Int kv_head, Int j) const;
  Vector given_value(Int kv_head, Int j) const;
  Vector given(const Tensor& input, const Tensor& scales, Int row, Int head) const;
  Vector normalised(const Operand& operand, Int row, Int head) const;  // after its bias
  Vector rotated(Vector x, Int position, Int token) const;
  bool lists_slots() const { return options_.mask.key_list.slots; }
  bool shifts() const { return cache_ != nullptr && cache_->position_shift; }

  const Tensors& tensors_;
  const KVCache* cache_;
  const Options& options_;
  Int index_;
  Causal causal_;
  Int q_start_ = 0, q_len_ = 0;
  Int kv_len_ = 0, padding_ = 0;
  Int k_start_ = 0, first_given_ = 0;  // the keys from first_given_ on are the rows of the call's k from k_start_ on
  Int unranked_ = 0;                   // under a position shift, the keys that are too old for every query
};

}  // namespace foveal::reference
