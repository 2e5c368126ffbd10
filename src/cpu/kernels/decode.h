// Attention for few rows, which is bound by memory. Each key and value is read from it once, for all the rows.
#pragma once

#include "cpu/kernels/decode_product.h"
#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/mask.h"
#include "cpu/kernels/outputs.h"
#include "cpu/kernels/source.h"

namespace foveal::cpu::FOVEAL_ISA::decode {

class Kernel {
 public:
  static void run(const Problem& p, const Task& task, float* partials, Scratch& scratch) {
    static_assert(sizeof(Buffers) <= sizeof(Scratch));
    Kernel(p, task, reinterpret_cast<Buffers&>(scratch)).run_task(partials);
  }

 private:
  struct Row {
    Floats row_max;  // in every lane
    Floats weights;  // to be added up across the lanes
    Query query;
    Range seen;
    float scale;  // of its products
  };

  // Where a tile's keys and values are in KV head 0. The last is repeated to the end, for loops that overshoot.
  struct Addresses {
    const char *k[2 * kTileKeys], *v[2 * kTileKeys];
  };

  // Every row of the next tile, for all of the task's KV heads, in the order of their prefetches.
  struct Prefetches {
    const char *k[kDecodeRows * kTileKeys], *v[kDecodeRows * kTileKeys];
  };

  struct Copy {
    const char* rows[kTileKeys];
    Floats floats[kTileKeys * kMaxVectors];
  };

  struct Buffers {
    Row rows[kDecodeRows];
    Block block;
    Addresses tiles[2];
    Prefetches ahead;
    MaskTile<kDecodeRows, kTileKeys> mask;
    Floats queries[kDecodeRows * kMaxVectors], values[kDecodeRows * kMaxVectors];
    Copy copies[2];
  };

  Kernel(const Problem& p, const Task& task, Buffers& buffers) : p_(p), task_(task), buffers_(buffers) {}

  void run_task(float* partials) {
    const Range heads = task_.kv_heads;
    const Addresses* tile = task_.keys.empty() ? nullptr : locate_tile(task_.keys.begin);
    if (tile) prefetch_first(*tile);
    const int rows = heads.size() * task_.rows;
    for (int row = 0; row < rows; ++row) begin_row(row);

    for (int key = task_.keys.begin; key < task_.keys.end; key += kTileKeys) {
      const Addresses* next = key + kTileKeys < task_.keys.end ? locate_tile(key + kTileKeys) : tile;
      for (int head = heads.begin; head < heads.end; ++head) attend_tile(key, *tile, head);
      tile = next;
    }

    for (int row = 0; row < rows; ++row) finish_row(row, partials);
  }

  // The products prefetch every later tile. This one arrives while the queries are read.
  FOVEAL_INLINE void prefetch_first(const Addresses& tile) const {
    for (int i = 0; i < tile_from(task_.keys.begin).size(); ++i) {
      for (int head = task_.kv_heads.begin; head < task_.kv_heads.end; ++head) {
        prefetch_bytes(tile.k[i] + k_.offset_of(head), k_.adjacent_bytes());
        prefetch_bytes(tile.v[i] + v_.offset_of(head), v_.adjacent_bytes());
      }
    }
  }

  void begin_row(int index) {
    const RowMap map = task_.row_map(p_, task_.kv_heads.begin + index / task_.rows);
    const Query query = map.at(task_.first_row + index % task_.rows);
    const Range seen = task_.seen_by(p_, query.token);
    buffers_.rows[index] =
        Row{splat(rules::kNoScore), Floats{}, query, seen, product_scale(p_, task_.sequence, query.head)};
    for (int i = 0; i < value_vectors_; ++i) buffers_.values[index * value_vectors_ + i] = Floats{};

    Channels channels;
    read_query(p_, task_.sequence, query, channels);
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
    k_.locate(tile_from(key), tile.k);
    v_.locate(tile_from(key), tile.v);
    for (int i = count; i < kTileKeys + kLanes; ++i) tile.k[i] = tile.k[count - 1], tile.v[i] = tile.v[count - 1];
    order_prefetches(k_, tile.k, buffers_.ahead.k);
    order_prefetches(v_, tile.v, buffers_.ahead.v);
    return &tile;
  }

  // Memory is fastest for a few streams of rising addresses, which the processor's own prefetcher extends. So each
  // stream takes a run of the tile's keys, in the order in which their heads lie, and the streams take turns.
  void order_prefetches(const Source& source, const char* const* rows, const char** ahead) const {
    constexpr int kStreams = 4, kRun = kTileKeys / kStreams;
    const Range heads = task_.kv_heads;
    const auto add = [&](int key, int head) {
      for (int stream = 0; stream < kStreams; ++stream) *ahead++ = rows[stream * kRun + key] + source.offset_of(head);
    };
    if (source.heads_are_inner()) {
      for (int key = 0; key < kRun; ++key) {
        for (int head = heads.begin; head < heads.end; ++head) add(key, head);
      }
    } else {
      for (int head = heads.begin; head < heads.end; ++head) {
        for (int key = 0; key < kRun; ++key) add(key, head);
      }
    }
  }

  void attend_tile(int first_key, const Addresses& tile, int head) {
    const int first_row = (head - task_.kv_heads.begin) * task_.rows;
    const Query first = buffers_.rows[first_row].query, last = buffers_.rows[first_row + task_.rows - 1].query;
    const Rows rows{task_.row_map(p_, head), task_.rows, first, {first.token, last.token + 1}};
    const Range keys = buffers_.mask.read(p_, task_, rows, tile_from(first_key));
    if (keys.empty()) return;

    const int skipped = keys.begin - first_key, count = keys.size(), padded = round_up(count, kLanes);
    const Tile k = loadable(k_, tile.k + skipped, head, keys, buffers_.copies[0]);
    const bool v_is_in_k = p_.features.latent && v_.are_only_scaled(keys);  // whose copy then serves for both
    const Tile v = v_is_in_k ? Tile{k.rows, k.offset, k.element, p_.v_dim}
                             : loadable(v_, tile.v + skipped, head, keys, buffers_.copies[1]);
    const int share = (head - task_.kv_heads.begin) * kTileKeys;
    const Ahead next_k = buffers_.ahead.k + share, next_v = buffers_.ahead.v + share;

    Block& block = buffers_.block;
    for (int row = 0; row < task_.rows; row += kBlockRows) {
      block.rows = min(kBlockRows, task_.rows - row);
      block.queries = buffers_.queries + (first_row + row) * key_vectors_;
      block.values = buffers_.values + (first_row + row) * value_vectors_;
      specialise(k.element, block.rows,
                 [&]<Element kElement, int kRows> { multiply<kElement, kRows>(block, k, next_k, padded); });
      for (int i = 0; i < block.rows; ++i) score(first_row + row + i, i, keys);
      for (int i = 0; i < block.rows; ++i) online_softmax(buffers_.rows[first_row + row + i], i, count);
      specialise(v.element, block.rows,
                 [&]<Element kElement, int kRows> { accumulate<kElement, kRows>(block, v, next_v, count); });
    }
  }

  // Rows that have to be made, or are strided or shorter than a vector, are replaced by copies.
  static Tile loadable(const Source& source, const char* const* rows, int head, Range keys, Copy& copy) {
    if (source.in_place(keys) && source.is_contiguous() && source.channels() >= kLanes) {
      return {rows, source.offset_of(head), source.element(), source.channels()};
    }
    const int vectors = ceil_div(source.channels(), kLanes);
    const bool at_once = source.are_only_scaled(keys);
    if (at_once) source.read_scaled(keys, head, reinterpret_cast<float*>(copy.floats), vectors * kLanes);
    for (int i = 0; i < keys.size(); ++i) {
      copy.rows[i] = reinterpret_cast<const char*>(copy.floats + i * vectors);
      if (at_once) continue;
      Channels room;
      const Strided row = source.read(keys.begin + i, head, rows[i], room);
      row.read(source.channels(), reinterpret_cast<float*>(copy.floats + i * vectors));
    }
    for (int i = keys.size(); i % kLanes != 0; ++i) copy.rows[i] = copy.rows[0];
    return {copy.rows, 0, Element::kFloat32, max(source.channels(), kLanes)};
  }

  // Leaves a row's scores in its weights, and the new row max in its correction.
  void score(int index, int in_block, Range keys) {
    const Row& row = buffers_.rows[index];
    const Range seen = overlap(row.seen, keys);
    const bool biased = buffers_.mask.has_effect();
    Block& block = buffers_.block;
    Floats row_max = row.row_max;
    for (int i = 0; i < keys.size(); i += kLanes) {
      Floats scores = sum_each(block.products[in_block] + i) * row.scale;
      if (p_.features.logits) scores = rules::logit<Math>(p_.features, p_, scores);
      if (biased) scores += load(buffers_.mask.biases(index % task_.rows, keys.begin + i));
      if (!seen.covers({keys.begin + i, keys.begin + i + kLanes})) {
        const Ints key = keys.begin + i + lane_numbers();
        scores = seen.begin <= key && key < seen.end ? scores : splat(-kInfinity);
      }
      row_max = higher(scores, row_max);
      store(block.weights[in_block] + i, scores);
    }
    block.corrections[in_block] = highest_lane(row_max);
  }

  // One step of a row's online softmax.
  void online_softmax(Row& row, int in_block, int count) {
    Block& block = buffers_.block;
    const Floats row_max = block.corrections[in_block];
    const float scale_log2 = rules::scale_log2(p_.features, p_);
    float* weights = block.weights[in_block];
    Floats sum{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats weight = Math::exp2((load(weights + i) - row_max) * scale_log2);
      store(weights + i, weight);
      sum += weight;
    }
    const Floats correction = block.corrections[in_block] = Math::exp2((row.row_max - row_max) * scale_log2);
    row.row_max = row_max;
    row.weights = fma(row.weights, correction, sum);
  }

  void finish_row(int index, float* partials) {
    const Row& row = buffers_.rows[index];
    Channels values;
    store(values.at + (value_vectors_ - 1) * kLanes, Floats{});
    for (int i = 0; i < value_vectors_; ++i) {
      store(values.at + first_channel(i, max(p_.v_dim, kLanes)), buffers_.values[index * value_vectors_ + i]);
    }
    end_row(p_, task_, partials, index, row.query, {values.at, row.row_max[0], sum_of_lanes(row.weights)});
  }

  const Problem& p_;
  const Task& task_;
  Buffers& buffers_;
  const Source k_{p_, task_.sequence, Kv::kKey, task_.listed}, v_{p_, task_.sequence, Kv::kValue, task_.listed};
  const int key_vectors_ = ceil_div(p_.dim, kLanes), value_vectors_ = ceil_div(p_.v_dim, kLanes);
};

}  // namespace foveal::cpu::FOVEAL_ISA::decode
