// Split-KV and the epilogue: merges the partial results of warp groups and CTAs, and stores the output. Parts are
// always merged in the order of their indices, so timing cannot change a bit.
#pragma once

#include "cuda/device/channels.cuh"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/ptx/cluster.cuh"
#include "cuda/kernels/decode/scheduler.cuh"
#include "cuda/kernels/decode/warp_attention.cuh"

namespace foveal::cuda::decode {

// Four channels of a PartialRow.
template <class T>
struct Partial {
  float4 o{};
  float row_max = rules::kNoScore, row_sum = 0;

  static Partial of(const PartialRow<T>& row, int quad) {
    const float2 totals = *reinterpret_cast<const float2*>(&row.totals);
    return {row.o[quad], totals.x, totals.y};
  }
  float4 totals() const { return {row_max, row_sum, 0, 0}; }

  // The thread with the last quad writes the totals.
  void store(PartialRow<T>& row, int quad) const {
    row.o[quad] = o;
    if (quad == T::kQuads - 1) row.totals = totals();
  }
};

// All parts are loaded before any is used, so that their latencies overlap.
template <class T, int kCount, class PartAt>
FOVEAL_INLINE Partial<T> combine(const rules::Problem& p, PartAt part_at) {
  Partial<T> parts[kCount], total;
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) parts[i] = part_at(i);
  const auto add = [&](int i, float w) {
    const float4 a = parts[i].o, b = total.o;
    total.o = {ptx::fma(w, a.x, b.x), ptx::fma(w, a.y, b.y), ptx::fma(w, a.z, b.z), ptx::fma(w, a.w, b.w)};
    total.row_sum = ptx::fma(w, parts[i].row_sum, total.row_sum);
  };
  total.row_max = rules::merge_parts<Math<T::kType>>(
      kCount, rules::scale_log2(T::kFeatures, p), [&](int i) { return parts[i].row_max; }, add);
  return total;
}

// The four lanes that have a block of NVFP4 must agree on its scale, so then whole warps call write_output. quads_of
// gives the end of a loop over the quads of some rows, and is_among says whether a row in that loop exists.
template <class T>
constexpr bool kWritesNvfp4 = T::kFeatures.output == Element::kNvfp4;
template <class T>
inline int quads_of(int rows) {
  return kWritesNvfp4<T> ? round_up(rows * T::kQuads, 32) : rows * T::kQuads;
}
template <class T>
inline bool is_among(int row, int rows) {
  return !kWritesNvfp4<T> || row < rows;
}

template <class T>
FOVEAL_INLINE void write_block(const RowBlock<T>& block, const rules::Sequence& s, Query query, int quad,
                               const float (&x)[4], bool exists) {
  const Nvfp4Scale scale = nvfp4_scale_of(x[0], x[1], x[2], x[3]);
  if (!exists) return;
  const int token = s.q_start + query.token;
  const u32 codes = scale.pack(x[0], x[1]) | scale.pack(x[2], x[3]) << 8;
  reinterpret_cast<u16*>(row_of(block.p.out, s.index, token, query.head))[quad] = static_cast<u16>(codes);
  if (quad % 4 == 0) *rules::nvfp4_scale_address(block.p, s.index, token, query.head, 4 * quad) = scale.code;
}

template <class T>
FOVEAL_INLINE void write_output(const RowBlock<T>& block, const rules::Sequence& s, int row, int quad, Partial<T> total,
                                bool exists) {
  const rules::Problem& p = block.p;
  const auto [token, head] = block.query(exists ? row : 0);
  const float factor =
      finish_row<T>(p, s.index, {s.q_start + token, head}, total.row_max, total.row_sum, true, exists && quad == 0);
  float x[4] = {total.o.x, total.o.y, total.o.z, total.o.w};
  if constexpr (T::kFeatures.gate != Element::kNone) {
    apply_gate<T, 4>(p, p.gate.row(s.index, s.q_start + token, head), 4 * quad, T::kValueDim, x);
  }
  FOVEAL_UNROLL
  for (float& value : x) {
    value = factor == 0 ? 0 : value * factor;
    if constexpr (T::kNvfp4Cache) value *= kNvfp4Shortfall;
    if constexpr (T::kVariant.cache().quantized()) value *= block.v_scale;
    if constexpr (T::kFeatures.output != Element::kNone) value *= rules::output_scale(p);
  }
  if constexpr (kWritesNvfp4<T>) {
    write_block(block, s, {token, head}, quad, x, exists);
  } else {
    using Quad = Channels<kWritesNvfp4<T> ? T::kType : T::kFeatures.output_element(), 4>;
    Quad::pack(x).store(row_of(p.out, s.index, s.q_start + token, head) + Quad::kBytes * quad);
  }
}

// The CTAs of a cluster send each row to the inbox of the CTA that merges the row. This needs no fence.
template <class T>
struct ClusterMerge {
  static int own_rows(int rows) { return (rows + T::kCluster - 1 - ptx::cta(0)) / static_cast<u32>(T::kCluster); }

  // Every thread must call ptx::cluster_wait between this and `send`.
  static void open(Inbox<T>& inbox, int rows) {
    if (ptx::thread() == 0) ptx::mbarrier_init_expect_tx(inbox.barrier, own_rows(rows) * sizeof(inbox.rows[0]));
    ptx::syncwarp();
    ptx::cluster_arrive();
  }

  static void send(Inbox<T>& inbox, u32 row, int quad, const Partial<T>& part) {
    const auto send_to = [&](float4& to, float4 x) {
      const uint4 bits{ptx::as_bits(x.x), ptx::as_bits(x.y), ptx::as_bits(x.z), ptx::as_bits(x.w)};
      ptx::st_async(row % T::kCluster, reinterpret_cast<uint4&>(to), inbox.barrier, bits);
    };
    PartialRow<T>& to = inbox.rows[row / T::kCluster][ptx::cta(0)];
    send_to(to.o[quad], part.o);
    if (quad == 0) send_to(to.totals, part.totals());
  }

  FOVEAL_INLINE static void merge(const RowBlock<T>& block, const KvSplit& split, Inbox<T>& inbox, int rows) {
    FOVEAL_NO_UNROLL
    for (u32 i = ptx::thread(); i < static_cast<u32>(quads_of<T>(own_rows(rows))); i += T::kThreads) {
      const bool exists = is_among<T>(i / T::kQuads, own_rows(rows));
      const int own_row = exists ? i / T::kQuads : 0, quad = i % T::kQuads;
      ptx::mbarrier_wait_cluster(inbox.barrier);
      const auto part_at = [&](int cta) { return Partial<T>::of(inbox.rows[own_row][cta], quad); };
      write_output(block, split.sequence, own_row * T::kCluster + ptx::cta(0), quad,
                   combine<T, T::kCluster>(block.p, part_at), exists);
    }
  }
};

// The CTAs that share a sequence merge in the workspace, as a tree: the last of every kFanIn to arrive merges them, and
// goes on to the next level. No CTA ever waits for another.
template <class T>
struct WorkspaceMerge {
  static constexpr int kFanIn = 16;

  static int cta_in_grid(int share) { return (ptx::cta(2) * ptx::ctas(1) + ptx::cta(1)) * ptx::ctas(0) + share; }

  // The rows of one of the sequence's splits. A CTA may end one sequence and begin another, so it has two sets.
  static PartialRow<T>* rows_of(const RowBlock<T>& block, const KvSplit& split, int split_index) {
    auto* all = reinterpret_cast<PartialRow<T>*>(block.params.partials);
    return all + (2 * cta_in_grid(split.first_cta + split_index) + (split_index == 0)) * T::kRows;
  }

  // Each merge group uses its second CTA's counter, which is unique across the levels of the tree.
  static bool arrives_last(const RowBlock<T>& block, const KvSplit& split, int second, u32 members) {
    u32* counter = &block.params.counters->arrivals[cta_in_grid(split.first_cta + second)];
    ptx::syncthreads();
    return ptx::syncthreads_or(ptx::thread() == 0 && ptx::atom_inc_acq_rel(counter, members - 1) == members - 1);
  }

  FOVEAL_INLINE static void merge(const RowBlock<T>& block, const KvSplit& split, int rows) {
    int first = ptx::cta(0) - split.first_cta;
    FOVEAL_NO_UNROLL
    for (int level = 0; 1 << 4 * level < split.ctas; ++level) {
      const int spacing = 1 << 4 * level;
      first &= -(kFanIn * spacing);
      const int members = min(((split.ctas - first - 1) >> 4 * level) + 1, kFanIn);
      if (members == 1) continue;
      if (!arrives_last(block, split, first + spacing, members)) return;

      FOVEAL_NO_UNROLL
      for (int done = 0; done < rows * T::kQuads; done += T::kThreads) {
        const u32 i = done + ptx::thread();
        const int row = i / T::kQuads, quad = i % T::kQuads;
        PartialRow<T>& own = rows_of(block, split, first)[min(row, rows - 1)];
        const PartialRow<T>* others = &own - (first == 0) * T::kRows;
        const Partial<T> total = combine<T, kFanIn>(block.p, [&](int member) {
          return member < members ? Partial<T>::of(member ? others[2 * T::kRows * spacing * member] : own, quad)
                                  : Partial<T>{};
        });
        if (kFanIn * spacing >= split.ctas) {
          if (kWritesNvfp4<T> || row < rows)
            write_output(block, split.sequence, row, quad, total, is_among<T>(row, rows));
        } else {
          ptx::syncthreads();  // the result replaces the first member, whose totals other threads read
          if (row < rows) total.store(own, quad);
        }
      }
    }
  }
};

// Merges the warp groups, a row tile at a time, and then the CTAs. Afterwards no warp reads q or the new tile.
template <class T>
FOVEAL_INLINE void epilogue(const RowBlock<T>& block, const KvSplit& split, const WarpAttention<T>& attention,
                            Shared<T>& shared) {
  const int rows = block.rows_of(split.sequence.q_len);
  FOVEAL_NO_UNROLL
  for (int n = 0; n < T::kRowTiles; ++n) {
    if (n > 0) {
      if (kTileRows * n >= rows) break;
      ptx::syncthreads();
    }
    attention.save(n, shared.of_group[warp_group<T>()].rows);
    ptx::syncthreads();
    const int tile_rows = min(rows - kTileRows * n, kTileRows);
    FOVEAL_NO_UNROLL
    for (int i = ptx::thread(); i < quads_of<T>(tile_rows); i += T::kThreads) {
      const bool exists = is_among<T>(static_cast<u32>(i) / T::kQuads, tile_rows);
      const int in_tile = exists ? static_cast<u32>(i) / T::kQuads : 0, quad = static_cast<u32>(i) % T::kQuads;
      const int row = kTileRows * n + in_tile;
      const Partial<T> part = combine<T, T::kWarpGroups>(
          block.p, [&](int t) { return Partial<T>::of(shared.of_group[t].rows[in_tile], quad); });
      if constexpr (T::kCluster > 1) {
        if (exists) ClusterMerge<T>::send(shared.inbox, row, quad, part);
      } else if (split.ctas > 1) {
        if (exists) part.store(WorkspaceMerge<T>::rows_of(block, split, ptx::cta(0) - split.first_cta)[row], quad);
      } else {
        write_output(block, split.sequence, row, quad, part, exists);
      }
    }
  }
  if constexpr (T::kCluster > 1) {
    ClusterMerge<T>::merge(block, split, shared.inbox, rows);
  } else {
    WorkspaceMerge<T>::merge(block, split, rows);
  }
}

}  // namespace foveal::cuda::decode
