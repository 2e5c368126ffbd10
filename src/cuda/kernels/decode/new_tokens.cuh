// A sequence's new q, k and v: rotated, put in shared memory, and appended to the cache.
#pragma once

#include "cuda/kernels/decode/schedule.cuh"
#include "cuda/kernels/slice.cuh"
#include "rules/address.h"

namespace foveal::cuda::decoding {

// The work is a list of rows (the column's of q, then a k and a v for each token), each cut into slices. In every round
// a thread takes one slice. The first rounds wait in registers while the CTA finishes the sequence before.
class NewTokens {
 public:
  explicit NewTokens(const Column& column) : column_(column), q_rows_(column.rows_of(column.params.tokens)) {}

  // No sequence ever writes these rows of V, and they must not be NaN.
  void clear_unused(Shared& shared) const {
    if (!kVariant.appends) return;
    constexpr int kChunks = Values::kPanels * 8;
    FOVEAL_UNROLL
    for (int first = 0; first < kTileKeys * kChunks; first += kThreads) {
      const int row = (first + ptx::thread()) / kChunks, byte = (first + ptx::thread()) % kChunks * 16;
      if (Range{column_.params.tokens, kTileKeys}.contains(row)) {
        *reinterpret_cast<uint4*>(shared.new_tile().v.bytes + Values::offset(row, byte)) = uint4{};
      }
    }
  }

  FOVEAL_INLINE void fetch(const Piece& piece) {
    FOVEAL_UNROLL
    for (int round = 0; round < kHeldRounds; ++round) held_[round] = load(piece, task_of(round));
  }

  // Returns whether this thread met a page that does not exist.
  FOVEAL_INLINE bool store(const Piece& piece, Shared& shared) const {
    bool missing = false;
    FOVEAL_UNROLL
    for (int round = 0; round < kHeldRounds; ++round) missing |= store(piece, task_of(round), held_[round], shared);
    const int rows = q_rows_ + (piece.takes_new ? 2 * column_.params.tokens : 0);
    FOVEAL_NO_UNROLL
    for (int round = kHeldRounds; round * kThreads < rows * kSlices; ++round) {
      missing |= store(piece, task_of(round), load(piece, task_of(round)), shared);
    }
    return missing;
  }

 private:
  using RowSlice = Slice<kFeatures, 4>;
  static constexpr int kPaddedDim = round_up(kDim, 16);  // the tensor cores read this many channels of q and k
  static constexpr int kSlices = max(kPaddedDim, kValueDim) / 8;
  static constexpr int kUsualRounds = ceil_div((kRows + 2 * kVariant.appends) * kSlices, kThreads);
  static constexpr bool kHasSpareRegisters = kRowTiles <= 2 && kRowTiles * kValueDim <= 256;
  static constexpr int kHeldRounds = kHasSpareRegisters ? min(kUsualRounds, 2) : 0;

  struct Task {
    bool is_q, is_v;
    int row;  // of its matrix in shared memory
    int token, head, slice;
    bool in_row;  // and not in its padding
    RowSlice::Place place;
  };

  struct Loaded {
    RowSlice slice;
    RowSlice::Turns turns;
    rules::Slot slot;
  };

  FOVEAL_INLINE Task task_of(int round) const {
    const u32 index = round * kThreads + ptx::thread();
    const int row = index / kSlices, slice = index % kSlices, after_q = row - q_rows_;
    const bool is_q = after_q < 0, is_v = kVariant.appends && !is_q && (after_q & 1);
    const Query of_q = column_.query(row), query = is_q ? of_q : Query{after_q >> 1, column_.kv_head};
    return {.is_q = is_q,
            .is_v = is_v,
            .row = is_q ? row : query.token,
            .token = query.token,
            .head = query.head,
            .slice = slice,
            .in_row = 8 * slice < (is_v ? kValueDim : kDim),
            .place = RowSlice::place_of(column_.p, slice, !is_v)};
  }

  // Every thread loads something that exists, so that no branch keeps the loads waiting for the length.
  FOVEAL_INLINE Loaded load(const Piece& piece, const Task& task) const {
    const rules::Problem& p = column_.p;
    const rules::Sequence& s = piece.sequence;
    const int token = min(s.q_start + task.token, p.q_rows - 1);
    const rules::View input = either(task.is_q || !kVariant.appends, p.q, either(task.is_v, p.new_v, p.new_k));
    const char* row = row_of(input, s.index, token, task.head);
    const auto run_at = [&](u32 channel) {
      return RowSlice::Run::load(row + (task.in_row ? channel * kElementBytes : 0));
    };

    Loaded x{.slice = {run_at(task.place.first), run_at(task.place.second)}, .turns = {}, .slot = {}};
    if constexpr (kFeatures.rope != rules::RopeStyle::kNone) {
      const int position = min(rules::rope_position(s, task.token), p.rope_positions - 1);
      x.turns = RowSlice::turns_at(p, position, task.place.rotates ? task.slice : 0);
    }
    if constexpr (kVariant.appends) {
      x.slot = rules::slot_of(kFeatures, p, s, min(s.first_new_key() + task.token, p.kv_rows - 1));
    }
    return x;
  }

  FOVEAL_INLINE bool store(const Piece& piece, const Task& task, Loaded x, Shared& shared) const {
    const rules::Problem& p = column_.p;
    const rules::Sequence& s = piece.sequence;
    if (!task.is_q && !(piece.takes_new && task.token < column_.params.tokens)) return false;
    if (task.place.rotates) x.slice.rotate(x.turns);
    if (task.is_q) {
      if (8 * task.slice < kPaddedDim) put<Queries>(shared.q.bytes, task, task.in_row ? x.slice : RowSlice{});
      return false;
    }

    // Like a stored key, a new one that is not live may hold anything.
    const bool live = task.in_row && rules::live_keys(kFeatures, p, s).contains(s.first_new_key() + task.token);
    Tile& tile = shared.new_tile();
    if (8 * task.slice < (task.is_v ? kValueDim : kPaddedDim)) {
      put<Keys>(task.is_v ? tile.v.bytes : tile.k.bytes, task, live ? x.slice : RowSlice{});
    }

    if (!task.in_row || task.token >= s.q_len) return false;
    if (!rules::exists(kFeatures, p, x.slot)) return true;
    if (column_.leads()) {
      char* row = row_of(either(task.is_v, p.v, p.k), x.slot.page, x.slot.token, task.head);
      x.slice.first.store(row + task.place.first * kElementBytes);
      x.slice.second.store(row + task.place.second * kElementBytes);
    }
    return false;
  }

  // Offsets depend only on a matrix's height, so those of Keys serve for Values.
  template <class Layout>
  static void put(char* matrix, const Task& task, const RowSlice& slice) {
    slice.first.store(matrix + Layout::offset(task.row, task.place.first * kElementBytes));
    slice.second.store(matrix + Layout::offset(task.row, task.place.second * kElementBytes));
  }

  const Column& column_;
  int q_rows_;
  Loaded held_[max(kHeldRounds, 1)];
};

}  // namespace foveal::cuda::decoding
