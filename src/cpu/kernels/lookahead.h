// Brings the next tile into the L2 cache while prefill multiplies the current one. One head's rows are usually too far
// apart for the processor to foresee.
#pragma once

#include "cpu/kernels/source.h"

namespace foveal::cpu::FOVEAL_ISA {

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
      bytes = source.is_contiguous() ? int(source.stride()) * source.channels() : 0;
    }

    FOVEAL_INLINE void prefetch(int key) const {
      const u64 first = u64(rows[key]) + offset;
      for (u64 line = first / kCacheLine * kCacheLine; line < first + bytes; line += kCacheLine) prefetch_line(line);
    }
  };

  Addresses k_, v_;
  int next_, count_, per_step_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
