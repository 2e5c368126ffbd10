#include "reference/pool.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace foveal::reference {
namespace {

constexpr Int kNvfp4Block = 16, kMostChannels = 576, kTailChannels = 64;

// NaN if any is.
double largest_of(const Vector& x, Int first, Int count) {
  double largest = 0;
  for (const double value : std::span(x).subspan(first, count)) {
    if (std::isnan(value) || std::abs(value) > largest) largest = std::abs(value);
  }
  return largest;
}

Index at(Int i) { return {0, 0, 0, i}; }

}  // namespace

struct Pool::Record {
  Tensor codes, scales, tail;

  Int coded() const { return channels_of(codes); }
  Int block() const { return coded() / channels_of(scales); }

  double scale(Int index) const {
    const double stored = reference::load(scales, at(index));
    if (scales.dtype == DType::kFloat32) return stored;
    return stored == 255 ? std::nan("") : std::ldexp(1, int(stored) - 127);
  }

  void set_scale(Int index, double largest) const {
    int exponent = -13;
    while (exponent < 120 && !(largest <= std::ldexp(448, exponent))) ++exponent;
    reference::store(scales, at(index), scales.dtype == DType::kFloat32 ? std::ldexp(1, exponent) : exponent + 127);
  }
};

Pool::Pool(const KVCache& cache, Kv kv, bool second)
    : pool_(kv == Kv::kKey ? (second ? cache.second_k : cache.k) : (second ? cache.second_v : cache.v)),
      block_scales_(kv == Kv::kValue && cache.v_block_scales ? cache.v_block_scales : cache.k_block_scales),
      record_bytes_(channels_of(cache.k) > kMostChannels ? channels_of(cache.k) : 0) {}

Int Pool::channels() const {
  if (is_nvfp4()) return 2 * channels_of(pool_);
  return channels_of(pool_) <= kMostChannels ? channels_of(pool_) : record_bytes_ == 656 ? 576 : 512;
}

Pool::Record Pool::record_of(Token token) const {
  const char* page = static_cast<const char*>(pool_.data) + token.batch * pool_.strides[0];
  if (record_bytes_ == 656) {
    const char* row = page + token.row * pool_.strides[1];
    return {contiguous(row, DType::kFloat8E4M3, {512}), contiguous(row + 512, DType::kFloat32, {4}),
            contiguous(row + 528, DType::kBFloat16, {kTailChannels})};
  }
  const char *row = page + token.row * 576, *scales = page + tokens_of(pool_) * 576 + token.row * 8;
  return {contiguous(row, DType::kFloat8E4M3, {448}), contiguous(scales, DType::kUInt8, {7}),
          contiguous(row + 448, DType::kBFloat16, {kTailChannels})};
}

Vector Pool::load(Token token, Int head) const {
  if (!is_nvfp4() && record_bytes_ == 0) return load_head(pool_, token, head);
  Vector x(channels());
  if (is_nvfp4()) {
    for (Int c = 0; c < channels(); ++c) {
      x[c] = load_pair(pool_, {token.batch, token.row, head, c / 2})[c % 2] *
             reference::load(block_scales_, {token.batch, token.row, head, c / kNvfp4Block});
    }
    return x;
  }
  const Record record = record_of(token);
  for (Int c = 0; c < channels(); ++c) {
    x[c] = c < record.coded() ? reference::load(record.codes, at(c)) * record.scale(c / record.block())
                              : reference::load(record.tail, at(c - record.coded()));
  }
  return x;
}

void Pool::store(Token token, Int head, const Vector& x) const {
  if (!is_nvfp4() && record_bytes_ == 0) return store_head(pool_, token, head, x);
  if (is_nvfp4()) {
    for (Int c = 0; c < std::ssize(x); c += 2) {
      const Index block{token.batch, token.row, head, c / kNvfp4Block};
      if (c % kNvfp4Block == 0)
        reference::store(block_scales_, block, float(largest_of(x, c, kNvfp4Block)) * (1 / 6.0F));
      const double scale = reference::load(block_scales_, block);
      const auto relative = [&](double value) { return scale > 0 ? value / scale : 0; };
      store_pair(pool_, {token.batch, token.row, head, c / 2}, relative(x[c]), relative(x[c + 1]));
    }
    return;
  }
  const Record record = record_of(token);
  for (Int c = 0; c < record.coded(); ++c) {
    if (c % record.block() == 0) record.set_scale(c / record.block(), largest_of(x, c, record.block()));
    reference::store(record.codes, at(c), x[c] / record.scale(c / record.block()));
  }
  for (Int c = record.coded(); c < std::ssize(x); ++c) reference::store(record.tail, at(c - record.coded()), x[c]);
}

Vector Pool::as_stored(const Vector& x) const {
  Vector memory(kMostChannels), scales(kMostChannels / kNvfp4Block);
  Pool one_token = *this;
  one_token.pool_ = contiguous(memory.data(), pool_.dtype, {1, 1, 1, channels_of(pool_)});
  one_token.block_scales_ = contiguous(scales.data(), DType::kFloat8E4M3, {1, 1, 1, std::ssize(scales)});
  one_token.store({0, 0}, 0, x);
  return one_token.load({0, 0}, 0);
}

}  // namespace foveal::reference
