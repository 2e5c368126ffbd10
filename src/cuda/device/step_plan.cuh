// The plan of a whole step, which every CTA of a packed kernel makes for itself from the lengths on the device.
//
// A sequence's queries are *rows* of (token, head) pairs, in one *column* for each group of heads. A *piece* is one
// tile of a column's rows, with all of its key tiles or one split of them. Pieces are handed out by *tickets*, from the
// class of the longest to that of the shortest. Within a class the row tiles of a column are neighbours, so that they
// read the same keys at the same time.
#pragma once

#include "cuda/device/persistent.h"
#include "cuda/device/ptx/math.cuh"
#include "cuda/device/ptx/thread.cuh"

namespace foveal::cuda {

// What a plan counts for each sequence. The first kClasses are its tickets in each class.
constexpr int kClasses = 6, kPartialRows = kClasses, kMergeTiles = kClasses + 1, kCounts = kClasses + 2;
constexpr int kMergeRows = 16;  // of a merge tile

struct StepPlan {
  int counts[kCounts * kMostPlannedSequences / 32];  // [count][block of 32 sequences]
  int piece_keys;                                    // that a piece has at most
  int first_ticket;
  bool has_rows_to_fill;
};

// The last `tiles` row tiles of each column are split in `splits`.
struct Cut {
  int tiles, splits;
};

// This lane's sequence in a block of 32. Past the end of the batch, only its index means anything.
template <class T>
FOVEAL_INLINE rules::Sequence sequence_of_lane(const rules::Problem& p, int block) {
  const int index = 32 * block + ptx::lane();
  rules::Sequence s = rules::sequence_of(T::kFeatures, p, min(index, p.batch - 1));
  s.index = index;
  return s;
}

// The work of one sequence. The lengths of its row tiles are estimates, which only order and balance the pieces.
template <class T>
struct Extent {
  int tokens;   // 0 if another kernel takes the sequence
  int tiles;    // of each column's rows
  int longest;  // the keys of the last row tile
  int reach;    // the same with no window. Under a causal mask, each token before the last has one less.

  FOVEAL_INLINE static Extent of(const PersistentParams& params, const rules::Sequence& s) {
    const rules::Problem& p = params.problem;
    const PackedRows& packed = params.packed;
    const int tokens = s.index < p.batch && params.q_lens.contains(s.q_len) ? s.q_len : 0, rows = tokens * packed.heads;
    if constexpr (T::kFeatures.listed()) {
      const int lists = quotient(rows, packed.list_rows), rest = rows - lists * packed.list_rows;
      return {tokens, lists * packed.list_tiles + ceil_div(rest, T::kTileRows), packed.most_keys, 2 * kMaxTokens};
    }
    const int live = max(rules::live_keys(T::kFeatures, p, s).size(), 1);
    return {tokens, ceil_div(rows, T::kTileRows), min(live, packed.most_keys),
            T::kFeatures.right_bound ? live : 2 * kMaxTokens};
  }

  FOVEAL_INLINE static int steps_of(int keys) { return ceil_div<u32>(keys, T::kTileKeys); }

  // How many row tiles have more than this many keys.
  FOVEAL_INLINE int tiles_over(const PackedRows& packed, int keys) const {
    if (longest <= keys) return 0;
    return reach - keys >= tokens || keys == 0 ? tiles
                                               : int(ceil_div<u32>((reach - keys) * packed.heads, T::kTileRows));
  }

  // The key tiles of the last `count` row tiles together.
  FOVEAL_INLINE int steps_of_last(const PackedRows& packed, int count) const {
    const int earlier = packed.by_heads.divide(max(count - 1, 0) * T::kTileRows);
    return count * (steps_of(longest) + steps_of(clamp(reach - earlier, 1, longest))) / 2;
  }

  FOVEAL_INLINE Cut cut(const PackedRows& packed, int piece_keys) const {
    return {tiles_over(packed, piece_keys), int(ceil_div<u32>(longest, piece_keys))};
  }

  // Within a column.
  FOVEAL_INLINE Range rows_of(const PackedRows& packed, int tile) const {
    const int rows = tokens * packed.heads;
    if constexpr (T::kFeatures.listed()) {
      const int list = quotient(tile, packed.list_tiles), start = list * packed.list_rows;
      const int first = start + (tile - list * packed.list_tiles) * T::kTileRows;
      return {first, min(min(first + T::kTileRows, start + packed.list_rows), rows)};
    }
    const int first = T::kVariant.first_row(rows, tile);
    return {first, min(first + T::kTileRows, rows)};
  }

  FOVEAL_INLINE Range split_rows(const PackedRows& packed, Cut cut) const {
    const int rows = tokens * packed.heads;
    if (cut.tiles == 0) return {rows, rows};
    return {T::kFeatures.listed() ? 0 : max(rows_of(packed, tiles - cut.tiles).begin, 0), rows};
  }

  // A column's pieces in one class: the splits, and then the whole tiles, which count from the last.
  struct Members {
    int splits;
    Range whole;
  };
  FOVEAL_INLINE Members members(const PackedRows& packed, int piece_keys, int of_class) const {
    const auto most_keys = [&](int c) { return c == 0 ? piece_keys : (kClasses - c) * quotient(piece_keys, kClasses); };
    const int upper = most_keys(of_class), lower = most_keys(of_class + 1);
    const Cut own = cut(packed, piece_keys);
    const bool has_splits = i64{lower} * own.splits < longest && longest <= i64{upper} * own.splits;
    return {has_splits ? own.tiles * own.splits : 0, {tiles_over(packed, upper), tiles_over(packed, lower)}};
  }

  FOVEAL_INLINE int tickets(const PackedRows& packed, int piece_keys, int of_class) const {
    const Members own = members(packed, piece_keys, of_class);
    return packed.columns * (own.splits + own.whole.size());
  }
  FOVEAL_INLINE int partial_rows(const PackedRows& packed, int piece_keys) const {
    const Cut own = cut(packed, piece_keys);
    return packed.columns * split_rows(packed, own).size() * own.splits;
  }
  FOVEAL_INLINE int merge_tiles(const PackedRows& packed, int piece_keys) const {
    return packed.columns * ceil_div(split_rows(packed, cut(packed, piece_keys)).size(), kMergeRows);
  }
};

FOVEAL_INLINE int blocks_of(const PersistentParams& params) { return ceil_div<u32>(params.problem.batch, 32); }

// The whole CTA runs this, before it has any other use for `Scratch`.
template <class T>
class StepPlanner {
 public:
  static constexpr int kWarps = T::kThreads / 32;

  // Of a column, for one bound on a piece's keys. A piece is *long* if it has over half of those.
  struct alignas(16) Tally {
    int splits, partial_rows, long_pieces, long_steps;
  };
  struct alignas(16) Totals {
    int tiles, steps, longest, needs_fill;
  };
  struct Scratch {
    Extent<T> extents[kMostPlannedSequences];
    Tally tallies[kWarps][32];
    Totals totals[kWarps];
  };

  FOVEAL_INLINE StepPlanner(const PersistentParams& params, Scratch& scratch)
      : params_(params), packed_(params.packed), scratch_(scratch), warp_(ptx::warp_uniform(ptx::thread() / 32)) {}

  FOVEAL_INLINE void make(StepPlan& plan) const {
    const u32 ticket = ptx::thread() == 0 ? ptx::atom_add(&params_.counters->tickets, 1) : 0;
    const Totals totals = measure();
    const int piece_keys = choose_piece_steps(totals) * T::kTileKeys, blocks = blocks_of(params_);
    FOVEAL_NO_UNROLL
    for (int i = warp_; i < kCounts * blocks; i += kWarps) {
      const int count = quotient(i, blocks);
      const Extent<T> own = scratch_.extents[32 * (i - count * blocks) + ptx::lane()];
      const int sum = ptx::redux_add(count < kClasses        ? own.tickets(packed_, piece_keys, count)
                                     : count == kPartialRows ? own.partial_rows(packed_, piece_keys)
                                                             : own.merge_tiles(packed_, piece_keys));
      if (ptx::lane() == 0) plan.counts[i] = sum;
    }
    if (warp_ == 0) {  // after a branch for one lane, ptxas takes the address of shared memory for divergent
      plan.piece_keys = piece_keys;
      plan.first_ticket = ptx::warp_uniform(int(ticket));
      plan.has_rows_to_fill = totals.needs_fill != 0;
    }
  }

 private:
  // In microseconds on an H100: a key tile, a piece's prologue and epilogue, a partial row's way through the workspace,
  // the wait before the merge, and each split of a merge.
  static constexpr float kStep = T::kTileRows * T::kTileKeys * (T::kVariant.dim + T::kVariant.v_dim + 32) / 3.8e6F;
  static constexpr float kPiece = 1, kPartialRow = T::kVariant.v_dim / 3500.0F, kMerge = 2.8F, kMergedSplit = 0.15F;

  FOVEAL_INLINE Totals measure() const {
    Totals own{};
    FOVEAL_NO_UNROLL
    for (int block = warp_; block < blocks_of(params_); block += kWarps) {
      // The keys' lengths are read behind a branch on the queries'.
      const rules::Problem& p = params_.problem;
      const rules::Indices lengths = p.cache_lengths ? p.cache_lengths : p.kv_offsets;
      if (lengths) ptx::prefetch_l1(lengths.data + min(32 * block + ptx::lane(), p.batch - 1) * lengths.stride);
      const rules::Sequence s = sequence_of_lane<T>(p, block);
      const Extent<T> extent = scratch_.extents[s.index] = Extent<T>::of(params_, s);
      own.tiles += extent.tiles;
      own.steps += extent.steps_of_last(packed_, extent.tiles);
      own.longest = max(own.longest, extent.tiles > 0 ? extent.longest : 0);
      own.needs_fill |= params_.q_lens.contains(s.q_len) && (s.rows > s.q_len || s.fault);
    }
    own = reduce(own);
    if (ptx::lane() == 0) scratch_.totals[warp_] = own;
    ptx::syncthreads();
    return reduce(ptx::lane() < kWarps ? scratch_.totals[ptx::lane()] : Totals{});
  }

  FOVEAL_INLINE static Totals reduce(Totals x) {
    return {ptx::redux_add(x.tiles), ptx::redux_add(x.steps), ptx::redux_max(x.longest), ptx::redux_max(x.needs_fill)};
  }

  // Lane i tries i + 1 splits of the longest row tile. Every warp of every CTA gets the same bits.
  FOVEAL_INLINE int choose_piece_steps(Totals totals) const {
    const int longest = max(Extent<T>::steps_of(totals.longest), 1);
    const float share = float(packed_.columns) * ptx::rcp(float(ptx::ctas()));
    const float unsplit = share * (kStep * float(totals.steps) + kPiece * float(totals.tiles));
    // Short pieces fill the gaps that long ones leave, so with many of them the longest may be longer.
    const bool is_varied = 2.0F * float(totals.steps) < float(longest) * float(totals.tiles);
    const float harmless = ptx::fmax(unsplit * (is_varied ? 0.33F : 0.125F), kMerge);
    if (packed_.partial_rows == 0 || kStep * float(longest) < harmless) return longest;

    const int steps = ceil_div<u32>(longest, ptx::lane() + 1);
    const Tally tally = tally_of(steps * T::kTileKeys);
    const float waves = float(ceil_div<u32>(tally.long_pieces * packed_.columns, ptx::ctas()));
    const float long_piece = kStep * float(tally.long_steps) * ptx::rcp(float(max(tally.long_pieces, 1))) + kPiece;
    const float busiest = ptx::fmax(waves * long_piece, kStep * float(steps) + kPiece);
    const float mean = unsplit + share * kPiece * float(tally.splits);
    const float merge = kMerge + kMergedSplit * float(ptx::lane()) + share * kPartialRow * float(tally.partial_rows);
    const float time = ptx::fmax(busiest, mean) + (ptx::lane() > 0 ? merge : 0);
    const bool fits = tally.partial_rows <= quotient(packed_.partial_rows, packed_.columns);
    const int best = ptx::redux_max(~(int(ptx::as_bits(fits ? time : kInfinity) & ~31) | ptx::lane()));
    return ptx::shfl(steps, ~best & 31);
  }

  FOVEAL_INLINE Tally tally_of(int piece_keys) const {
    Tally own{};
    FOVEAL_NO_UNROLL
    for (int index = warp_; index < params_.problem.batch; index += kWarps) {
      const Extent<T> extent = scratch_.extents[index];
      const Cut cut = extent.cut(packed_, piece_keys);
      const int added = cut.tiles * (cut.splits - 1), long_tiles = extent.tiles_over(packed_, piece_keys / 2);
      own.splits += added;
      own.partial_rows += min(extent.split_rows(packed_, cut).size(), packed_.partial_rows) * cut.splits;
      own.partial_rows = min(own.partial_rows, packed_.partial_rows + 1);
      own.long_pieces += long_tiles + added;
      own.long_steps += extent.steps_of_last(packed_, long_tiles);
    }
    scratch_.tallies[warp_][ptx::lane()] = own;
    ptx::syncthreads();
    Tally all{};
    FOVEAL_UNROLL
    for (const auto& of_warp : scratch_.tallies) {
      const Tally x = of_warp[ptx::lane()];
      all = {all.splits + x.splits, all.partial_rows + x.partial_rows, all.long_pieces + x.long_pieces,
             all.long_steps + x.long_steps};
    }
    return all;
  }

  const PersistentParams& params_;
  const PackedRows& packed_;
  Scratch& scratch_;
  int warp_;
};

FOVEAL_INLINE int sum_up_to_lane(int x) {
  FOVEAL_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = ptx::shfl(x, (ptx::lane() - distance) & 31);
    x += ptx::lane() >= distance ? below : 0;
  }
  return x;
}

// The lanes' counts are laid end to end. `lane` is the one that holds an index, or -1, and `rest` what is left of the
// index once the lanes before have been passed.
struct Holder {
  int lane, rest;

  FOVEAL_INLINE static Holder of(int index, int own_count) {
    const int end = sum_up_to_lane(own_count), lane = ptx::lowest_bit(ptx::vote_ballot(end > index));
    return {lane, index - ptx::shfl(lane < 0 ? end : end - own_count, lane)};
  }
};

// Where the partial results of a sequence lie, in rows of the workspace.
struct PartialRows {
  int first;
  Range rows;  // of each column that are split
  int splits;

  // A whole warp calls this, with each lane's sequence of the block. Only the result of the lane `holder` is right.
  template <class T>
  FOVEAL_INLINE static PartialRows of(const PersistentParams& params, const StepPlan& plan, int block, int holder,
                                      Extent<T> extent) {
    const int* of_blocks = plan.counts + kPartialRows * blocks_of(params);
    const int own = extent.partial_rows(params.packed, plan.piece_keys);
    const int first =
        ptx::redux_add((ptx::lane() < block ? of_blocks[ptx::lane()] : 0) + (ptx::lane() < holder ? own : 0));
    const Cut cut = extent.cut(params.packed, plan.piece_keys);
    return {first, extent.split_rows(params.packed, cut), cut.splits};
  }

  FOVEAL_INLINE PartialRows of_lane(int lane) const {
    return {first, {ptx::shfl(rows.begin, lane), ptx::shfl(rows.end, lane)}, ptx::shfl(splits, lane)};
  }

  // Of the column's row 0, which may not be split itself.
  FOVEAL_INLINE int origin(int column, int split) const {
    return first + (column * splits + split) * rows.size() - rows.begin;
  }
};

}  // namespace foveal::cuda
