// Attention for few rows, which is bound by memory.
//
// Channels lie along the lanes, so keys and values go straight from the caller's memory to registers, and each is used
// there by up to four rows. Further rows find the tile in the L1 cache.
#pragma once

#include "cpu/kernels/mask.h"

namespace foveal::cpu::FOVEAL_ISA {

class Decode {
 public:
  static void run(const Problem& p, const Task& task, float* partials, Scratch& scratch) {
    static_assert(sizeof(Buffers) <= sizeof(Scratch));
    Decode(p, task, reinterpret_cast<Buffers&>(scratch)).attend(partials);
  }

 private:
  static constexpr int kTileKeys = 32, kBlockRows = 4;

  struct Row {
    Floats highest;  // in every lane
    Floats weights;  // to be added up across the lanes
    Query query;
    Range seen;
    Floats *channels, *values;
  };

  // Where a tile's keys or values are. The last pointer is repeated to fill a vector.
  struct Tile {
    const char* rows[kTileKeys + kLanes];
  };

  struct Buffers {
    Row rows[kDecodeRows];
    Floats channels[kDecodeRows * 2 * kMaxHeadSize / kLanes];
    Floats products[kBlockRows][kTileKeys];  // whose lanes add up to the scores
    alignas(64) float weights[kBlockRows][kTileKeys];
    Floats corrections[kBlockRows];
    MaskTile<kDecodeRows, kTileKeys> mask;
    Floats copies[kTileKeys * 2 * kMaxHeadSize / kLanes];
  };

  Decode(const Problem& p, const Task& task, Buffers& buffers) : p_(p), task_(task), buffers_(buffers) {}

  void attend(float* partials) {
    const int rows = task_.kv_heads.size() * task_.rows;
    for (int row = 0; row < rows; ++row) begin_row(row);

    for (int key = task_.keys.begin; key < task_.keys.end; key += kTileKeys) {
      for (int head = task_.kv_heads.begin; head < task_.kv_heads.end; ++head) {
        attend_tile(head, {key, min(key + kTileKeys, task_.keys.end)});
      }
    }

    for (int i = 0; i < rows; ++i) {
      const Row& row = buffers_.rows[i];
      end_row(p_, task_, partials, i, row.query,
              {reinterpret_cast<const float*>(row.values), row.highest[0], sum_of_lanes(row.weights)});
    }
  }

  void begin_row(int index) {
    const Query query = Query::of(p_, task_.kv_heads.begin + index / task_.rows, index % task_.rows);
    Floats* channels = buffers_.channels + index * (key_vectors_ + value_vectors_);
    buffers_.rows[index] = Row{.highest = splat(rules::kNoScore),
                               .weights = Floats{},
                               .query = query,
                               .seen = rules::Band::of(p_, task_.sequence).seen_by(p_.features, p_, query.token),
                               .channels = channels,
                               .values = channels + key_vectors_};
    read_rotated(p_, p_.q, task_.sequence, query.token, query.head, reinterpret_cast<float*>(channels));
    for (int i = 0; i < value_vectors_; ++i) channels[key_vectors_ + i] = Floats{};
  }

  void attend_tile(int head, Range keys) {
    Row* rows = buffers_.rows + (head - task_.kv_heads.begin) * task_.rows;
    if (has_mask()) keys = buffers_.mask.read(p_, task_.sequence.index, head, rows->query, task_.rows, keys);
    if (keys.empty()) return;

    const int count = keys.size();
    Tile k, v;
    locate(p_, task_.sequence, head, keys, k.rows, v.rows);
    const Element k_element = make_loadable(k, count, p_.k.channel, p_.dim, buffers_.copies);
    const Element v_element =
        make_loadable(v, count, p_.v.channel, p_.v_dim, buffers_.copies + kTileKeys * key_vectors_);
    for (int i = count; i % kLanes; ++i) k.rows[i] = k.rows[count - 1];

    for (int first = 0; first < task_.rows; first += kBlockRows) {
      const int block = min(kBlockRows, task_.rows - first);
      specialise(k_element, block,
                 [&]<Element kElement, int kRows> { multiply<kElement, kRows>(rows + first, k, count); });
      for (int i = 0; i < block; ++i) weigh(rows[first + i], first + i, i, keys);
      specialise(v_element, block, [&]<Element kElement, int kRows> {
        accumulate<kElement, kRows, block_width(kRows)>(rows + first, v, count, 0);
      });
    }
  }

  // Rows that are not whole vectors of adjacent elements are copied first. Returns what the tile then holds.
  Element make_loadable(Tile& tile, int count, i64 stride, int channels, Floats* copies) const {
    const Element element = p_.features.element;
    if (stride == rules::bytes_of(element) && channels % kLanes == 0) return element;
    for (int i = 0; i < count; ++i, copies += ceil_div(channels, kLanes)) {
      read_row(element, tile.rows[i], stride, channels, reinterpret_cast<float*>(copies));
      tile.rows[i] = reinterpret_cast<const char*>(copies);
    }
    return Element::kFloat32;
  }

  // How many sums each row of a block can keep in registers.
  static constexpr int block_width(int rows) {
    const int fit = kRegisters * 3 / 4 / rows;
    return fit >= 8 ? 8 : fit >= 4 ? 4 : 2;
  }

  template <int kRows = kBlockRows, class Function>
  static FOVEAL_INLINE void specialise(Element element, int rows, Function function) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return specialise<kRows - 1>(element, rows, function);
    }
    if (element == Element::kBFloat16) return function.template operator()<Element::kBFloat16, kRows>();
    if (element == Element::kFloat16) return function.template operator()<Element::kFloat16, kRows>();
    function.template operator()<Element::kFloat32, kRows>();
  }

  template <Element kElement, int kRows>
  [[gnu::noinline]] void multiply(const Row* rows, const Tile& k, int count) {
    constexpr int kKeys = min(block_width(kRows), kLanes), kBytes = kLanes * rules::bytes_of(kElement);
    for (int first = 0; first < round_up(count, kLanes); first += kKeys) {
      Floats sums[kRows][kKeys] = {};
      for (i64 i = 0; i < key_vectors_; ++i) {
        FOVEAL_UNROLL
        for (int key = 0; key < kKeys; ++key) {
          const Floats channels = load_elements<kElement>(k.rows[first + key] + i * kBytes);
          FOVEAL_UNROLL
          for (int row = 0; row < kRows; ++row) sums[row][key] = fma(rows[row].channels[i], channels, sums[row][key]);
        }
      }
      FOVEAL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        FOVEAL_UNROLL
        for (int key = 0; key < kKeys; ++key) buffers_.products[row][first + key] = sums[row][key];
      }
    }
  }

  // One step of a row's online softmax. It is row `in_head` of its KV head, and row `in_block` of the products.
  void weigh(Row& row, int in_head, int in_block, Range keys) {
    const Range seen = overlap(row.seen, keys);
    const bool biased = has_mask() && buffers_.mask.has_effect();
    float* weights = buffers_.weights[in_block];
    Floats highest = row.highest;
    for (int i = 0; i < keys.size(); i += kLanes) {
      Floats scores = sum_each(buffers_.products[in_block] + i);
      if (p_.features.logits) scores = rules::logit<Math>(p_.features, p_, scores);
      if (biased) scores += load(buffers_.mask.biases(in_head, keys.begin + i));
      if (!seen.covers({keys.begin + i, keys.begin + i + kLanes})) {
        const Ints key = keys.begin + i + lane_numbers();
        scores = seen.begin <= key && key < seen.end ? scores : splat(-kInfinity);
      }
      highest = higher(scores, highest);
      store(weights + i, scores);
    }
    highest = highest_lane(highest);

    const float octaves = rules::octaves_per_score(p_.features, p_);
    Floats sum{};
    for (int i = 0; i < keys.size(); i += kLanes) {
      const Floats weight = Math::exp2((load(weights + i) - highest) * octaves);
      store(weights + i, weight);
      sum += weight;
    }
    const Floats correction = buffers_.corrections[in_block] = Math::exp2((row.highest - highest) * octaves);
    row.highest = highest;
    row.weights = fma(row.weights, correction, sum);
  }

  // Takes the channels from vector `first` on, kVectors at a time, and leaves the rest to narrower blocks.
  template <Element kElement, int kRows, int kVectors>
  [[gnu::noinline]] void accumulate(const Row* rows, const Tile& v, int count, i64 first) {
    constexpr int kBytes = kLanes * rules::bytes_of(kElement);
    for (; first + kVectors <= value_vectors_; first += kVectors) {
      Floats sums[kRows][kVectors] = {};
      for (int key = 0; key < count; ++key) {
        FOVEAL_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          const Floats channels = load_elements<kElement>(v.rows[key] + (first + i) * kBytes);
          FOVEAL_UNROLL
          for (int row = 0; row < kRows; ++row)
            sums[row][i] = fma(splat(buffers_.weights[row][key]), channels, sums[row][i]);
        }
      }
      FOVEAL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Floats* values = rows[row].values + first;
        FOVEAL_UNROLL
        for (int i = 0; i < kVectors; ++i) values[i] = fma(values[i], buffers_.corrections[row], sums[row][i]);
      }
    }
    if constexpr (kVectors > 1) {
      if (first < value_vectors_) accumulate<kElement, kRows, kVectors / 2>(rows, v, count, first);
    }
  }

  bool has_mask() const { return p_.features.mask != Element::kNone; }

  const Problem& p_;
  const Task& task_;
  Buffers& buffers_;
  const int key_vectors_ = ceil_div(p_.dim, kLanes), value_vectors_ = ceil_div(p_.v_dim, kLanes);
};

}  // namespace foveal::cpu::FOVEAL_ISA
