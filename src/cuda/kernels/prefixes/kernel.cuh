// The search of rules/prefix_search.h, and the two passes of rules/shared_runs.h. Rows are aligned to 16 bytes.
#pragma once

#include "cuda/device/channels.cuh"
#include "cuda/kernels/prefixes/variant.h"
#include "rules/merge.h"

namespace foveal::cuda::prefixes {

using Variant = PrefixVariant;
using Params = PrefixParams;
using rules::kPrefixLevels;

template <const Variant& kOf>
struct Traits {
  static constexpr Variant kVariant = kOf;
  static constexpr rules::Features kFeatures = rules::Features::of(rules::LengthFeatures{.ragged = true});
  static constexpr int kThreads = kOf.threads(), kCtasPerSm = 1;
};

struct WholeCta {
  template <class Step>
  FOVEAL_INLINE void each(int count, Step step) const {
    if (ptx::thread() < count) step(ptx::thread());
    ptx::syncthreads();
  }
  template <class Test>
  FOVEAL_INLINE bool any(int count, Test test) const {
    return ptx::syncthreads_or(ptx::thread() < count && test(ptx::thread()));
  }
};

// Rows go by run, and within a run by member.
template <class T>
FOVEAL_INLINE void count_rows(const rules::Problem& p, const rules::SharedRuns& own, int (&sums)[Variant::kSums]) {
  FOVEAL_NO_UNROLL
  for (int other = ptx::thread(); other < p.batch; other += T::kThreads) {
    const rules::Sequence s = rules::sequence_of(T::kFeatures, p, other);
    const auto runs = rules::SharedRuns::of(p, s, false);
    FOVEAL_UNROLL
    for (int level = 0; level < kPrefixLevels; ++level) {
      const int owner = runs.owners[level], tokens = level < runs.count ? s.q_len : 0;
      FOVEAL_UNROLL
      for (int i = 0; i < kPrefixLevels; ++i) {
        sums[i] += owner < own.owners[i] || (owner == own.owners[i] && other < ptx::cta()) ? tokens : 0;
      }
      sums[kPrefixLevels] += owner < ptx::cta() ? tokens : 0;
      sums[kPrefixLevels + 1] += owner == ptx::cta() ? tokens : 0;
    }
  }
  auto& of_warps = ptx::shared_memory<int[Variant::kSums][Variant::kWarps]>();
  FOVEAL_UNROLL
  for (int i = 0; i < Variant::kSums; ++i) {
    const int sum = ptx::redux_add(sums[i]);
    if (ptx::lane() == 0) of_warps[i][ptx::thread() / 32] = sum;
  }
  ptx::syncthreads();
  FOVEAL_UNROLL
  for (int i = 0; i < Variant::kSums; ++i) {
    sums[i] = ptx::redux_add(ptx::lane() < Variant::kWarps ? of_warps[i][ptx::lane()] : 0);
  }
}

// The last owner also lists the parts that no run needs, as empty ones.
template <class T>
FOVEAL_INLINE void list_parts(const rules::Problem& p, const rules::RunWorkspace& work, int owner, Range rows) {
  const bool is_last = owner == p.batch - 1;
  const int first = work.first_part(owner, rows.begin),
            end = is_last ? work.parts : work.first_part(owner + 1, rows.end);
  FOVEAL_NO_UNROLL
  for (int part = first + ptx::thread(); part < end; part += T::kThreads) {
    const int row = min(rows.begin + (part - first) * work.part_tokens, rows.end);
    const Range keys = row < rows.end ? rules::run_keys(p, owner, rules::owned_level(p, owner)) : Range{0, 0};
    work.offsets[part] = row, work.begins[part] = keys.begin, work.ends[part] = keys.end, work.owners[part] = owner;
  }
  if (is_last && ptx::thread() == 0) work.offsets[work.parts] = rows.end;
}

// A CTA takes one sequence.
template <class T>
FOVEAL_INLINE void gather(const rules::Problem& p, const rules::RunWorkspace& work) {
  const rules::Sequence s = rules::sequence_of(T::kFeatures, p, ptx::cta());
  const auto runs = rules::SharedRuns::of(p, s, false);
  int sums[Variant::kSums] = {};
  count_rows<T>(p, runs, sums);

  list_parts<T>(p, work, s.index, {sums[kPrefixLevels], sums[kPrefixLevels] + sums[kPrefixLevels + 1]});
  if (ptx::thread() == 0) {
    work.own_keys[s.index] = runs.end;
    FOVEAL_UNROLL
    for (int level = 0; level < kPrefixLevels; ++level) {
      work.rows[s.index * kPrefixLevels + level] = level < runs.count ? sums[level] : rules::RunWorkspace::kNoRow;
    }
  }
  const int chunks = p.dim / 8, all = runs.count > 0 ? s.q_len * p.heads * chunks : 0;
  for (int i = ptx::thread(); i < all; i += T::kThreads) {
    const int row = quotient(i, chunks), byte = 16 * (i - row * chunks);
    const int token = quotient(row, p.heads), head = row - token * p.heads;
    const uint4 x = *reinterpret_cast<const uint4*>(p.q.row(s.index, s.q_start + token, head) + byte);
    FOVEAL_UNROLL
    for (int level = 0; level < kPrefixLevels; ++level) {
      if (level < runs.count) *reinterpret_cast<uint4*>(work.q.row(0, sums[level] + token, head) + byte) = x;
    }
  }
}

// A warp takes one head of one sequence. The last part of a row is its own.
template <class T>
FOVEAL_INLINE void merge(const rules::Problem& p, const rules::RunWorkspace& work) {
  using Quad = Channels<T::kVariant.element, 4>;
  const int head = ptx::cta(1) * Variant::kWarps + ptx::thread() / 32;
  int rows[kPrefixLevels];
  FOVEAL_UNROLL
  for (int level = 0; level < kPrefixLevels; ++level) rows[level] = work.rows[ptx::cta() * kPrefixLevels + level];
  if (rows[0] == rules::RunWorkspace::kNoRow || head >= p.heads) return;

  const rules::Sequence s = rules::sequence_of(T::kFeatures, p, ptx::cta());
  FOVEAL_NO_UNROLL
  for (int token = 0; token < s.q_len; ++token) {
    const auto exists = [&](int part) { return part == kPrefixLevels || rows[part] != rules::RunWorkspace::kNoRow; };
    const auto row_of = [&](int part, const rules::View& own, const rules::View& shared) {
      return part == kPrefixLevels ? own.row(s.index, s.q_start + token, head)
                                   : shared.row(0, rows[part] + token, head);
    };
    float lses[kPrefixLevels + 1], factors[kPrefixLevels + 1], sum = 0;
    FOVEAL_UNROLL
    for (int part = 0; part <= kPrefixLevels; ++part) {
      lses[part] = exists(part) ? load_element<Element::kFloat32>(row_of(part, p.lse, work.lse)) : -kInfinity;
    }
    const float top = rules::merge_parts<Math<Element::kFloat32>>(
        kPrefixLevels + 1, kLog2E, [&](int part) { return lses[part]; },
        [&](int part, float factor) { sum += factors[part] = factor; });

    for (int byte = Quad::kBytes * ptx::lane(); byte < 2 * p.v_dim; byte += 32 * Quad::kBytes) {
      float total[4] = {};
      FOVEAL_UNROLL
      for (int part = 0; part <= kPrefixLevels; ++part) {
        float x[4];
        (exists(part) ? Quad::load(row_of(part, p.out, work.out) + byte) : Quad{}).unpack(x);
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) total[i] = ptx::fma(sum == 0 ? 0 : factors[part] / sum, x[i], total[i]);
      }
      Quad::pack(total).store(row_of(kPrefixLevels, p.out, work.out) + byte);
    }
    ptx::syncwarp();
    if (ptx::lane() == 0) {
      store_element<Element::kFloat32>(row_of(kPrefixLevels, p.lse, work.lse), top + ptx::lg2(sum) * kLn2);
    }
  }
}

template <class T>
FOVEAL_INLINE void kernel(const Params& params) {
  if constexpr (T::kVariant.pass == PrefixPass::kSearch) {
    ptx::shared_memory<rules::PrefixSearch>().run(params.search, ptx::cta() * T::kThreads, WholeCta{});
  } else {
    if constexpr (T::kVariant.pdl) {
      ptx::griddep_wait();
      ptx::griddep_launch_dependents();
    }
    T::kVariant.pass == PrefixPass::kGather ? gather<T>(params.problem, params.work)
                                            : merge<T>(params.problem, params.work);
  }
}

}  // namespace foveal::cuda::prefixes
