// Attention for many rows, which is bound by arithmetic.
//
// It computes the transposes: scores' = K Q' and out' = V' weights'. Each query then stays in one lane throughout, so
// the softmax never combines lanes, and K and V need no transposing. A task's queries and outputs stay in the L2 cache
// while tiles of keys pass by, and each tile is used by one panel of queries after another.
#pragma once

#include "core/interrupts.h"
#include "cpu/kernels/eight_bit.h"
#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/mask.h"
#include "cpu/kernels/outputs.h"
#include "cpu/kernels/product.h"

namespace foveal::cpu::FOVEAL_ISA {

template <class Format>
class Prefill {
 public:
  static void run(const Problem& p, const Task& task, const float* statistics, float* partials, Scratch& scratch,
                  core::Interrupts& interrupts) {
    static_assert(sizeof(Buffers) <= sizeof(Scratch));
    Prefill(p, task, statistics, reinterpret_cast<Buffers&>(scratch), interrupts).run_task(partials);
  }

 private:
  static constexpr int kPerWord = Format::kPerWord;
  static constexpr int kTileKeys = 128, kSegmentKeys = 64 * kTileKeys;
  static_assert(kTileKeys == rules::kCodeTileKeys);
  static_assert(kChannelStep % (kLanes * kPerWord) == 0 && kMaxHeadSize % kChannelStep == 0);
  static_assert(kPanelRows * 2 * kMaxHeadSize <= kPrefillFloats);

  struct Panel {
    Rows rows;
    int first_row, vectors;
    Range seen_by_any, seen_by_all;
    Ints seen_begin[kPanelVectors], seen_end[kPanelVectors];
    PanelRow row_max, weights;  // the online softmax
    PanelRow shifts, scales;    // see Rounder::round_query and product_scale
    PanelRow *queries, *values;
  };

  // The sums of a panel over its earlier segments of keys.
  struct Carry {
    PanelRow row_max, weights;
    PanelRow* values;
  };

  struct Buffers {
    Panel panels[kPrefillRows / kPanelRows];
    PanelRow lines[kPrefillFloats / kPanelRows];  // the panels' queries and values
    PanelRow scores[kTileKeys + kLanes];          // which become the weights
    Channels rows[kLanes];                        // on their way into lanes, or out of them
    MaskTile<kPanelRows, kTileKeys> mask;
    Lookahead<kTileKeys> lookahead;
    float tiles[2 * kTileKeys * (kMaxHeadSize + 16)];
  };

  Prefill(const Problem& p, const Task& task, const float* statistics, Buffers& buffers, core::Interrupts& interrupts)
      : p_(p), task_(task), statistics_(statistics), buffers_(buffers), interrupts_(interrupts) {}

  void run_task(float* partials) {
    for (int i = 0; i < panels_; ++i) begin_panel(i);
    const bool is_long = p_.features.element == Element::kFloat32 && task_.keys.end > kSegmentKeys;
    is_long ? add_segments() : add_tiles(task_.keys);
    for (int i = 0; i < panels_; ++i) end_panel(buffers_.panels[i], partials);
  }

  // One chain of sums over a very long row would lose more than a float32 result may, so segments start from zero.
  [[gnu::noinline]] void add_segments() {
    PanelRow values[kPrefillFloats / kPanelRows];
    Carry carries[kPrefillRows / kPanelRows];
    __builtin_memset(values, 0, panels_ * value_rows_ * sizeof(PanelRow));
    for (int i = 0; i < panels_; ++i) {
      carries[i] = {{}, {}, values + i * value_rows_};
      for (Floats& row_max : carries[i].row_max) row_max = splat(rules::kNoScore);
    }
    for (int key = task_.keys.begin / kSegmentKeys * kSegmentKeys; key < task_.keys.end; key += kSegmentKeys) {
      const Range segment = overlap({key, key + kSegmentKeys}, task_.keys);
      const bool is_last = segment.end == task_.keys.end;
      if (gap_.covers(segment) && !is_last) continue;
      add_tiles(segment);
      for (int i = 0; i < panels_; ++i) end_segment(buffers_.panels[i], carries[i], is_last);
    }
  }

  // After the last segment the panel holds the whole rows, and after any other its sums are zero.
  void end_segment(Panel& panel, Carry& carry, bool is_last) {
    for (int v = 0; v < panel.vectors; ++v) {
      const Floats correction = Math::exp2((carry.row_max[v] - panel.row_max[v]) * rules::scale_log2(p_.features, p_));
      const auto add = [&](Floats& earlier, Floats& own) {
        earlier = fma(earlier, correction, own);
        own = is_last ? earlier : Floats{};
      };
      carry.row_max[v] = panel.row_max[v];
      add(carry.weights[v], panel.weights[v]);
      for (int channel = 0; channel < p_.v_dim; ++channel) add(carry.values[channel][v], panel.values[channel][v]);
    }
  }

  // Tiles start at fixed keys, so that a row's sums do not depend on the task that it is in.
  void add_tiles(Range all) {
    for (tile_ = all.begin / kTileKeys * kTileKeys; tile_ < all.end; tile_ += kTileKeys) {
      if (gap_.contains(tile_) && (tile_ = gap_.end) >= all.end) return;
      if (tile_ % kSegmentKeys == 0 && interrupts_.should_stop()) return;
      const Range tile = overlap({tile_, tile_ + kTileKeys}, task_.keys);
      bool copied = false;
      for (int i = 0; i < panels_; ++i) {
        Panel& panel = buffers_.panels[i];
        const Range keys = visible_keys(panel, tile);
        if (keys.empty()) continue;
        if (!copied) load_tile(tile), copied = true;

        const Range blocks = whole_blocks(keys);
        PanelRow correction;
        score(panel, blocks);
        for (int v = 0; v < panel.vectors; ++v) {
          if (rounds_ || p_.scales.q.data || p_.scales.k.data) restore_products(panel, v, keys);
          if (p_.features.logits) make_logits(v, keys);
          if (buffers_.mask.has_effect()) add_mask(panel, v, keys);
          hide_unseen(panel, v, keys);
          correction[v] = codes_weights() ? weigh_in_codes(panel, v, blocks) : online_softmax(panel, v, blocks);
        }
        accumulate(panel, blocks, correction);
      }
    }
  }

  // The whole tiles between the sink tokens and the rows' windows, by bisection.
  Range find_gap() const {
    if (!p_.features.sink_tokens || p_.features.listed()) return {};
    const Rows rows = Rows::of(map_, task_.first_row, task_.rows);
    const int first = round_up(max(task_.sequence.sink_end, task_.keys.begin), kTileKeys);
    int end = first;
    for (int step = 1 << 30; step >= kTileKeys; step /= 2) {
      if (step > task_.keys.end - end) continue;
      if (pattern_coverage(p_, task_.sequence, rows, {first, end + step}) == rules::kEmpty) end += step;
    }
    return {first, end};
  }

  void begin_panel(int index) {
    Panel& panel = buffers_.panels[index];
    panel.first_row = index * kPanelRows;
    panel.rows = Rows::of(map_, task_.first_row + panel.first_row, min(kPanelRows, task_.rows - panel.first_row));
    prefetch_rows(p_, task_.sequence, panel.rows);
    panel.vectors = ceil_div(panel.rows.count, kLanes);
    panel.queries = buffers_.lines + index * (query_lines_ + value_rows_);
    panel.values = panel.queries + query_lines_;
    __builtin_memset(panel.values, 0, value_rows_ * sizeof(PanelRow));

    Query query = panel.rows.first;
    for (int v = 0; v < panel.vectors; ++v) {
      panel.row_max[v] = splat(rules::kNoScore);
      panel.weights[v] = panel.shifts[v] = panel.scales[v] = Floats{};
      panel.seen_begin[v] = panel.seen_end[v] = Ints{};
      const int rows = min(kLanes, panel.rows.count - v * kLanes);
      for (int lane = 0; lane < rows; ++lane, query = map_.after(query)) {
        read_query(p_, task_.sequence, query, buffers_.rows[lane]);
        if (rounds_) panel.shifts[v][lane] = rounder().round_query(buffers_.rows[lane]);
        panel.scales[v][lane] = product_scale(p_, task_.sequence, query.head);
        const Range seen = task_.seen_by(p_, query.token);
        panel.seen_begin[v][lane] = seen.begin;
        panel.seen_end[v][lane] = seen.end;
      }
      for (int lane = rows; lane < kLanes; ++lane) fill(buffers_.rows[lane].at, round_up(p_.dim, kLanes), 0);

      for (int word = 0; word * kPerWord < p_.dim; word += kLanes) {
        Floats x[kLanes];
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) x[i] = Format::load_words(buffers_.rows[i].at + word * kPerWord);
        transpose(x);
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) panel.queries[word + i][v] = x[i];
      }
    }
    const Range first = task_.seen_by(p_, panel.rows.tokens.begin), last = task_.seen_by(p_, panel.rows.tokens.end - 1);
    panel.seen_by_any = {first.begin, last.end};
    panel.seen_by_all = overlap(first, last);
  }

  Range visible_keys(const Panel& panel, Range tile) {
    const Range keys = overlap(tile, panel.seen_by_any);
    return keys.empty() ? keys : buffers_.mask.read(p_, task_, panel.rows, keys);
  }

  void load_tile(Range keys) {
    if (rounds_) {  // keys share their scales with those that this task does not take
      keys = overlap({tile_, tile_ + kTileKeys}, rules::live_keys(p_.features, p_, task_.sequence));
    }
    copy_tile(keys);
    if (rounds_) rounder().round_tile(keys, {key_words(tile_), key_pitch_}, {value_words(tile_), value_pitch_});
    const Range next = overlap({tile_ + kTileKeys, tile_ + 2 * kTileKeys}, task_.keys);
    buffers_.lookahead.begin(k_, v_, kv_head_, next, panels_ * (kTileKeys + p_.v_dim) / kBlockLines);
  }

  // The copy takes care of storage, strides and dtypes. Keys that only fill a block become zero, since their slots may
  // hold NaN.
  void copy_tile(Range keys) {
    const char* located[kTileKeys];
    const auto read = [&](const Source& source, int key, Channels& room) {
      if (keys.contains(key)) return source.read(key, kv_head_, located[key - keys.begin], room);
      return Strided::zeros(p_.features.element);
    };
    const Range blocks = whole_blocks(keys);

    k_.locate(keys, located);
    for (int key = blocks.begin; key < blocks.end; ++key) {
      Format::copy_key(p_, read(k_, key, buffers_.rows[0]), key_words(key));
    }
    v_.locate(keys, located);
    for (int key = blocks.begin; key < blocks.end; key += kPerWord) {
      Strided values[kPerWord];
      for (int i = 0; i < kPerWord; ++i) values[i] = read(v_, key + i, buffers_.rows[i]);
      Format::copy_values(p_, values, value_words(key));
    }
  }

  auto look_ahead() {
    return [&lookahead = buffers_.lookahead] { lookahead.step(); };
  }

  // One chain of sums over a very wide head would have twice the rounding error of a BLAS, so it is cut.
  void score(const Panel& panel, Range blocks) {
    constexpr int kLongestChain = 256;
    PanelRow* scores = &scores_of(blocks.begin);
    const int words = ceil_div(p_.dim, kPerWord);
    const auto chain = [&](int first, auto finish) {
      multiply<Format>({key_words(blocks.begin) + first, key_pitch_, 1}, panel.queries + first, panel.vectors,
                       blocks.size(), min(words - first, kLongestChain), look_ahead(), finish);
    };
    chain(0, [=](int key, int v, Floats dot) { scores[key][v] = dot; });
    for (int first = kLongestChain; first < words; first += kLongestChain) {
      chain(first, [=](int key, int v, Floats dot) { scores[key][v] += dot; });
    }
  }

  void restore_products(const Panel& panel, int v, Range keys) {
    const Floats shift = panel.shifts[v], scale = panel.scales[v];
    for (int key = keys.begin; key < keys.end; ++key) scores_of(key)[v] = (scores_of(key)[v] + shift) * scale;
  }

  void make_logits(int v, Range keys) {
    const Problem p = p_;
    for (int key = keys.begin; key < keys.end; ++key) {
      scores_of(key)[v] = rules::logit<Math>(p.features, p, scores_of(key)[v]);
    }
  }

  void add_mask(const Panel& panel, int v, Range keys) {
    const auto& mask = buffers_.mask;
    if (mask.rows_agree()) {
      for (int key = keys.begin; key < keys.end; ++key) scores_of(key)[v] += *mask.biases(0, key);
      return;
    }
    for (int key = keys.begin; key < keys.end; key += kLanes) {
      Floats x[kLanes];
      FOVEAL_UNROLL
      for (int i = 0; i < kLanes; ++i) x[i] = load(mask.biases(min(v * kLanes + i, panel.rows.count - 1), key));
      transpose(x);
      PanelRow* scores = &scores_of(key);
      FOVEAL_UNROLL
      for (int i = 0; i < kLanes; ++i) scores[i][v] += x[i];
    }
  }

  // Only the keys at the edges of the band, and those that fill a block, need the test.
  void hide_unseen(const Panel& panel, int v, Range keys) {
    const Range blocks = whole_blocks(keys), clear = overlap(keys, panel.seen_by_all);
    const Ints begin = panel.seen_begin[v], end = panel.seen_end[v];
    const auto test = [&](Range edge) {
      for (int key = edge.begin; key < edge.end; ++key) {
        Floats& score = scores_of(key)[v];
        score = keys.contains(key) ? (begin <= key && key < end ? score : splat(-kInfinity)) : splat(-kInfinity);
      }
    };
    if (clear.empty()) return test(blocks);
    test({blocks.begin, clear.begin});
    test({clear.end, blocks.end});
  }

  Floats highest_score(int v, Range blocks, Floats row_max) {
    for (int key = blocks.begin; key < blocks.end; key += 4) {
      const PanelRow* four = &scores_of(key);
      row_max = higher(higher(higher(four[0][v], four[1][v]), higher(four[2][v], four[3][v])), row_max);
    }
    return row_max;
  }

  // Turns scores into weights, in place. Returns the factor by which the earlier tiles' weights have shrunk.
  Floats online_softmax(Panel& panel, int v, Range blocks) {
    PanelRow* scores = &scores_of(blocks.begin);
    const int count = blocks.size();
    const Floats row_max = highest_score(v, blocks, panel.row_max[v]);
    const float scale_log2 = rules::scale_log2(p_.features, p_);
    Floats sum{};
    for (int i = 0; i < count; i += 4) {
      Floats weights[4];
      FOVEAL_UNROLL
      for (int j = 0; j < 4; ++j) weights[j] = (scores[i + j][v] - row_max) * scale_log2;
      Math::exp2(weights);
      sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
      FOVEAL_UNROLL
      for (int j = 0; j < 4; j += kPerWord) scores[(i + j) / kPerWord][v] = Format::pack(weights + j);
    }
    return add_weights(panel, v, row_max, sum);
  }

  // The same, with weights that E4M3 holds.
  Floats weigh_in_codes(Panel& panel, int v, Range blocks) {
    const Floats top = highest_score(v, blocks, splat(rules::kNoScore)), row_max = higher(top, panel.row_max[v]);
    const float scale_log2 = rules::scale_log2(p_.features, p_);
    const Floats top_weight = Math::exp2((top - row_max) * scale_log2);
    Floats sum{};
    for (int key = blocks.begin; key < blocks.end; ++key) {
      Floats& score = scores_of(key)[v];
      sum += score = coded_weight((score - top) * scale_log2) * top_weight;
    }
    return add_weights(panel, v, row_max, sum);
  }

  Floats add_weights(Panel& panel, int v, Floats row_max, Floats sum) {
    const Floats correction = Math::exp2((panel.row_max[v] - row_max) * rules::scale_log2(p_.features, p_));
    panel.row_max[v] = row_max;
    panel.weights[v] = fma(panel.weights[v], correction, sum);
    return correction;
  }

  void accumulate(const Panel& panel, Range blocks, const PanelRow& correction) {
    PanelRow* values = panel.values;
    multiply<Format>({value_words(blocks.begin), 1, value_pitch_}, &scores_of(blocks.begin), panel.vectors, p_.v_dim,
                     blocks.size() / kPerWord, look_ahead(), [=, &correction](int channel, int v, Floats sum) {
                       values[channel][v] = fma(values[channel][v], correction[v], sum);
                     });
  }

  void end_panel(const Panel& panel, float* partials) {
    Query query = panel.rows.first;
    for (int v = 0; v < panel.vectors; ++v) {
      for (int channel = 0; channel < p_.v_dim; channel += kLanes) {
        Floats x[kLanes];
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) x[i] = panel.values[channel + i][v];
        transpose(x);
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) store(buffers_.rows[i].at + channel, x[i]);
      }
      const int rows = min(kLanes, panel.rows.count - v * kLanes);
      for (int lane = 0; lane < rows; ++lane, query = map_.after(query)) {
        end_row(p_, task_, partials, panel.first_row + v * kLanes + lane, query,
                {buffers_.rows[lane].at, panel.row_max[v][lane], panel.weights[v][lane]});
      }
    }
  }

  static Range whole_blocks(Range keys) {
    return {keys.begin / kBlockLines * kBlockLines, round_up(keys.end, kBlockLines)};
  }

  // An odd number of cache lines, so that a tile's rows spread over all of the cache's sets.
  static int pitch(int words) { return (ceil_div(words, 16) | 1) * 16; }

  bool codes_weights() const { return kPerWord == 1 && p_.features.products != Element::kNone; }
  Rounder rounder() const { return {p_, task_.sequence, kv_head_, statistics_}; }
  PanelRow& scores_of(int key) { return buffers_.scores[key - tile_]; }
  float* key_words(int key) { return buffers_.tiles + (key - tile_) * key_pitch_; }
  float* value_words(int key) { return key_words(tile_ + kTileKeys) + (key - tile_) / kPerWord * value_pitch_; }

  const Problem& p_;
  const Task& task_;
  const float* statistics_;
  Buffers& buffers_;
  core::Interrupts& interrupts_;
  const Source k_{p_, task_.sequence, Kv::kKey, task_.listed}, v_{p_, task_.sequence, Kv::kValue, task_.listed};
  const int kv_head_ = task_.kv_heads.begin, panels_ = ceil_div(task_.rows, kPanelRows);
  const RowMap map_ = task_.row_map(p_, kv_head_);
  const int query_lines_ = round_up(p_.dim, kChannelStep) / kPerWord, value_rows_ = round_up(p_.v_dim, kChannelStep);
  const int key_pitch_ = pitch(query_lines_), value_pitch_ = pitch(value_rows_);
  const bool rounds_ = kPerWord == 1 && needs_statistics(p_.features);
  const Range gap_ = find_gap();
  int tile_ = 0;  // the first key of the current tile
};

inline void prefill(const Problem& p, const Task& task, const float* statistics, float* partials, Scratch& scratch,
                    core::Interrupts& interrupts) {
#ifdef __AVX512BF16__
  const bool in_pairs = p.features.element == Element::kBFloat16 && p.features.products == Element::kNone;
  if (in_pairs) return Prefill<Pairs>::run(p, task, statistics, partials, scratch, interrupts);
#endif
  Prefill<Singles>::run(p, task, statistics, partials, scratch, interrupts);
}

}  // namespace foveal::cpu::FOVEAL_ISA
