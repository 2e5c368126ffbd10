// Attention for few rows, which is bound by memory. Each key and value is read from it once, for all the rows.
#pragma once

#include "cpu/kernels/decode_product.h"
#include "cpu/kernels/mask.h"

namespace foveal::cpu::FOVEAL_ISA::decode {

class Kernel {
 public:
  static void run(const Problem& p, const Task& task, float* partials, Scratch& scratch) {
    static_assert(sizeof(Buffers) <= sizeof(Scratch));
    Kernel(p, task, reinterpret_cast<Buffers&>(scratch)).attend(partials);
  }

 private:
  static constexpr int kMaxVectors = kMaxHeadSize / kLanes;

  struct Row {
    Floats highest;  // in every lane
    Floats weights;  // to be added up across the lanes
    Query query;
    Range seen;
  };

  // Where a tile's keys and values are in KV head 0. The last is repeated to the end, for loops that overshoot.
  struct Addresses {
    const char *k[2 * kTileKeys], *v[2 * kTileKeys];
  };

  struct Buffers {
    Row rows[kDecodeRows];
    Block block;
    Addresses tiles[2], copied;
    MaskTile<kDecodeRows, kTileKeys> mask;
    Floats queries[kDecodeRows * kMaxVectors], values[kDecodeRows * kMaxVectors];
    Floats copies[2][kTileKeys * kMaxVectors];
  };

  Kernel(const Problem& p, const Task& task, Buffers& buffers) : p_(p), task_(task), buffers_(buffers) {}

  void attend(float* partials) {
    const int rows = task_.kv_heads.size() * task_.rows;
    for (int row = 0; row < rows; ++row) begin_row(row);

    const Range heads = task_.kv_heads;
    const Addresses* tile = task_.keys.empty() ? nullptr : locate_tile(task_.keys.begin);
    for (int key = task_.keys.begin; key < task_.keys.end; key += kTileKeys) {
      const Addresses* next = key + kTileKeys < task_.keys.end ? locate_tile(key + kTileKeys) : tile;
      for (int head = heads.begin; head + 1 < heads.end; ++head) attend_tile(key, *tile, head, *tile, head + 1);
      attend_tile(key, *tile, heads.end - 1, *next, heads.begin);
      tile = next;
    }

    for (int row = 0; row < rows; ++row) finish_row(row, partials);
  }

  void begin_row(int index) {
    const Query query = Query::of(p_, task_.kv_heads.begin + index / task_.rows, index % task_.rows);
    const Range seen = rules::Band::of(p_, task_.sequence).seen_by(p_.features, p_, query.token);
    buffers_.rows[index] = Row{splat(rules::kNoScore), Floats{}, query, seen};
    for (int i = 0; i < value_vectors_; ++i) buffers_.values[index * value_vectors_ + i] = Floats{};

    Channels channels;
    read_rotated(p_, p_.q, task_.sequence, query.token, query.head, channels.at);
    for (int i = 0; i < key_vectors_; ++i) {
      const int first = first_channel(i, max(p_.dim, kLanes));
      const Ints repeated = first + lane_numbers() < i * kLanes;
      buffers_.queries[index * key_vectors_ + i] = repeated ? Floats{} : load(channels.at + first);
    }
  }

  Range tile_from(int key) const { return {key, min(key + kTileKeys, task_.keys.end)}; }

  const Addresses* locate_tile(int key) {
    Addresses& tile = buffers_.tiles[key / kTileKeys % 2];
    const int count = tile_from(key).size();
    locate(p_, task_.sequence, 0, tile_from(key), tile.k, tile.v);
    for (int i = count; i < kTileKeys + kLanes; ++i) tile.k[i] = tile.k[count - 1], tile.v[i] = tile.v[count - 1];
    return &tile;
  }

  void attend_tile(int first_key, const Addresses& tile, int head, const Addresses& next, int next_head) {
    const int first_row = (head - task_.kv_heads.begin) * task_.rows;
    Range keys = tile_from(first_key);
    if (has_mask()) {
      keys = buffers_.mask.read(p_, task_.sequence.index, head, buffers_.rows[first_row].query, task_.rows, keys);
      if (keys.empty()) return;
    }

    const Element element = p_.features.element;
    const int skipped = keys.begin - first_key, count = keys.size(), padded = round_up(count, kLanes);
    Tile k{tile.k + skipped, head * p_.k.head, element, p_.dim},
        v{tile.v + skipped, head * p_.v.head, element, p_.v_dim};
    make_loadable(k, p_.k.channel, padded, buffers_.copies[0], buffers_.copied.k);
    make_loadable(v, p_.v.channel, count, buffers_.copies[1], buffers_.copied.v);
    const Tile next_k{next.k, next_head * p_.k.head, element, p_.dim};
    const Tile next_v{next.v, next_head * p_.v.head, element, p_.v_dim};

    Block& block = buffers_.block;
    for (int row = 0; row < task_.rows; row += kBlockRows) {
      block.rows = min(kBlockRows, task_.rows - row);
      block.queries = buffers_.queries + (first_row + row) * key_vectors_;
      block.values = buffers_.values + (first_row + row) * value_vectors_;
      specialise(k.element, block.rows,
                 [&]<Element kElement, int kRows> { multiply<kElement, kRows>(block, k, next_k, padded); });
      for (int i = 0; i < block.rows; ++i) score(first_row + row + i, i, keys);
      for (int i = 0; i < block.rows; ++i) weigh(buffers_.rows[first_row + row + i], i, count);
      specialise(v.element, block.rows,
                 [&]<Element kElement, int kRows> { accumulate<kElement, kRows>(block, v, next_v, count); });
    }
  }

  // Rows that are strided, or shorter than a vector, are replaced by copies.
  static void make_loadable(Tile& tile, i64 stride, int count, Floats* copies, const char** rows) {
    if (stride == rules::bytes_of(tile.element) && tile.channels >= kLanes) return;
    for (int i = 0; i < count; ++i, copies += ceil_div(tile.channels, kLanes)) {
      read_row(tile.element, tile.rows[i] + tile.offset, stride, tile.channels, reinterpret_cast<float*>(copies));
      rows[i] = reinterpret_cast<const char*>(copies);
    }
    tile = {rows, 0, Element::kFloat32, max(tile.channels, kLanes)};
  }

  // Leaves a row's scores in its weights, and the highest so far in its correction.
  void score(int index, int in_block, Range keys) {
    const Row& row = buffers_.rows[index];
    const Range seen = overlap(row.seen, keys);
    const bool biased = has_mask() && buffers_.mask.has_effect();
    Block& block = buffers_.block;
    Floats highest = row.highest;
    for (int i = 0; i < keys.size(); i += kLanes) {
      Floats scores = sum_each(block.products[in_block] + i);
      if (p_.features.logits) scores = rules::logit<Math>(p_.features, p_, scores);
      if (biased) scores += load(buffers_.mask.biases(index % task_.rows, keys.begin + i));
      if (!seen.covers({keys.begin + i, keys.begin + i + kLanes})) {
        const Ints key = keys.begin + i + lane_numbers();
        scores = seen.begin <= key && key < seen.end ? scores : splat(-kInfinity);
      }
      highest = higher(scores, highest);
      store(block.weights[in_block] + i, scores);
    }
    block.corrections[in_block] = highest_lane(highest);
  }

  // One step of a row's online softmax.
  void weigh(Row& row, int in_block, int count) {
    Block& block = buffers_.block;
    const Floats highest = block.corrections[in_block];
    const float octaves = rules::octaves_per_score(p_.features, p_);
    float* weights = block.weights[in_block];
    Floats sum{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats weight = Math::exp2((load(weights + i) - highest) * octaves);
      store(weights + i, weight);
      sum += weight;
    }
    const Floats correction = block.corrections[in_block] = Math::exp2((row.highest - highest) * octaves);
    row.highest = highest;
    row.weights = fma(row.weights, correction, sum);
  }

  void finish_row(int index, float* partials) {
    const Row& row = buffers_.rows[index];
    Channels values;
    store(values.at + (value_vectors_ - 1) * kLanes, Floats{});
    for (int i = 0; i < value_vectors_; ++i) {
      store(values.at + first_channel(i, max(p_.v_dim, kLanes)), buffers_.values[index * value_vectors_ + i]);
    }
    end_row(p_, task_, partials, index, row.query, {values.at, row.highest[0], sum_of_lanes(row.weights)});
  }

  bool has_mask() const { return p_.features.mask != Element::kNone; }

  const Problem& p_;
  const Task& task_;
  Buffers& buffers_;
  const int key_vectors_ = ceil_div(p_.dim, kLanes), value_vectors_ = ceil_div(p_.v_dim, kLanes);
};

}  // namespace foveal::cpu::FOVEAL_ISA::decode
