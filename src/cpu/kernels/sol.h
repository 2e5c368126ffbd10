// The passes of rules/sol.h.
#pragma once

#include "cpu/kernels/source.h"
#include "rules/sol.h"

namespace foveal::cpu::FOVEAL_ISA::sol {

FOVEAL_INLINE void add_row(Channels& sum, const Channels& row, int channels) {
  for (int i = 0; i < channels; i += kLanes) store(sum.at + i, load(sum.at + i) + load(row.at + i));
}

inline void pool(const Problem& p, const Sequence& s, int kv_head, int block) {
  const Range keys = rules::sol_tokens(block, s.keys.end);
  for (const Kv kv : {Kv::kKey, Kv::kValue}) {
    const Source source(p, s, kv);
    Channels sum{}, row;
    int size = 0;
    for (int key = keys.begin; key < keys.end; ++key) {
      if (is_padding(p, s, kv_head, key)) continue;
      source.read_floats(key, kv_head, row);
      add_row(sum, row, source.channels());
      ++size;
    }
    const float factor = 1 / float(max(size, 1));
    const rules::View& pooled = kv == Kv::kKey ? p.sol.keys : p.sol.values;
    write_row(p.features.element, sum.at, factor, source.channels(), pooled.row(s.index, block, kv_head),
              pooled.channel);
    if (kv == Kv::kValue) continue;
    for (int i = 0; i < p.dim; ++i) rules::float_at(p.sol.means, s.index, block, kv_head, i) = sum.at[i] * factor;
    if (kv_head == 0) rules::log_size(p, s.index, block) = size > 0 ? Math::log2(float(size)) * kLn2 : -kInfinity;
  }
}

inline void find_moments(const Problem& p, const Sequence& s, int kv_head) {
  for (int channel = 0; channel < p.dim; ++channel)
    rules::center_channel<Math, 1>(p, s, kv_head, channel, 0, [](float sum) { return sum; });
}

inline void route(const Problem& p, const Sequence& s, int head, int q_block) {
  const Range queries = rules::sol_tokens(q_block, s.q_len);
  const int kv_head = head / p.group, blocks = rules::sol_blocks(s.keys.end);
  Channels mean{}, row;
  for (int token = queries.begin; token < queries.end; ++token) {
    read_query(p, s, {token, head}, row);
    add_row(mean, row, p.dim);
  }
  float spread = 0;
  for (int i = 0; i < p.dim; ++i) {
    mean.at[i] /= float(queries.size());
    spread += mean.at[i] * mean.at[i] * rules::float_at(p.sol.variances, s.index, 0, kv_head, i);
  }
  const float threshold = rules::sol_threshold<Math>(p, spread);

  int* entries = reinterpret_cast<int*>(p.list.entries.row(s.index, q_block, head));
  int exact = 0;
  constexpr int kStep = 256;
  for (int first = 0; first < blocks; first += kStep) {
    const int count = min(kStep, blocks - first);
    float scores[kStep] = {};
    for (int i = 0; i < p.dim; ++i) {
      const float* keys = &rules::float_at(p.sol.means, s.index, first, kv_head, i);
      for (int j = 0; j < count; ++j) scores[j] += mean.at[i] * keys[j];
    }
    for (int block = first; block < first + count; ++block) {
      u32& word = rules::exact_word(p, s.index, head, q_block, block);
      if (block % 32 == 0) word = 0;
      if (!rules::is_exact(p, s, q_block, block, scores[block - first], threshold)) continue;
      word |= 1U << block % 32;
      entries[exact++] = block;
    }
  }
  store(p.list.counts.row(s.index, q_block, head), exact);
}

}  // namespace foveal::cpu::FOVEAL_ISA::sol
