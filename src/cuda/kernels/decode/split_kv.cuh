// From the partial results of teams and CTAs to the output. Parts always meet in the order of their indices, so timing
// cannot change a bit.
#pragma once

#include "cuda/device/channels.cuh"
#include "cuda/device/ptx/cluster.cuh"
#include "cuda/kernels/decode/scheduler.cuh"
#include "cuda/kernels/decode/warp_attention.cuh"

namespace foveal::cuda::decoding {

// Four channels of a PartialRow.
struct Partial {
  float4 values{};
  float row_max = rules::kNoScore, sum = 0;

  static Partial of(const PartialRow& row, int quad) {
    const float2 totals = *reinterpret_cast<const float2*>(&row.totals);
    return {row.values[quad], totals.x, totals.y};
  }
  float4 totals() const { return {row_max, sum, 0, 0}; }

  // The thread with the last quad writes the totals.
  void store(PartialRow& row, int quad) const {
    row.values[quad] = values;
    if (quad == kQuads - 1) row.totals = totals();
  }
};

// All parts are loaded before any is used, so that their latencies overlap.
template <int kCount, class PartAt>
FOVEAL_INLINE Partial combine(const rules::Problem& p, PartAt part_at) {
  Partial parts[kCount], total;
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) parts[i] = part_at(i);
  FOVEAL_UNROLL
  for (const Partial& part : parts) total.row_max = ptx::fmax(total.row_max, part.row_max);
  FOVEAL_UNROLL
  for (const Partial& part : parts) {
    const float w = weight_of(p, part.row_max, total.row_max);
    const float4 a = part.values, b = total.values;
    total.values = {ptx::fma(w, a.x, b.x), ptx::fma(w, a.y, b.y), ptx::fma(w, a.z, b.z), ptx::fma(w, a.w, b.w)};
    total.sum = ptx::fma(w, part.sum, total.sum);
  }
  return total;
}

// The four lanes that have a block of NVFP4 agree on its scale, so then whole warps call write_output. These give the
// end of a loop over the quads of some rows, and say whether a row in that loop exists.
constexpr bool kWritesBlocks = kFeatures.output == Element::kNvfp4;
inline int quads_of(int rows) { return kWritesBlocks ? round_up(rows * kQuads, 32) : rows * kQuads; }
inline bool is_among(int row, int rows) { return !kWritesBlocks || row < rows; }

FOVEAL_INLINE void write_block(const RowBlock& block, const rules::Sequence& s, Query query, int quad,
                               const float (&x)[4], bool exists) {
  float largest = rules::larger_magnitude(rules::larger_magnitude(x[0], x[1]), rules::larger_magnitude(x[2], x[3]));
  FOVEAL_UNROLL
  for (int other = 1; other < 4; other *= 2) largest = rules::larger_magnitude(largest, ptx::shfl_xor(largest, other));
  if (!exists) return;
  const Nvfp4Scale scale = Nvfp4Scale::of(largest);
  const int token = s.q_start + query.token;
  const u32 codes = scale.pack(x[0], x[1]) | scale.pack(x[2], x[3]) << 8;
  reinterpret_cast<u16*>(row_of(block.p.out, s.index, token, query.head))[quad] = static_cast<u16>(codes);
  if (quad % 4 == 0) *rules::nvfp4_scale_address(block.p, s.index, token, query.head, 4 * quad) = scale.code;
}

FOVEAL_INLINE void write_output(const RowBlock& block, const rules::Sequence& s, int row, int quad, Partial total,
                                bool exists) {
  const rules::Problem& p = block.p;
  const auto [token, head] = block.query(exists ? row : 0);
  const auto [factor, lse] = rules::finish_row<Math<kType>>(kFeatures, p, head, total.row_max, total.sum);
  float x[4] = {total.values.x, total.values.y, total.values.z, total.values.w};
  FOVEAL_UNROLL
  for (float& value : x) {
    value = factor == 0 ? 0 : value * factor;
    if constexpr (k8BitCache) value *= block.v_scale;
    if constexpr (kFeatures.output != Element::kNone) value *= rules::output_scale(p);
  }
  if constexpr (kWritesBlocks) {
    write_block(block, s, {token, head}, quad, x, exists);
  } else {
    using Quad = Channels<kWritesBlocks ? kType : kFeatures.output_element(), 4>;
    Quad::pack(x).store(row_of(p.out, s.index, s.q_start + token, head) + Quad::kBytes * quad);
  }
  if (exists && p.lse.data && quad == 0)
    *reinterpret_cast<float*>(row_of(p.lse, s.index, s.q_start + token, head)) = lse;
}

// The CTAs of a cluster send each row to the inbox of the one that merges it. This needs no fence.
struct ClusterMerge {
  static int own_rows(int rows) { return (rows + kCluster - 1 - ptx::cta(0)) / static_cast<u32>(kCluster); }

  // Every thread must call ptx::cluster_wait between this and `send`.
  static void open(Inbox& inbox, int rows) {
    if (ptx::thread() == 0) ptx::mbarrier_init_expect_tx(inbox.barrier, own_rows(rows) * sizeof(inbox.rows[0]));
    ptx::syncwarp();
    ptx::cluster_arrive();
  }

  static void send(Inbox& inbox, u32 row, int quad, const Partial& part) {
    const auto send_to = [&](float4& to, float4 x) {
      const uint4 bits{ptx::as_bits(x.x), ptx::as_bits(x.y), ptx::as_bits(x.z), ptx::as_bits(x.w)};
      ptx::st_async(row % kCluster, reinterpret_cast<uint4&>(to), inbox.barrier, bits);
    };
    PartialRow& to = inbox.rows[row / kCluster][ptx::cta(0)];
    send_to(to.values[quad], part.values);
    if (quad == 0) send_to(to.totals, part.totals());
  }

  FOVEAL_INLINE static void merge(const RowBlock& block, const KvSplit& split, Inbox& inbox, int rows) {
    FOVEAL_NO_UNROLL
    for (u32 i = ptx::thread(); i < static_cast<u32>(quads_of(own_rows(rows))); i += kThreads) {
      const bool exists = is_among(i / kQuads, own_rows(rows));
      const int own_row = exists ? i / kQuads : 0, quad = i % kQuads;
      ptx::mbarrier_wait_cluster(inbox.barrier);
      const auto part_at = [&](int cta) { return Partial::of(inbox.rows[own_row][cta], quad); };
      write_output(block, split.sequence, own_row * kCluster + ptx::cta(0), quad, combine<kCluster>(block.p, part_at),
                   exists);
    }
  }
};

// The CTAs that share a sequence meet in the workspace, as a tree: the last of every kFanIn to arrive merges them, and
// goes on to the next level. No CTA ever waits for another.
struct WorkspaceMerge {
  static constexpr int kFanIn = 16;

  static int cta_in_grid(int share) { return (ptx::cta(2) * ptx::ctas(1) + ptx::cta(1)) * ptx::ctas(0) + share; }

  // The rows of the sequence's piece number `split`. A CTA may end one sequence and begin another, so it has two sets.
  static PartialRow* rows_of(const RowBlock& block, const KvSplit& split, int split_index) {
    auto* all = reinterpret_cast<PartialRow*>(block.params.partials);
    return all + (2 * cta_in_grid(split.first_cta + split_index) + (split_index == 0)) * kRows;
  }

  // A group counts in the name of its second member, which is second in no other group.
  static bool arrives_last(const RowBlock& block, const KvSplit& split, int second, u32 members) {
    u32* counter = &block.params.counters->arrivals[cta_in_grid(split.first_cta + second)];
    ptx::syncthreads();
    return ptx::syncthreads_or(ptx::thread() == 0 && ptx::atom_inc_acq_rel(counter, members - 1) == members - 1);
  }

  FOVEAL_INLINE static void merge(const RowBlock& block, const KvSplit& split, int rows) {
    int first = ptx::cta(0) - split.first_cta;
    FOVEAL_NO_UNROLL
    for (int level = 0; 1 << 4 * level < split.ctas; ++level) {
      const int spacing = 1 << 4 * level;
      first &= -(kFanIn * spacing);
      const int members = min(((split.ctas - first - 1) >> 4 * level) + 1, kFanIn);
      if (members == 1) continue;
      if (!arrives_last(block, split, first + spacing, members)) return;

      FOVEAL_NO_UNROLL
      for (int done = 0; done < rows * kQuads; done += kThreads) {
        const u32 i = done + ptx::thread();
        const int row = i / kQuads, quad = i % kQuads;
        PartialRow& own = rows_of(block, split, first)[min(row, rows - 1)];
        const PartialRow* others = &own - (first == 0) * kRows;
        const Partial total = combine<kFanIn>(block.p, [&](int member) {
          return member < members ? Partial::of(member ? others[2 * kRows * spacing * member] : own, quad) : Partial{};
        });
        if (kFanIn * spacing >= split.ctas) {
          if (kWritesBlocks || row < rows) write_output(block, split.sequence, row, quad, total, is_among(row, rows));
        } else {
          ptx::syncthreads();  // the result replaces the first member, whose totals other threads read
          if (row < rows) total.store(own, quad);
        }
      }
    }
  }
};

// Merges the teams, a row tile at a time, and then the CTAs. Once it returns, no warp reads q or the new tile.
FOVEAL_INLINE void finish(const RowBlock& block, const KvSplit& split, const WarpAttention& attention, Shared& shared) {
  const int rows = block.rows_of(split.sequence.q_len);
  FOVEAL_NO_UNROLL
  for (int n = 0; n < kRowTiles; ++n) {
    if (n > 0) {
      if (kTileRows * n >= rows) break;
      ptx::syncthreads();
    }
    attention.save(n, shared.of_group[warp_group()].rows);
    ptx::syncthreads();
    const int tile_rows = min(rows - kTileRows * n, kTileRows);
    FOVEAL_NO_UNROLL
    for (int i = ptx::thread(); i < quads_of(tile_rows); i += kThreads) {
      const bool exists = is_among(static_cast<u32>(i) / kQuads, tile_rows);
      const int in_tile = exists ? static_cast<u32>(i) / kQuads : 0, quad = static_cast<u32>(i) % kQuads;
      const int row = kTileRows * n + in_tile;
      const Partial part =
          combine<kWarpGroups>(block.p, [&](int t) { return Partial::of(shared.of_group[t].rows[in_tile], quad); });
      if constexpr (kCluster > 1) {
        if (exists) ClusterMerge::send(shared.inbox, row, quad, part);
      } else if (split.ctas > 1) {
        if (exists) part.store(WorkspaceMerge::rows_of(block, split, ptx::cta(0) - split.first_cta)[row], quad);
      } else {
        write_output(block, split.sequence, row, quad, part, exists);
      }
    }
  }
  if constexpr (kCluster > 1) {
    ClusterMerge::merge(block, split, shared.inbox, rows);
  } else {
    WorkspaceMerge::merge(block, split, rows);
  }
}

}  // namespace foveal::cuda::decoding
