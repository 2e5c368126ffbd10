// Takes the pieces of a StepPlan by ticket. A whole warp runs this.
#pragma once

#include "cuda/device/pipeline.cuh"
#include "cuda/device/step_plan.cuh"
#include "rules/key_list.h"

namespace foveal::cuda {

template <class T>
class StepScheduler {
 public:
  FOVEAL_INLINE explicit StepScheduler(const PersistentParams& params) : params_(params), packed_(params.packed) {}

  // Returns false once there are no more.
  FOVEAL_INLINE bool next(WorkTile& work) {
    const int blocks = blocks_of(params_), cells = kClasses * blocks;
    if (first_cell_ >= cells) return false;
    const int ticket = taken_ == 0 ? plan().first_ticket : take_ticket();
    // Tickets only grow, so the search goes on from where it stopped.
    FOVEAL_NO_UNROLL
    for (; first_cell_ < cells; first_cell_ += 32) {
      const int own = first_cell_ + ptx::lane();
      const Holder cell = Holder::of(ticket - tickets_before_, own < cells ? plan().counts[own] : 0);
      if (cell.lane >= 0) {
        const int of_class = quotient(first_cell_ + cell.lane, blocks);
        find_piece(work, of_class, first_cell_ + cell.lane - of_class * blocks, cell.rest);
        ++taken_;
        return true;
      }
      tickets_before_ = ticket - cell.rest;
    }
    return false;
  }

  // After the CTA's last piece. Arrives on `all_saved` once every CTA's partial results can be read. This waits only
  // for pieces that running CTAs have taken, so the CTAs need not all be resident.
  FOVEAL_INLINE void finish(ptx::Mbarrier& all_saved) const {
    Counters& counters = *params_.counters;
    const int blocks = blocks_of(params_);
    const bool merges = ptx::vote_any(ptx::lane() < blocks && plan().counts[kMergeTiles * blocks + ptx::lane()] > 0);
    if (ptx::lane() != 0) return;
    if (merges) {
      ptx::red_add_release(&counters.finished, taken_);
      while (ptx::ld_acquire(&counters.finished) != u32(tickets_before_)) continue;
      ptx::mbarrier_arrive(all_saved);
    }
    const u32 last = ptx::ctas() - 1;
    if (ptx::atom_inc_acq_rel(&counters.departures, last) == last) counters.tickets = counters.finished = 0;
  }

 private:
  FOVEAL_INLINE static const StepPlan& plan() { return T::shared().plan; }

  FOVEAL_INLINE int take_ticket() const {
    return ptx::warp_uniform(int(ptx::lane() == 0 ? ptx::atom_add(&params_.counters->tickets, 1) : 0));
  }

  FOVEAL_INLINE void find_piece(WorkTile& work, int of_class, int block, int ticket) const {
    const rules::Sequence s = sequence_of_lane<T>(params_.problem, block);
    const Extent<T> extent = Extent<T>::of(params_, s);
    const auto [splits, whole] = extent.members(packed_, plan().piece_keys, of_class);
    const int members = splits + whole.size(), split_tiles = extent.cut(packed_, plan().piece_keys).tiles;
    const Holder holder = Holder::of(ticket, packed_.columns * members);
    const PartialRows partials = PartialRows::of(params_, plan(), block, holder.lane, extent);
    if (ptx::lane() != holder.lane) return;

    const int column = quotient(holder.rest, members), member = holder.rest - column * members;
    const bool is_split = member < splits;
    const int split = quotient(member, max(split_tiles, 1));
    const int from_last = is_split ? member - split * split_tiles : whole.begin + member - splits;
    const Range rows = extent.rows_of(packed_, extent.tiles - 1 - from_last);
    KeyTiles tiles = key_tiles(s, column * packed_.heads, rows);
    if (is_split) keep_split(tiles, split, partials.splits);
    work = {.tiles = tiles,
            .sequence = s,
            .head = column * packed_.heads,
            .first_row = rows.begin,
            .row_end = rows.end,
            .first_partial = is_split ? partials.origin(column, split) : WorkTile::kWhole};
  }

  FOVEAL_INLINE KeyTiles key_tiles(const rules::Sequence& s, int head, Range rows) const {
    const rules::Problem& p = params_.problem;
    const Range tokens{packed_.by_heads.divide(max(rows.begin, 0)), packed_.by_heads.divide(rows.end - 1) + 1};
    if constexpr (T::kFeatures.listed()) {
      const int places = rules::KeyList(T::kFeatures, p, s, head, tokens.begin).places();
      return {{{0, places}, 0}, 0, max(Extent<T>::steps_of(places), 1)};
    }
    return T::kVariant.key_tiles(p, s, tokens, T::kBoxed ? params_.box_keys : T::kTileKeys);
  }

  // A split that gets no key tile still has a partial result to write, so it takes a tile of no keys.
  FOVEAL_INLINE static void keep_split(KeyTiles& tiles, int split, int splits) {
    const int begin = quotient(tiles.count * split, splits), end = quotient(tiles.count * (split + 1), splits);
    tiles.first_key += begin * T::kTileKeys;
    tiles.count = end - begin;
    if (tiles.count == 0) tiles = {{{0, 0}, 0}, 0, 1};
  }

  const PersistentParams& params_;
  const PackedRows& packed_;
  int taken_ = 0;
  int first_cell_ = 0, tickets_before_ = 0;  // a cell is one class of one block of sequences
};

}  // namespace foveal::cuda
