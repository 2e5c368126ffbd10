// Output rows that are not the result of attention: zeros, or NaN after a fault.
#pragma once

#include "cuda/device/elements.cuh"
#include "cuda/device/ptx/thread.cuh"
#include "rules/cache_format.h"

namespace foveal::cuda {

// The threads that share a function's work, and the caller's number among them. They need not be in one CTA.
struct ThreadRange {
  int thread, threads;
};

template <Element kType>
FOVEAL_INLINE void fill_channel(const rules::Problem& p, int batch, int token, int head, int channel, bool faulty) {
  char* row = p.out.row(batch, token, head);
  const u8 code = faulty ? rules::kNanE4M3 : 0;
  if constexpr (kType == Element::kNvfp4) {
    if (channel % 2 == 0) row[channel / 2 * p.out.channel] = 0;
    if (channel % rules::kNvfp4Block == 0) *rules::nvfp4_scale_address(p, batch, token, head, channel) = code;
  } else if constexpr (kType == Element::kE4M3) {
    row[channel * p.out.channel] = static_cast<char>(code);
  } else {
    store_element<kType>(row + channel * p.out.channel, faulty ? kNan : 0);
  }
}

// Fills these tokens and heads of a batch entry with zeros and an LSE of -infinity, or else with NaN.
template <Element kType>
void fill_rows(const rules::Problem& p, int batch, Range tokens, Range heads, bool faulty, ThreadRange group) {
  const int warps = max(group.threads / 32, 1), lanes = min(group.threads, 32);  // a warp takes a row at a time
  FOVEAL_NO_UNROLL
  for (int head = heads.begin; head < heads.end; ++head) {
    FOVEAL_NO_UNROLL
    for (int token = tokens.begin + group.thread / lanes; token < tokens.end; token += warps) {
      FOVEAL_NO_UNROLL
      for (int channel = group.thread % lanes; channel < p.v_dim; channel += lanes) {
        fill_channel<kType>(p, batch, token, head, channel, faulty);
      }
      if (p.lse.data && group.thread % lanes == 0) {
        store_element<Element::kFloat32>(p.lse.row(batch, token, head), faulty ? kNan : -kInfinity);
      }
    }
  }
}

inline void report(const rules::Problem& p, int fault) { ptx::atom_or(p.status, static_cast<u32>(fault)); }

// The rows of a sequence past its last query, which are all of them after a fault. Reports that fault.
template <Element kType>
void fill_padding(const rules::Problem& p, const rules::Sequence& s, Range heads, ThreadRange group) {
  if (s.fault && group.thread == 0) report(p, s.fault);
  fill_rows<kType>(p, s.index, {s.q_start + s.q_len, s.q_start + s.rows}, heads, s.fault != 0, group);
}

// The packed rows before the first sequence and after the last.
template <Element kType>
void fill_unowned_rows(const rules::Problem& p, ThreadRange group) {
  if (!p.q_offsets) return;
  const Range owned = rules::owned_packed_rows(p);
  FOVEAL_NO_UNROLL
  for (int side = 0; side < 2; ++side) {
    fill_rows<kType>(p, 0, side ? Range{owned.end, p.q_rows} : Range{0, owned.begin}, {0, p.heads}, false, group);
  }
}

}  // namespace foveal::cuda
