// Split-KV under a StepPlan. Splits save their rows to the workspace, and after the last piece all CTAs share the
// merge. Splits are always merged in the same order.
#pragma once

#include "cuda/device/cache_format.cuh"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/pipeline.cuh"
#include "cuda/device/step_plan.cuh"

namespace foveal::cuda {

// A partial row is its row max and row sum, and then each 16 channels as the four quads that lanes hold of them.
template <class T>
FOVEAL_INLINE float4* partial_row(const PersistentParams& params, int row) {
  return reinterpret_cast<float4*>(params.partials + i64{row} * partial_row_bytes(T::kVariant.v_dim));
}
FOVEAL_INLINE int own_quad(int channel) { return 2 + channel / 4 + ptx::lane() % 4; }

// The accumulator of a thread's own `row` that comes `nth` in the quad of channels from 16 * block on.
constexpr int in_quad(int block, int row, int nth) { return 8 * block + 2 * row + nth / 2 * 4 + nth % 2; }

// Stores a warp's rows of a packed work tile, from its row `first_row` on. The row sums have been reduced.
template <class T, int kCount>
FOVEAL_INLINE void store_piece(const PersistentParams& params, const WorkTile& work, int first_row, int first_channel,
                               const MmaSoftmax& softmax, float (&o)[kCount]) {
  rules::Problem p = params.problem;
  if constexpr (T::kVariant.folds_scales()) {
    p.scale *= work.k_scale;
    scale_rows<MmaLayout>(o, {work.v_scale, work.v_scale});
  }
  const Range rows{-first_row, work.row_end - first_row};
  const int first_partial = ptx::warp_uniform(work.first_partial);
  if (first_partial == WorkTile::kWhole) {
    const Destination<Packing::kBoth> to{.sequence = work.sequence.index,
                                         .map = params.packed.map({work.sequence.q_start, work.head}, first_row),
                                         .rows = rows,
                                         .channels = {first_channel, min(first_channel + 2 * kCount, p.v_dim)},
                                         .faulty = false};
    return store_rows<T, true>(p, to, softmax, o);
  }
  const auto bits = [&](int i) { return i < kCount ? ptx::as_bits(o[i]) : 0; };
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const bool exists = rows.contains(MmaLayout::row(row));
    float4* to = partial_row<T>(params, first_partial + first_row + MmaLayout::row(row));
    ptx::st_global_if(exists & (first_channel + MmaLayout::first_column() == 0), to,
                      uint2{ptx::as_bits(softmax.row_max[row]), ptx::as_bits(softmax.row_sum[row])});
    FOVEAL_UNROLL
    for (int block = 0; 8 * block < kCount; ++block) {
      ptx::st_global_if(exists, to + own_quad(first_channel) + 4 * block,
                        uint4{bits(in_quad(block, row, 0)), bits(in_quad(block, row, 1)), bits(in_quad(block, row, 2)),
                              bits(in_quad(block, row, 3))});
    }
  }
}

// A warp's task is a merge tile of one column, by kChannels, or by all channels if there are tiles enough.
template <class T>
class StepMerge {
 public:
  FOVEAL_INLINE explicit StepMerge(const PersistentParams& params) : params_(params), packed_(params.packed) {}

  // `warp` is one of kWarps in each CTA.
  template <int kWarps>
  FOVEAL_INLINE void run(int warp) const {
    const int blocks = blocks_of(params_);
    const int own_tiles = ptx::lane() < blocks ? plan().counts[kMergeTiles * blocks + ptx::lane()] : 0;
    const int all_tiles = ptx::redux_add(own_tiles), warps = kWarps * ptx::ctas();
    const int chunks = ceil_div(params_.problem.v_dim, kChannels);
    const int task_chunks = min(int(ceil_div<u32>(all_tiles * chunks, warps)), chunks);
    const int tile_tasks = ceil_div<u32>(chunks, max(task_chunks, 1));
    FOVEAL_NO_UNROLL
    for (int task = warp * ptx::ctas() + ptx::cta(); task < all_tiles * tile_tasks; task += warps) {
      const Holder block = Holder::of(quotient(task, tile_tasks), own_tiles);
      const rules::Sequence s = sequence_of_lane<T>(params_.problem, block.lane);
      const Extent<T> extent = Extent<T>::of(params_, s);
      const Holder holder = Holder::of(block.rest, extent.merge_tiles(packed_, plan().piece_keys));
      const PartialRows partials =
          PartialRows::of(params_, plan(), block.lane, holder.lane, extent).of_lane(holder.lane);
      const int tiles = ceil_div(partials.rows.size(), kMergeRows), column = quotient(holder.rest, tiles);
      const int first_row = partials.rows.begin + (holder.rest - column * tiles) * kMergeRows;
      const auto map = packed_.map({ptx::shfl(s.q_start, holder.lane), column * packed_.heads}, first_row);
      FOVEAL_NO_UNROLL
      for (int chunk = task - quotient(task, tile_tasks) * tile_tasks; chunk < chunks; chunk += tile_tasks) {
        merge({.sequence = 32 * block.lane + holder.lane,
               .map = map,
               .rows = {0, partials.rows.end - first_row},
               .channels = {chunk * kChannels, min((chunk + 1) * kChannels, params_.problem.v_dim)},
               .faulty = false},
              partials, column);
      }
    }
  }

 private:
  static constexpr int kChannels = 32, kCount = kChannels / 2;
  static constexpr int kInFlight = T::kConsumerRegisters >= 208 ? 6 : 4;  // splits whose loads overlap

  struct Part {
    MmaSoftmax softmax;
    float o[kCount] = {};
  };

  FOVEAL_INLINE static const StepPlan& plan() { return T::shared().plan; }

  FOVEAL_INLINE void merge(const Destination<Packing::kBoth>& to, const PartialRows& partials, int column) const {
    rules::Problem p = params_.problem;
    if (T::kVariant.folds_scales())
      p.scale *= Cache<T>::scale(p, quotient(to.map.origin.head, p.group), rules::Kv::kKey);
    ptx::mbarrier_wait(T::pipeline().all_saved, 0);
    Part total;
    FOVEAL_NO_UNROLL
    for (int first = 0; first < partials.splits; first += kInFlight) {
      Part parts[kInFlight];
      FOVEAL_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < partials.splits) load(parts[i], to, partials.origin(column, first + i) + to.map.first_row);
      }
      FOVEAL_UNROLL
      for (const Part& part : parts) {
        const MergeFactors factors = total.softmax.merge(part.softmax, rules::scale_log2(T::kFeatures, p));
        FOVEAL_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const int row = MmaLayout::row_of(i);
          total.o[i] = ptx::fma(part.o[i], factors.other[row], total.o[i] * factors.own[row]);
        }
      }
    }
    store_rows<T, true>(p, to, total.softmax, total.o);
  }

  FOVEAL_INLINE void load(Part& part, const Destination<Packing::kBoth>& to, int first_partial) const {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      if (!to.rows.contains(MmaLayout::row(row))) continue;
      const float4* from = partial_row<T>(params_, first_partial + MmaLayout::row(row));
      const float2 totals = ptx::ld_cg(reinterpret_cast<const float2*>(from));
      part.softmax.row_max[row] = totals.x, part.softmax.row_sum[row] = totals.y;
      FOVEAL_UNROLL
      for (int block = 0; block < kChannels / 16; ++block) {
        if (T::kVariant.v_dim % kChannels != 0 && 16 * block >= to.channels.size()) break;
        const float4 quad = ptx::ld_cg(from + own_quad(to.channels.begin) + 4 * block);
        part.o[in_quad(block, row, 0)] = quad.x, part.o[in_quad(block, row, 1)] = quad.y;
        part.o[in_quad(block, row, 2)] = quad.z, part.o[in_quad(block, row, 3)] = quad.w;
      }
    }
  }

  const PersistentParams& params_;
  const PackedRows& packed_;
};

}  // namespace foveal::cuda
