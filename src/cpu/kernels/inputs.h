// Queries, keys and values on their way in: the steps of rules/inputs.h, and the append.
#pragma once

#include "cpu/kernels/blocks.h"
#include "cpu/kernels/math.h"
#include "cpu/task.h"
#include "rules/address.h"
#include "rules/inputs.h"
#include "rules/rope.h"

namespace foveal::cpu::FOVEAL_ISA {

using rules::Kv;
using rules::Problem;
using rules::Sequence;

FOVEAL_INLINE const rules::View& storage_of(const Problem& p, Kv kv) { return kv == Kv::kKey ? p.k : p.v; }
FOVEAL_INLINE int channels_of(const Problem& p, Kv kv) { return kv == Kv::kKey ? p.dim : p.v_dim; }

// The channels of one head.
struct Strided {
  Element element;
  const char* data;
  i64 stride;

  FOVEAL_INLINE static Strided zeros(Element element) {
    return {element, reinterpret_cast<const char*>(&kZeros), rules::bytes_of(element)};
  }

  FOVEAL_INLINE void read(int count, float* to) const { read_row(element, data, stride, count, to); }
};

// The heads of one token of the caller's q, k or v.
struct Token {
  Strided first;
  i64 head_stride;
  int heads;

  FOVEAL_INLINE static Token around(Strided row, int head, const rules::View& tensor, int heads) {
    return {{row.element, row.data - head * tensor.head, row.stride}, tensor.head, heads};
  }
  FOVEAL_INLINE Strided at(int head) const { return {first.element, first.data + head * head_stride, first.stride}; }
};

// One head of one token, in floats. A step that the call does not ask for does nothing.
class Head {
 public:
  Head(const Problem& p, Strided from, int count, Channels& channels) : p_(p), count_(count), x_(channels.at) {
    from.read(count, x_);
  }

  void add_bias(const rules::View& bias, int head) {
    if (!bias.data) return;
    Channels terms;
    read_row(p_.features.element, bias.row(0, 0, head), bias.channel, count_, terms.at);
    for (int i = 0; i < count_; i += kLanes) store(x_ + i, load(x_ + i) + load(terms.at + i));
  }

  // After add_bias.
  void normalise(const rules::View& norm, const rules::View& bias, int head, const Token& token) {
    if (!norm.data) return;
    const float factor = p_.features.across_heads
                             ? rules::norm_factor<Math>(p_, squares_of(token, bias), float(token.heads) * float(count_))
                             : rules::norm_factor<Math>(p_, sum_of_squares(), float(count_));
    Channels weights;
    read_row(Element::kFloat32, norm.row(0, 0, head), norm.channel, count_, weights.at);
    for (int i = 0; i < count_; ++i) x_[i] = x_[i] * factor * weights.at[i];
  }

  // core/values.cpp has checked that the table has these rows.
  void rotate(const Sequence& s, int position, int token) {
    if (p_.features.rope == rules::RopeStyle::kNone) return;
    if (p_.features.cos_and_sin != Element::kNone) return rotate_by_separate_tables(s, position, token);
    const auto turns_of = [&](int pair) {
      return rules::rope_cos_sin(p_.features, p_, s, rules::rope_row(p_.features, p_, s, position, token, pair));
    };
    if (!p_.rope.axes) return rotate_by(turns_of(0));
    Channels cos_sin;
    for (int pair = 0; pair < p_.rope_dim / 2; ++pair)
      store(cos_sin.at + 2 * pair, load<u64>(turns_of(pair) + 2 * pair));
    rotate_by(cos_sin.at);
  }

  void scale(float factor) {
    for (int i = 0; i < count_; ++i) x_[i] *= factor;
  }

  Strided rounded_into(Channels& room, Element element) const {
    write_row(element, x_, 1, count_, reinterpret_cast<char*>(room.at), rules::bytes_of(element));
    return {element, reinterpret_cast<const char*>(room.at), rules::bytes_of(element)};
  }

 private:
  float sum_of_squares() const {
    Floats squares{};
    for (int i = 0; i < count_; i += kLanes) squares = fma(load(x_ + i), load(x_ + i), squares);
    return sum_of_lanes(squares);
  }

  float squares_of(const Token& token, const rules::View& bias) const {
    float sum = 0;
    for (int head = 0; head < token.heads; ++head) {
      Channels channels;
      Head other(p_, token.at(head), count_, channels);
      other.add_bias(bias, head);
      sum += other.sum_of_squares();
    }
    return sum;
  }

  void rotate_by_separate_tables(const Sequence& s, int position, int token) {
    const rules::Features& f = p_.features;
    const int pairs = p_.rope_dim / 2, run = p_.rope.axes ? 1 : pairs;  // the pairs that share a row
    Channels cos, sin, cos_sin;
    for (int first = 0; first < pairs; first += run) {
      const int row = rules::rope_row(f, p_, s, position, token, first);
      read_row(f.cos_and_sin, rules::rope_entry(f, p_.rope_cos, s, row, first), p_.rope_cos.channel, run, cos.at);
      read_row(f.cos_and_sin, rules::rope_entry(f, p_.rope_sin, s, row, first), p_.rope_sin.channel, run, sin.at);
      float* to = cos_sin.at + 2 * first;
      for (int i = 0; i < run; ++i) to[2 * i] = cos.at[i], to[2 * i + 1] = sin.at[i];
    }
    rotate_by(cos_sin.at);
  }

  void rotate_by(const float* cos_sin) {
    float* first = x_ + p_.rope.first_channel;
    if (p_.features.rope == rules::RopeStyle::kNeox) return rotate_pairs<rules::RopeStyle::kNeox>(p_, cos_sin, first);
    rotate_pairs<rules::RopeStyle::kGptj>(p_, cos_sin, first);
  }

  // The style is a constant so that the compiler can vectorise the loop.
  template <rules::RopeStyle kStyle>
  static void rotate_pairs(const Problem& p, const float* __restrict cos_sin, float* __restrict channels) {
    for (int pair = 0; pair < p.rope_dim / 2; ++pair) {
      const auto [first, second] =
          rules::rope_channels(rules::Features::of(rules::InputFeatures{.rope = kStyle}), p, pair);
      rules::rotate<Math>(channels[first], channels[second], cos_sin[2 * pair], cos_sin[2 * pair + 1]);
    }
  }

  const Problem& p_;
  int count_;
  float* x_;
};

inline void transform_query(const Problem& p, const Sequence& s, Query query, Strided given, Head& q) {
  const int position = rules::query_position(p.features, p, s, query.token);
  q.add_bias(p.inputs.q_bias, query.head);
  q.normalise(p.inputs.q_norm, p.inputs.q_bias, query.head, Token::around(given, query.head, p.q, p.heads));
  q.rotate(s, position, query.token);
  if (p.features.logn) q.scale(rules::logn_factor(p, position));
}

// A query is left unrounded, since most products take floats.
inline void read_query(const Problem& p, const Sequence& s, Query query, Channels& to) {
  const char* row = p.q.row(s.index, s.q_start + query.token, query.head);
  const Strided given{p.features.given_element(), row, p.q.channel};
  Head q(p, given, p.dim, to);
  if (p.features.transforms()) transform_query(p, s, query, given, q);
}

// Kernels use 8-bit codes as they are, so a query's products with the keys must be multiplied by this.
FOVEAL_INLINE float product_scale(const Problem& p, const Sequence& s, int head) {
  const float key_scale = p.scales.k.data ? rules::scale_of(p.scales.k, s.index, head / p.group) : 1;
  return p.scales.q.data ? rules::query_scale(p, s.index, head, head / p.group) * key_scale : key_scale;
}

// Whether a cache would store something other than the caller's k, or v.
FOVEAL_INLINE bool changes_when_stored(const Problem& p, Kv kv) {
  if (kv == Kv::kValue) return p.inputs.v_bias.data || p.v_norm.data;
  return p.inputs.k_bias.data || p.inputs.k_norm.data ||
         (p.features.rope != rules::RopeStyle::kNone && !p.features.shift);
}

// What a cache would store for a head of the caller's k or v. If that differs, it is put in `room`.
inline Strided as_stored(const Problem& p, const Sequence& s, Kv kv, Strided given, int head, int position, int token,
                         Channels& room) {
  if (!changes_when_stored(p, kv)) return given;
  Channels channels;
  Head x(p, given, channels_of(p, kv), channels);
  const rules::View& tensor = !p.cache_lengths ? storage_of(p, kv) : kv == Kv::kKey ? p.new_k : p.new_v;
  const Token heads = Token::around(given, head, tensor, p.kv_heads);
  if (kv == Kv::kValue) {
    x.add_bias(p.inputs.v_bias, head);
    x.normalise(p.v_norm, p.inputs.v_bias, head, heads);
  } else {
    x.add_bias(p.inputs.k_bias, head);
    x.normalise(p.inputs.k_norm, p.inputs.k_bias, head, heads);
    if (!p.features.shift) x.rotate(s, position, token);
  }
  return x.rounded_into(room, p.features.element);
}

FOVEAL_INLINE bool has_blocks(const Problem& p) { return rules::CacheFormat::of(p.features).has_blocks(); }

// The same for a token that the call appends: as codes if the cache has 8 bits, and with block scales as the floats
// that are yet to be encoded.
inline Strided new_row(const Problem& p, const Sequence& s, Kv kv, int token, int head, Channels& room) {
  if (p.features.latent) kv = Kv::kKey;
  const rules::View& view = kv == Kv::kKey ? p.new_k : p.new_v;
  const Strided given{p.features.element, view.row(s.index, s.new_start + token, head), view.channel};
  const Strided row = as_stored(p, s, kv, given, head, rules::new_key_position(p.features, p, s, token), token, room);
  if (p.features.stored == Element::kNone) return row;
  Channels channels;
  Head x(p, row, channels_of(p, kv), channels);
  x.scale(rules::storing_factor<Math>(p, head, kv));
  return x.rounded_into(room, has_blocks(p) ? Element::kFloat32 : p.features.stored);
}

inline void append(const Problem& p, const Sequence& s, Range tokens) {
  const auto write = [&](Kv kv, int token) {
    const rules::Slot slot = rules::new_slot_of(p.features, p, s, token, kv);
    for (int head = 0; head < p.kv_heads; ++head) {
      Channels room;
      const Strided row = new_row(p, s, kv, token, head, room);
      if (has_blocks(p)) {
        write_blocks(p.features.stored, room.at, channels_of(p, kv), rules::BlockRow::of(p, slot, head, kv));
        continue;
      }
      copy_elements(row.element, rules::stored_row(p.features, p, slot, head, kv), storage_of(p, kv).channel, row.data,
                    row.stride, channels_of(p, kv));
    }
  };
  for (int token = tokens.begin; token < tokens.end; ++token) {
    if (!rules::is_stored(p.features, p, s, token)) continue;
    write(Kv::kKey, token);
    if (!p.features.latent) write(Kv::kValue, token);
  }
}

}  // namespace foveal::cpu::FOVEAL_ISA
