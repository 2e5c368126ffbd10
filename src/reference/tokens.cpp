// Queries, keys and values: where they are stored, and what happens to them before the scores.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/sequence.h"

namespace foveal::reference {
namespace {

Vector biased(Vector x, const Tensor& bias, Int head) {
  if (!bias) return x;
  for (Int c = 0; c < std::ssize(x); ++c) x[c] += load(bias, {0, 0, head, c});
  return x;
}

Vector rounded(Vector x, DType dtype) {
  double memory = 0;
  const Tensor element = contiguous(&memory, dtype, {1});
  for (double& value : x) {
    store(element, {}, value);
    value = load(element, {});
  }
  return x;
}

// What a cache rounds for a head of the dtype `given`. The contract takes this one product in float32.
Vector unscaled(Vector x, DType given, DType stored, double scale) {
  if (stored == given) return x;
  for (double& value : x) value = float(value) * (1 / float(scale));
  return x;
}

}  // namespace

void write_cache(const Tensor& k, const Tensor& v, const KVCache& cache, const Tensor& slots) {
  const auto write = [&](const Tensor& given, Kv kv, const Tensor& scales) {
    const Tensor& pool = cache.k;
    for (Int token = 0; token < tokens_of(given); ++token) {
      const double slot = load(slots, {0, 0, 0, token});
      for (Int head = 0; slot >= 0 && head < heads_of(pool); ++head) {
        Pool(cache, kv).store(
            {Int(slot) / tokens_of(pool), Int(slot) % tokens_of(pool)}, head,
            unscaled(load_head(given, {0, token}, head), given.dtype, pool.dtype, scale_of(scales, 0, head)));
      }
    }
  };
  write(k, Kv::kKey, cache.k_scale);
  if (v) write(v, Kv::kValue, cache.v_scale);
}

// A cached query has the position of its stored token, however the mask is aligned.
Vector Sequence::query(Int head, Int i) const {
  const Inputs& inputs = options_.inputs;
  const Int at = std::max<Int>(position(cache_ != nullptr ? kv_len_ - q_len_ + depth(i) : aligned(i)), 0);
  const Operand q{tensors_.q, options_.quantization.qkv_scales.q, inputs.qkv_bias.q, inputs.qk_norm.q};
  Vector x = rotated(normalised(q, q_start_ + i, head), at, i);
  if (inputs.logn) {
    for (double& value : x) value *= load(inputs.logn, {0, 0, 0, at});
  }
  return x;
}

Vector Sequence::key(Int kv_head, Int j) const {
  if (cache_ == nullptr) return given_key(kv_head, j);
  const Vector x = stored(Kv::kKey, kv_head, j);
  return shifts() ? rotated(x, key_position(j), 0) : x;
}

Vector Sequence::value(Int kv_head, Int j) const {
  return cache_ == nullptr ? given_value(kv_head, j) : stored(Kv::kValue, kv_head, j);
}

// In order, so that in a ring the newest token stays.
void Sequence::append() const {
  for (Int j = cache_->ring ? std::max(first_given_, padding_) : first_given_; j < kv_len_; ++j) {
    const Slot key = slot(Kv::kKey, index_, j), value = slot(Kv::kValue, index_, j);
    for (Int head = 0; head < heads_of(cache_->k); ++head) {
      key.pool.store(key.token, head, to_store(Kv::kKey, head, j));
      if (tensors_.v) value.pool.store(value.token, head, to_store(Kv::kValue, head, j));
    }
  }
}

Vector Sequence::given(const Tensor& input, const Tensor& scales, Int row, Int head) const {
  const Int heads_per_scale = scales ? heads_of(input) / channels_of(scales) : 1;
  return scaled(load_head(input, {index_, row}, head), scale_of(scales, index_, head / heads_per_scale));
}

Vector Sequence::normalised(const Operand& operand, Int row, Int head) const {
  const auto head_at = [&](Int h) { return biased(given(operand.input, operand.scales, row, h), operand.bias, h); };
  Vector x = head_at(head);
  if (!operand.weights) return x;
  const QKNorm& norm = options_.inputs.qk_norm;
  const Int first = norm.across_heads ? 0 : head, end = norm.across_heads ? heads_of(operand.input) : head + 1;
  double squares = 0;
  for (Int h = first; h < end; ++h) {
    const Vector y = head_at(h);
    squares += std::transform_reduce(y.begin(), y.end(), y.begin(), 0.0);
  }
  const double root = std::sqrt(squares / double((end - first) * std::ssize(x)) + norm.epsilon);
  for (Int c = 0; c < std::ssize(x); ++c) x[c] *= load(operand.weights, {0, 0, head, c}) / root;
  return x;
}

Vector Sequence::given_key(Int kv_head, Int j) const {
  const Inputs& inputs = options_.inputs;
  const Int token = j - first_given_;
  const Operand k{tensors_.k, options_.quantization.qkv_scales.k, inputs.qkv_bias.k, inputs.qk_norm.k};
  const Vector x = normalised(k, k_start_ + token, kv_head);
  return shifts() ? x : rotated(x, key_position(j), token);
}

Vector Sequence::given_value(Int kv_head, Int j) const {
  if (tensors_.v) {
    const Inputs& inputs = options_.inputs;
    const Operand v{tensors_.v, options_.quantization.qkv_scales.v, inputs.qkv_bias.v, inputs.qk_norm.v};
    return normalised(v, k_start_ + j - first_given_, kv_head);
  }
  Vector latent = given_key(kv_head, j);
  latent.resize(Pool(*cache_, Kv::kValue).channels());
  return latent;
}

// `token` counts the call's rows of this sequence.
Vector Sequence::rotated(Vector x, Int position, Int token) const {
  const Rope& rope = options_.rope;
  if (!rope.table && !rope.cos) return x;
  const Int pairs = rope.cos ? channels_of(rope.cos) : rope.table.shape[rope.table.rank - 2];
  const bool adjacent = rope.style == Rope::Style::kGptj;
  for (Int pair = 0; pair < pairs; ++pair) {
    Int row = position;
    if (rope.positions) {
      const Int axis = rope.axes ? entry(rope.axes, pair) : 0, at = q_start_ + token;
      row =
          Int(load(rope.positions, options_.sequences.q_offsets ? Index{0, 0, axis, at} : Index{0, axis, index_, at}));
    }
    if (rope.position_offsets) row += entry(rope.position_offsets, index_);
    const double cos = rope.cos ? load(rope.cos, {0, index_, row, pair}) : load(rope.table, {index_, row, pair, 0});
    const double sin = rope.sin ? load(rope.sin, {0, index_, row, pair}) : load(rope.table, {index_, row, pair, 1});
    const Int first = rope.first_channel + (adjacent ? 2 * pair : pair), second = first + (adjacent ? 1 : pairs);
    const double a = x[first], b = x[second];
    x[first] = a * cos - b * sin;
    x[second] = b * cos + a * sin;
  }
  return x;
}

Vector Sequence::stored(Kv kv, Int kv_head, Int j) const {
  const Int page_size = tokens_of(cache_->k);
  const Vector x =
      lists_slots() ? Pool(*cache_, kv).load({j / page_size, j % page_size}, kv_head) : codes(kv, kv_head, j);
  return scaled(x, stored_scale(kv, kv_head));
}

double Sequence::stored_scale(Kv kv, Int kv_head) const {
  const bool latent = cache_->v.data == cache_->k.data && !cache_->v_page_table;
  return scale_of(kv == Kv::kKey || (latent && !cache_->v_scale) ? cache_->k_scale : cache_->v_scale, 0, kv_head);
}

// What the cache holds for a key, or will hold.
Vector Sequence::codes(Kv kv, Int kv_head, Int j) const {
  if (j < first_given_) {
    const auto [pool, token] = slot(kv, holder(j), j);
    return pool.load(token, kv_head);
  }
  return Pool(*cache_, kv).as_stored(to_store(kv, kv_head, j));
}

Vector Sequence::to_store(Kv kv, Int kv_head, Int j) const {
  const Vector x = rounded(kv == Kv::kKey ? given_key(kv_head, j) : given_value(kv_head, j), tensors_.q.dtype);
  return unscaled(x, tensors_.q.dtype, cache_->k.dtype, stored_scale(kv, kv_head));
}

// The index of key j's slot among the sequence's slots.
Int Sequence::place(Int j) const {
  const std::optional<Ring>& ring = cache_->ring;
  if (!ring) return j;
  const Int sinks = options_.mask.sink_tokens, start = ring->start.value_or(sinks);
  const Int capacity = tokens_of(cache_->k) * (cache_->page_table ? cache_->page_table.shape[1] : 1);
  return j - padding_ < sinks ? j - padding_ : start + (j - padding_ - sinks) % ring->size.value_or(capacity - start);
}

// The sequence in whose slots a stored token lies.
Int Sequence::holder(Int j) const {
  const auto& [indirection, prompt_lengths] = cache_->beams;
  const Int width = indirection ? indirection.shape[1] : 1, request = index_ / width;
  if (width == 1 || (prompt_lengths && j - padding_ < entry(prompt_lengths, index_))) return request * width;
  return request * width + Int(load(indirection, {0, request, index_ % width, place(j)}));
}

Sequence::Slot Sequence::slot(Kv kv, Int sequence, Int j) const {
  const KVCache& cache = *cache_;
  const Tensor& table = kv == Kv::kKey || !cache.v_page_table ? cache.page_table : cache.v_page_table;
  if (!table) return {Pool(cache, kv), {sequence, place(j)}};
  const Int page = Int(load(table, {0, 0, sequence, place(j) / tokens_of(cache.k)}));
  return {Pool(cache, kv, page < 0), {page & 0x7FFFFFFF, place(j) % tokens_of(cache.k)}};
}

}  // namespace foveal::reference
