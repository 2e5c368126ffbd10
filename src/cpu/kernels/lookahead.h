// Brings what a kernel will need next into the L2 cache. One head's rows are usually too far apart for the processor to
// foresee. All this must be inlined, since GCC drops a call that only prefetches.
#pragma once

#include "cpu/kernels/source.h"

namespace foveal::cpu::FOVEAL_ISA {

FOVEAL_INLINE void prefetch_bytes(const char* first, int bytes) {
  for (u64 line = u64(first) / kCacheLine * kCacheLine; line < u64(first) + bytes; line += kCacheLine)
    prefetch_line(line);
}

// Some queries, and the places of their outputs.
FOVEAL_INLINE void prefetch_rows(const Problem& p, const Sequence& s, const Rows& rows) {
  const int q_bytes = p.dim * rules::bytes_of(p.features.given_element());
  const int out_bytes = p.v_dim * rules::bytes_of(output_element(p.features));
  Query query = rows.first;
  for (int i = 0; i < rows.count; ++i, query = rows.map.after(query)) {
    prefetch_bytes(p.q.row(s.index, s.q_start + query.token, query.head), q_bytes);
    prefetch_bytes(p.out.row(s.index, s.q_start + query.token, query.head), out_bytes);
  }
}

// Prefill's next tile of keys and values, while the current one is multiplied.
template <int kKeys>
class Lookahead {
 public:
  // A burst of requests would stall, so they are spread over as many steps as the current tile takes.
  void begin(const Source& k, const Source& v, int kv_head, Range keys, int steps) {
    k_.locate(k, kv_head, keys);
    v_.locate(v, kv_head, keys);
    next_ = 0;
    count_ = keys.size();
    per_step_ = ceil_div(count_, steps);
  }

  FOVEAL_INLINE void step() {
    for (const int end = min(next_ + per_step_, count_); next_ < end; ++next_) {
      k_.prefetch(next_);
      v_.prefetch(next_);
    }
  }

 private:
  struct Addresses {
    const char* rows[kKeys];
    i64 offset;
    int bytes;

    void locate(const Source& source, int kv_head, Range keys) {
      source.locate(keys, rows);
      offset = source.offset_of(kv_head);
      bytes = source.adjacent_bytes();
    }

    FOVEAL_INLINE void prefetch(int key) const { prefetch_bytes(rows[key] + offset, bytes); }
  };

  Addresses k_, v_;
  int next_, count_, per_step_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
