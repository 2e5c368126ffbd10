// The contract as plain float64 loops. It uses nothing from src/rules, so that it can catch their faults.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "core/backend.h"
#include "reference/elements.h"

namespace foveal::reference {
namespace {

using Int = std::int64_t;
using Vector = std::vector<double>;

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// Of a tensor that is [batch, token, head, channel], or packed.
Int batch_of(const Tensor& tensor) { return tensor.rank == 4 ? tensor.shape[0] : 1; }
Int tokens_of(const Tensor& tensor) { return tensor.shape[tensor.rank - 3]; }
Int heads_of(const Tensor& tensor) { return tensor.shape[tensor.rank - 2]; }
Int channels_of(const Tensor& tensor) { return tensor.shape[tensor.rank - 1]; }

// The first two indices of such a tensor.
struct Token {
  Int batch, row;
};

Vector load_head(const Tensor& tensor, Token token, Int head) {
  Vector x(channels_of(tensor));
  for (Int c = 0; c < channels_of(tensor); ++c) x[c] = load(tensor, {token.batch, token.row, head, c});
  return x;
}

void store_head(const Tensor& tensor, Token token, Int head, const Vector& x) {
  for (Int c = 0; c < channels_of(tensor); ++c) store(tensor, {token.batch, token.row, head, c}, x[c]);
}

Int entry(const Tensor& indices, Int i) { return Int(load(indices, {0, 0, 0, i})); }

template <class Visit>
void for_each_head(const Tensor& out, const Visit& visit) {
  for (Int batch = 0; batch < batch_of(out); ++batch) {
    for (Int row = 0; row < tokens_of(out); ++row) {
      for (Int head = 0; head < heads_of(out); ++head) visit(Token{batch, row}, head);
    }
  }
}

// A softmax over logits, each with a vector or, like a sink, with none.
class Average {
 public:
  void add(double logit, const Vector* value) {
    if (logit != kHidden) terms_.push_back({logit, value});
  }

  void write(const Tensor& out, const Tensor& lse, Token token, Int head) const {
    double top = kHidden, total = 0;
    for (const Term& term : terms_) top = std::max(top, term.logit);
    for (const Term& term : terms_) total += std::exp(term.logit - top);
    Vector mean(channels_of(out), 0.0);
    for (const Term& term : terms_) {
      if (term.value == nullptr) continue;
      const double weight = std::exp(term.logit - top) / total;
      for (std::size_t c = 0; c < mean.size(); ++c) mean[c] += weight * (*term.value)[c];
    }
    store_head(out, token, head, mean);
    if (lse) store(lse, {0, token.batch, head, token.row}, top + std::log(total));
  }

 private:
  struct Term {
    double logit;
    const Vector* value;
  };
  std::vector<Term> terms_;
};

class Sequence {
 public:
  Sequence(const core::Call& call, Int index)
      : tensors_(call.tensors), cache_(call.cache), options_(call.options), index_(index) {
    const Sequences& sequences = options_.sequences;
    if (sequences.q_offsets) {
      q_start_ = entry(sequences.q_offsets, index);
      q_len_ = entry(sequences.q_offsets, index + 1) - q_start_;
    } else {
      q_len_ = sequences.q_lengths ? entry(sequences.q_lengths, index) : tokens_of(tensors_.q);
    }

    if (cache_ != nullptr) {
      kv_len_ = entry(cache_->lengths, index) + (tensors_.k && !cache_->lengths_include_new ? q_len_ : 0);
      if (cache_->left_padding) padding_ = entry(cache_->left_padding, index);
    } else if (sequences.q_offsets) {
      const Tensor& offsets = sequences.kv_offsets ? sequences.kv_offsets : sequences.q_offsets;
      kv_start_ = entry(offsets, index);
      kv_len_ = entry(offsets, index + 1) - kv_start_;
    } else {
      kv_len_ = tokens_of(tensors_.k);
    }
  }

  // Storing rounds the rotated key to the cache's dtype, and that is the key attended to.
  void append() const {
    for (Int i = 0; i < q_len_; ++i) {
      const Token slot = key_token(kv_len_ - q_len_ + i);
      for (Int head = 0; head < heads_of(tensors_.k); ++head) {
        store_head(cache_->k, slot, head, rotated(load_head(tensors_.k, query_token(i), head), i));
        store_head(cache_->v, slot, head, load_head(tensors_.v, query_token(i), head));
      }
    }
  }

  void attend() const {
    const Tensor& k = cache_ != nullptr ? cache_->k : tensors_.k;
    const Tensor& v = cache_ != nullptr ? cache_->v : tensors_.v;
    const Int group = heads_of(tensors_.q) / heads_of(k);
    for (Int kv_head = 0; kv_head < heads_of(k); ++kv_head) {
      // A key that no query reaches is never loaded, since its page may be gone.
      std::vector<Vector> keys(kv_len_), values(kv_len_);
      for (Int j = 0; j < kv_len_; ++j) {
        if (!any_reaches(j)) continue;
        keys[j] = load_head(k, key_token(j), kv_head);
        values[j] = load_head(v, key_token(j), kv_head);
      }
      for (Int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        for (Int i = 0; i < q_len_; ++i) attend_row(head, i, keys, values);
      }
    }
  }

 private:
  Token query_token(Int i) const { return {index_, q_start_ + i}; }

  Token key_token(Int j) const {
    if (cache_ == nullptr || !cache_->page_table) return {index_, kv_start_ + j};
    const Int page_size = tokens_of(cache_->k);
    return {Int(load(cache_->page_table, {0, 0, index_, j / page_size})), j % page_size};
  }

  Vector rotated(Vector x, Int i) const {
    const Rope& rope = options_.rope;
    if (!rope.table) return x;
    const Int position = std::max<Int>(kv_len_ - q_len_ + i - padding_, 0), pairs = rope.table.shape[1];
    const bool adjacent = rope.style == Rope::Style::kGptj;
    for (Int pair = 0; pair < pairs; ++pair) {
      const double cos = load(rope.table, {0, position, pair, 0}), sin = load(rope.table, {0, position, pair, 1});
      const Int first = adjacent ? 2 * pair : pair, second = first + (adjacent ? 1 : pairs);
      const double a = x[first], b = x[second];
      x[first] = a * cos - b * sin;
      x[second] = b * cos + a * sin;
    }
    return x;
  }

  // Whether padding, causality and the window let query i see key j.
  bool reaches(Int i, Int j) const {
    const Mask& mask = options_.mask;
    const Causal causal = mask.causal.value_or(cache_ != nullptr ? Causal::kBottomRight : Causal::kNone);
    const Int position = causal == Causal::kTopLeft ? i : kv_len_ - q_len_ + i;
    if (j < padding_ || (causal != Causal::kNone && j > position)) return false;
    if (mask.window.left && position - j > *mask.window.left) return false;
    return !mask.window.right || j - position <= *mask.window.right;
  }

  bool any_reaches(Int j) const {
    for (Int i = 0; i < q_len_; ++i) {
      if (reaches(i, j)) return true;
    }
    return false;
  }

  double bias(Int head, Int i, Int j) const {
    const Tensor& mask = options_.mask.dense;
    if (!mask) return 0;
    const double value = load(mask, {index_, head, i, j});
    if (mask.dtype != DType::kBool) return value;
    return value != 0 ? 0 : kHidden;
  }

  void attend_row(Int head, Int i, const std::vector<Vector>& keys, const std::vector<Vector>& values) const {
    const Score& score = options_.score;
    const Vector query = rotated(load_head(tensors_.q, query_token(i), head), i);
    const double scale = score.scale.value_or(1 / std::sqrt(double(query.size())));
    Average average;
    for (Int j = 0; j < kv_len_; ++j) {
      const double added = reaches(i, j) ? bias(head, i, j) : kHidden;
      if (added == kHidden) continue;
      double logit = scale * std::transform_reduce(query.begin(), query.end(), keys[j].begin(), 0.0);
      if (score.softcap > 0) logit = score.softcap * std::tanh(logit / score.softcap);
      average.add(logit + added, &values[j]);
    }
    if (score.sinks) average.add(load(score.sinks, {0, 0, 0, head}), nullptr);
    average.write(tensors_.out, tensors_.lse, query_token(i), head);
  }

  const Tensors& tensors_;
  const KVCache* cache_;
  const Options& options_;
  Int index_;
  Int q_start_ = 0, q_len_ = 0;
  Int kv_start_ = 0, kv_len_ = 0, padding_ = 0;
};

}  // namespace

void attend(const core::Call& call) {
  const Tensors& tensors = call.tensors;
  const Tensor& offsets = call.options.sequences.q_offsets;
  const Int batch = offsets ? offsets.shape[0] - 1 : batch_of(tensors.q);
  if (call.cache != nullptr && tensors.k) {
    for (Int index = 0; index < batch; ++index) Sequence(call, index).append();
  }
  // Rows that no sequence owns stay as the average of nothing.
  for_each_head(tensors.out, [&](Token token, Int head) { Average().write(tensors.out, tensors.lse, token, head); });
  for (Int index = 0; index < batch; ++index) Sequence(call, index).attend();
}

void merge(std::span<const Partial> parts, const Partial& result) {
  std::vector<Vector> values(parts.size());
  for_each_head(result.out, [&](Token token, Int head) {
    Average average;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      values[i] = load_head(parts[i].out, token, head);
      average.add(load(parts[i].lse, {0, token.batch, head, token.row}), &values[i]);
    }
    average.write(result.out, result.lse, token, head);
  });
}

}  // namespace foveal::reference
