// The CPU backend against the reference, in every instruction set that this machine has.
#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "cpu/machine.h"
#include "foveal/foveal.h"
#include "reference/elements.h"

namespace foveal {
namespace {

using Int = std::int64_t;
using reference::Index;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN(), kInf = std::numeric_limits<double>::infinity();
constexpr Context kReference{.backend = Backend::kReference};
constexpr DType kDTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

template <class Visit>
void for_each(const Tensor& tensor, Visit visit) {
  Index size{1, 1, 1, 1}, i{};
  std::copy_n(tensor.shape.begin(), tensor.rank, size.end() - tensor.rank);
  for (i[0] = 0; i[0] < size[0]; ++i[0]) {
    for (i[1] = 0; i[1] < size[1]; ++i[1]) {
      for (i[2] = 0; i[2] < size[2]; ++i[2]) {
        for (i[3] = 0; i[3] < size[3]; ++i[3]) visit(i);
      }
    }
  }
}

template <class Value>
Tensor filled(const Tensor& tensor, Value value) {
  for_each(tensor, [&](const Index& i) { reference::store(tensor, i, value(i)); });
  return tensor;
}

std::vector<double> values_of(const Tensor& tensor) {
  std::vector<double> values;
  for_each(tensor, [&](const Index& i) { values.push_back(reference::load(tensor, i)); });
  return values;
}

bool same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

// Owns tensors and draws their contents.
class Data {
 public:
  explicit Data(unsigned seed) : random_(seed) {}

  int below(Int limit) { return int(random_() % limit); }
  bool one_in(int n) { return below(n) == 0; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  double normal() { return normal_(random_); }

  // All NaN, in an allocation with no slack, so that a sanitizer sees any stray access. A scattered tensor has its
  // axes in any order, and perhaps gaps.
  Tensor blank(DType dtype, const std::vector<Int>& shape, bool scattered = false) {
    Tensor tensor{.dtype = dtype, .rank = int(shape.size())};
    std::vector<int> axes(shape.size());
    std::iota(axes.rbegin(), axes.rend(), 0);
    if (scattered) std::shuffle(axes.begin(), axes.end(), random_);
    Int size = 1;
    for (const int axis : axes) {
      tensor.shape[axis] = shape[axis];
      tensor.strides[axis] = size += scattered ? below(2) : 0;
      size *= shape[axis];
    }
    const int bytes = dtype == DType::kBool ? 1 : dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? 2 : 4;
    tensor.data = memory_.emplace_back(size * bytes, char(0xFF)).data();
    return tensor;
  }

  Tensor normal(DType dtype, const std::vector<Int>& shape, bool scattered = false) {
    return filled(blank(dtype, shape, scattered), [&](const Index&) { return normal(); });
  }

  Tensor indices(const std::vector<int>& values) {
    return filled(blank(DType::kInt32, {Int(values.size())}), [&](const Index& i) { return values[i[3]]; });
  }

  Tensor copy(const Tensor& tensor, bool scattered = false) {
    return filled(blank(tensor.dtype, {tensor.shape.begin(), tensor.shape.begin() + tensor.rank}, scattered),
                  [&](const Index& i) { return reference::load(tensor, i); });
  }

  std::vector<int> permutation(int size) {
    std::vector<int> order(size);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_);
    return order;
  }

 private:
  std::mt19937 random_;
  std::normal_distribution<double> normal_;
  std::deque<std::vector<char>> memory_;
};

// A call with a random choice of every feature. Whatever it must not use holds NaN.
class RandomCall {
 public:
  struct Result {
    Tensor out, lse, cached_k{}, cached_v{};
  };

  explicit RandomCall(unsigned seed) : data_(seed), dtype_(kDTypes[seed % 3]) {
    choose_sizes();
    choose_band();
    choose_queries();
    cached_ ? choose_cache() : choose_keys();
    if (data_.one_in(2)) choose_mask();
    if (data_.one_in(4)) options_.score.scale = data_.pick({-1.0, 0.0, 2.0}) / std::sqrt(dim_);
    if (data_.one_in(4)) options_.score.softcap = data_.pick({0.5, 50.0});
    if (data_.one_in(4)) options_.score.sinks = data_.normal(DType::kFloat32, {heads_});
  }

  Result run(const Context& context = {}) {
    Tensors tensors = tensors_;
    tensors.out = data_.blank(dtype_, token_shape(q_rows_, heads_, v_dim_), scattered_);
    tensors.lse =
        data_.blank(DType::kFloat32, packed_ ? std::vector{heads_, q_rows_} : std::vector{batch_, heads_, q_rows_});
    if (!cached_) {
      attention(tensors, options_, context);
      return {tensors.out, tensors.lse};
    }
    KVCache cache = cache_;
    cache.k = data_.copy(cache_.k, scattered_);
    cache.v = data_.copy(cache_.v, scattered_);
    cached_attention(tensors, cache, options_, context);
    return {tensors.out, tensors.lse, cache.k, cache.v};
  }

 private:
  // Either heads are small, or there are few keys and queries, so that the reference is quick.
  void choose_sizes() {
    const bool wide = data_.one_in(3);
    dim_ = wide ? data_.pick({64, 80, 128, 131, 576}) : data_.pick({1, 2, 7, 16, 24, 32});
    v_dim_ = data_.one_in(2) ? dim_ : wide ? data_.pick({3, 96, 240, 576}) : data_.pick({1, 5, 16, 48});
    batch_ = 1 + data_.below(3);
    kv_heads_ = 1 + data_.below(wide ? 2 : 3);
    const int group = data_.pick({1, 1, 2, 3, 4, 7, 33});
    heads_ = kv_heads_ * group;
    max_kv_ = 1 + data_.below(wide ? 150 : data_.pick({20, 300, 1200}));
    max_q_ = 1 + data_.below(1 + (wide || max_kv_ > 300 ? data_.pick({0, 8, 70}) : data_.pick({4, 60, 500})) / group);
    cached_ = data_.one_in(2);
    packed_ = data_.one_in(3);
    scattered_ = data_.one_in(3);
  }

  void choose_band() {
    options_.mask.causal = data_.pick({Causal::kNone, Causal::kBottomRight, Causal::kBottomRight, Causal::kTopLeft});
    if (data_.one_in(3)) options_.mask.window.left = data_.below(max_kv_);
    if (options_.mask.causal == Causal::kNone && data_.one_in(2)) options_.mask.window.right = data_.below(40);
  }

  std::vector<int> random_lengths(Int most) {
    std::vector<int> lengths(batch_);
    for (int& length : lengths) length = data_.pick({int(most), data_.below(most + 1), data_.below(2)});
    return lengths;
  }

  // Leaves rows that no sequence owns at both ends. Returns the count of all rows.
  Int pack(const std::vector<int>& lengths, Tensor& offsets) {
    std::vector<int> starts{data_.below(3)};
    for (const int length : lengths) starts.push_back(starts.back() + length);
    offsets = data_.indices(starts);
    return starts.back() + 1;
  }

  std::vector<Int> token_shape(Int rows, Int heads, Int channels) const {
    return packed_ ? std::vector{rows, heads, channels} : std::vector{batch_, rows, heads, channels};
  }

  Tensor tokens(Int rows, Int heads, Int channels) {
    return data_.normal(dtype_, token_shape(rows, heads, channels), scattered_);
  }

  void choose_queries() {
    const bool ragged = packed_ || (cached_ && data_.one_in(2));
    q_lengths_ = ragged ? random_lengths(max_q_) : std::vector<int>(batch_, int(max_q_));
    q_rows_ = packed_ ? pack(q_lengths_, options_.sequences.q_offsets) : max_q_;
    if (ragged && !packed_) options_.sequences.q_lengths = data_.indices(q_lengths_);
    tensors_.q = tokens(q_rows_, heads_, dim_);
  }

  void choose_keys() {
    const Int rows = packed_ ? pack(random_lengths(max_kv_), options_.sequences.kv_offsets) : max_kv_;
    tensors_.k = tokens(rows, kv_heads_, dim_);
    tensors_.v = tokens(rows, kv_heads_, v_dim_);
  }

  void choose_cache() {
    const bool appends = !data_.one_in(4), paged = data_.one_in(2);
    if (appends) {
      tensors_.k = tokens(q_rows_, kv_heads_, dim_);
      tensors_.v = tokens(q_rows_, kv_heads_, v_dim_);
    }
    const std::vector<int> stored = random_lengths(max_kv_);
    const std::vector<int> padding = data_.one_in(3) ? random_lengths(max_kv_ / 2) : std::vector<int>(batch_);
    max_kv_ += max_q_;
    const Int page_size = paged ? data_.pick({1, 3, 16, 200}) : max_kv_, width = (max_kv_ - 1) / page_size + 1;
    cache_ = {.k = data_.blank(dtype_, {batch_ * width, page_size, kv_heads_, dim_}),
              .v = data_.blank(dtype_, {batch_ * width, page_size, kv_heads_, v_dim_}),
              .lengths = data_.indices(stored),
              .left_padding = data_.indices(padding)};
    if (paged) cache_.page_table = data_.blank(DType::kInt32, {batch_, width});  // no page exists yet

    const std::vector<int> pages = data_.permutation(int(batch_ * width));
    for (Int b = 0; b < batch_; ++b) {
      const Int end = stored[b] + (appends ? q_lengths_[b] : 0);
      const Int diagonal = options_.mask.causal == Causal::kTopLeft ? 0 : end - q_lengths_[b];
      const Int begin = std::max<Int>(padding[b], diagonal - options_.mask.window.left.value_or(2 * max_kv_));
      for (Int key = std::min<Int>(begin, stored[b]); key < end; ++key) {
        const Int page = paged ? pages[b * width + key / page_size] : b;
        if (paged) reference::store(cache_.page_table, {0, 0, b, key / page_size}, double(page));
        if (key < stored[b]) store_token(page, key % page_size);
      }
    }
    if (dim_ > 1 && !data_.one_in(3)) choose_rope();
  }

  void store_token(Int page, Int slot) {
    for (const Tensor& tensor : {cache_.k, cache_.v}) {
      for (Int head = 0; head < kv_heads_; ++head) {
        for (Int c = 0; c < tensor.shape[3]; ++c) reference::store(tensor, {page, slot, head, c}, data_.normal());
      }
    }
  }

  void choose_rope() {
    const Int pairs = data_.one_in(2) ? dim_ / 2 : 1 + data_.below(dim_ / 2);
    options_.rope.style = data_.pick({Rope::Style::kNeox, Rope::Style::kGptj});
    options_.rope.table = filled(data_.blank(DType::kFloat32, {max_kv_, pairs, 2}), [](const Index& i) {
      const double angle = double(i[1]) / double(1 + i[2]);
      return i[3] == 0 ? std::cos(angle) : std::sin(angle);
    });
  }

  // Hides single entries, whole rows, or runs of keys that are long enough to cover tiles.
  void choose_mask() {
    const DType dtype = data_.pick({DType::kBool, DType::kBool, DType::kFloat16, DType::kBFloat16, DType::kFloat32});
    const auto or_broadcast = [&](Int size, int odds) { return data_.one_in(odds) ? 1 : size; };
    const std::vector shape{or_broadcast(batch_, 2), or_broadcast(heads_, 2), or_broadcast(max_q_, 3),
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

  Data data_;
  DType dtype_;
  Int batch_, heads_, kv_heads_, dim_, v_dim_, max_q_, max_kv_, q_rows_;
  bool cached_, packed_, scattered_;
  std::vector<int> q_lengths_;
  Tensors tensors_;
  Options options_;
  KVCache cache_;
};

// Inputs are of order 1, so a value may differ by the tolerance times one more than its size.
void expect_close(const Tensor& actual, const Tensor& expected, double tolerance) {
  const std::vector<double> a = values_of(actual), e = values_of(expected);
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (same(a[i], e[i])) continue;
    ASSERT_TRUE(std::isfinite(e[i]) && std::abs(a[i] - e[i]) <= tolerance * (1 + std::abs(e[i])))
        << "element " << i << " is " << a[i] << ", not " << e[i];
  }
}

double tolerance(DType dtype) { return dtype == DType::kFloat32 ? 4e-6 : dtype == DType::kFloat16 ? 1e-3 : 8e-3; }

template <class Check>
void in_every_instruction_set(Check check) {
  for (const cpu::InstructionSet* set : cpu::supported_instruction_sets()) {
    SCOPED_TRACE(set->name);
    const cpu::UseInstructionSet use(*set);
    check();
  }
}

TEST(Cpu, RandomCallsMatchTheReference) {
  for (unsigned seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomCall call(seed);
    const RandomCall::Result expected = call.run(kReference);
    const double limit = tolerance(expected.out.dtype);
    in_every_instruction_set([&] {
      const RandomCall::Result actual = call.run();
      expect_close(actual.out, expected.out, limit);
      expect_close(actual.lse, expected.lse, limit);
      if (!expected.cached_k) return;
      expect_close(actual.cached_k, expected.cached_k, limit);
      expect_close(actual.cached_v, expected.cached_v, 0);
    });
  }
}

TEST(Cpu, BitsDoNotDependOnTheNumberOfThreads) {
  const int threads = omp_get_max_threads();
  for (unsigned seed = 1000; seed < 1060 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomCall call(seed);
    in_every_instruction_set([&] {
      omp_set_num_threads(1);
      const RandomCall::Result alone = call.run();
      omp_set_num_threads(5);
      const RandomCall::Result together = call.run();
      expect_close(together.out, alone.out, 0);
      expect_close(together.lse, alone.lse, 0);
    });
  }
  omp_set_num_threads(threads);
}

// Such a bias swallows the scores, but it is finite: a row of it is an even average, and not a row with no keys.
TEST(Cpu, TheLowestFloatInAMaskIsAnOrdinaryBias) {
  for (const Int queries : {3, 70}) {
    Data data(1);
    constexpr Int kKeys = 600;
    const Tensor mask = filled(data.blank(DType::kFloat32, {queries, kKeys}), [](const Index& i) {
      return i[2] == 2 || i[3] < 300 ? std::numeric_limits<float>::lowest() : 0;
    });
    Tensors tensors{.q = data.normal(DType::kFloat32, {1, queries, 1, 16}),
                    .k = data.normal(DType::kFloat32, {1, kKeys, 1, 16}),
                    .v = data.normal(DType::kFloat32, {1, kKeys, 1, 16})};
    const Tensor expected = tensors.out = data.copy(tensors.q);
    attention(tensors, {.mask = {.dense = mask}}, kReference);
    in_every_instruction_set([&] {
      tensors.out = data.copy(tensors.q);
      attention(tensors, {.mask = {.dense = mask}});
      expect_close(tensors.out, expected, tolerance(DType::kFloat32));
    });
  }
}

// A thread's buffers outlive a call.
TEST(Cpu, NanInOneCallDoesNotReachTheNext) {
  for (unsigned seed = 2000; seed < 2030 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomCall call(seed);
    Data data(seed);
    const Tensor nans = data.blank(kDTypes[seed % 3], {1, 140, 1, 160}), out = data.copy(nans);
    in_every_instruction_set([&] {
      const RandomCall::Result before = call.run();
      attention({.q = nans, .k = nans, .v = nans, .out = out});
      expect_close(out, nans, 0);
      expect_close(call.run().out, before.out, 0);
    });
  }
}

TEST(Cpu, MergeMatchesTheReference) {
  Data data(2);
  for (const Int channels : {1, 21, 64}) {
    std::vector<Partial> parts;
    for (const DType dtype : kDTypes) {
      const Tensor lse = filled(data.blank(DType::kFloat32, {2, 3, 9}, true),
                                [&](const Index&) { return data.one_in(2) ? -kInf : 5 * data.normal(); });
      const Tensor out = filled(data.blank(dtype, {2, 9, 3, channels}, data.one_in(2)), [&](const Index& i) {
        return reference::load(lse, {0, i[0], i[2], i[1]}) == -kInf ? kNan : data.normal();
      });
      parts.push_back({out, lse});
    }
    for (const Partial& like : parts) {
      const Partial expected{data.copy(like.out), data.copy(like.lse)};
      merge(parts, expected, kReference);
      in_every_instruction_set([&] {
        const Partial actual{data.copy(like.out, true), data.copy(like.lse)};
        merge(parts, actual);
        expect_close(actual.out, expected.out, tolerance(like.out.dtype));
        expect_close(actual.lse, expected.lse, tolerance(DType::kFloat32));
      });
    }
  }
}

// Merging one part only converts it. The floats are every 16-bit value, the ties between them, and their neighbours.
TEST(Cpu, ConversionsAreExact) {
  Data data(3);
  const auto expect_converts = [&](const Tensor& from, DType dtype) {
    const Partial part{from,
                       filled(data.blank(DType::kFloat32, {1, 1, from.shape[1]}), [](const Index&) { return 0; })};
    const std::vector shape(from.shape.begin(), from.shape.end());
    const Tensor expected = filled(data.blank(dtype, shape), [&](const Index& i) { return reference::load(from, i); });
    in_every_instruction_set([&] {
      const Tensor actual = data.blank(dtype, shape);
      merge({&part, 1}, {.out = actual});
      expect_close(actual, expected, 0);
    });
  };

  std::vector<std::uint16_t> halves(1 << 16);
  std::iota(halves.begin(), halves.end(), 0);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Tensor all = contiguous(halves.data(), dtype, {1, 256, 1, 256});
    expect_converts(all, DType::kFloat32);

    const std::vector<double> values = values_of(all);
    std::vector<float> floats;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const bool largest = i + 1 < values.size() && std::isinf(values[i + 1]);
      const auto tie =
          float(values[i] + (largest ? values[i] - values[i - 1] : values[(i + 1) % values.size()] - values[i]) / 2);
      floats.insert(floats.end(), {float(values[i]), tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
    }
    expect_converts(contiguous(floats.data(), DType::kFloat32, {1, 1024, 1, 256}), dtype);
  }
}

}  // namespace
}  // namespace foveal
