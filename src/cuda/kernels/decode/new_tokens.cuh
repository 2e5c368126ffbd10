// A sequence's new q, k and v: transformed, put in shared memory, and appended to the cache.
#pragma once

#include "cuda/device/fill_rows.cuh"
#include "cuda/kernels/decode/gemm.cuh"
#include "cuda/kernels/decode/scheduler.cuh"

namespace foveal::cuda::decoding {

// The work is a list of rows (the column's of q, then a k and a v for each token), each cut into slices. In every round
// a thread takes one slice. The first rounds wait in registers while the CTA finishes the sequence before.
class NewTokens {
 public:
  explicit NewTokens(const RowBlock& block) : block_(block), q_rows_(block.rows_of(block.params.tokens)) {}

  // No sequence ever writes these rows of V, and they must not be NaN.
  void clear_unused(Shared& shared) const {
    constexpr int kChunks = Values::kPanels * 8;
    FOVEAL_UNROLL
    for (int first = 0; first < kNewTiles * kTileKeys * kChunks; first += kThreads) {
      const u32 token = (first + ptx::thread()) / kChunks, byte = (first + ptx::thread()) % kChunks * 16;
      if (Range{block_.params.tokens, kNewTiles * kTileKeys}.contains(token)) {
        char* values = shared.new_tile(token / kTileKeys).v.bytes;
        *reinterpret_cast<uint4*>(values + Values::offset(token % kTileKeys, byte)) = uint4{};
      }
    }
  }

  FOVEAL_INLINE void fetch(const KvSplit& split) {
    FOVEAL_UNROLL
    for (int round = 0; round < kHeldRounds; ++round) {
      if (warp_has_task(split, round)) held_[round] = load(split.sequence, task_of(round));
    }
  }

  // Returns whether this thread met a page that does not exist.
  FOVEAL_INLINE bool store(const KvSplit& split, Shared& shared) const {
    bool missing = false;
    FOVEAL_UNROLL
    for (int round = 0; round < kHeldRounds; ++round) {
      if (warp_has_task(split, round)) missing |= store(split, task_of(round), held_[round], shared);
    }
    FOVEAL_NO_UNROLL
    for (int first = kHeldRounds; first * kThreads < tasks(split); first += kRoundsInFlight) {
      Loaded loaded[kRoundsInFlight];
      FOVEAL_UNROLL
      for (int i = 0; i < kRoundsInFlight; ++i) loaded[i] = load(split.sequence, task_of(first + i));
      FOVEAL_UNROLL
      for (int i = 0; i < kRoundsInFlight; ++i) missing |= store(split, task_of(first + i), loaded[i], shared);
    }
    return missing;
  }

 private:
  static constexpr int kPaddedDim =
      16 * kGroupWarps * kKeyBlocks;  // the tensor cores read this many channels of q and k
  static constexpr int kNormTeam = kFeatures.norm ? norm_team(kDim / 8) : 1;
  static constexpr int kSlices = round_up(max(kPaddedDim, kValueDim) / 8, kNormTeam);
  static constexpr int kRowsPerToken = !kAppends ? 0 : kFeatures.latent ? 1 : 2;
  static constexpr int kUsualRounds = ceil_div((kRows + kRowsPerToken) * kSlices, kThreads);
  static constexpr bool kHasSpareRegisters = kRowTiles <= 2 && kRowTiles * kValueBlocks <= 16;
  // Held rounds are a sixth of the time to compile, which is longest under position shift.
  static constexpr bool kFetchesAhead = kHasSpareRegisters && !kShiftsKeys;
  static constexpr int kHeldRounds = kFetchesAhead ? min(kUsualRounds, kFeatures.norm ? 1 : 2) : 0;
  static constexpr int kRoundsInFlight = kGroupWarps > 1 || kNewTiles > 1 ? 3 : 1;

  using StoredSlice = Slice<kFeatures, kWidePairs, kStored>;

  struct Task {
    Part part;
    int row;  // of q in shared memory
    int token, head;

    bool is_q() const { return part.operand == kQ; }
    bool is_v() const { return kRowsPerToken == 2 && part.operand == kV; }
    rules::Kv kv() const { return is_v() ? rules::Kv::kValue : rules::Kv::kKey; }
    bool in_row() const { return 8 * part.slice < (is_v() ? kValueDim : kDim); }  // and not in its padding
  };

  struct Loaded {
    RowTransform transform;
    RowTransform::Input input;
    rules::Slot slot;
  };

  int tasks(const KvSplit& split) const {
    return (q_rows_ + (split.takes_new ? kRowsPerToken * block_.params.tokens : 0)) * kSlices;
  }
  // Most warps have none, and so get to their first tiles sooner.
  bool warp_has_task(const KvSplit& split, int round) const { return round * kThreads + 32 * warp() < tasks(split); }

  FOVEAL_INLINE Task task_of(int round) const {
    const u32 index = round * kThreads + ptx::thread();
    const int row = index / kSlices, slice = index % kSlices, after_q = row - q_rows_;
    const bool is_q = after_q < 0, is_v = kRowsPerToken == 2 && (after_q & 1);
    const Query of_q = block_.query(row), of_kv{kRowsPerToken == 2 ? after_q >> 1 : after_q, block_.kv_head};
    const Query query = is_q ? of_q : of_kv;
    return {{is_q ? kQ : is_v ? kV : kK, slice}, row, query.token, query.head};
  }

  // The task's token, or the last that the tensors have.
  int token_of(const rules::Sequence& s, const Task& task) const {
    return min(s.q_start + task.token, block_.p.q_rows - 1);
  }

  FOVEAL_INLINE InputRow input_row(const rules::Sequence& s, const Task& task) const {
    const rules::Problem& p = block_.p;
    const rules::View input = either(task.is_q() || !kAppends, p.q, either(task.is_v(), p.new_v, p.new_k));
    return {row_of(input, s.index, token_of(s, task), task.head), kElementBytes, task.head};
  }

  // Every thread loads something that exists, so that no branch keeps the loads waiting for the length.
  FOVEAL_INLINE Loaded load(const rules::Sequence& s, const Task& task) const {
    const rules::Problem& p = block_.p;
    const RowTransform::Input input = RowTransform::load(p, task.part, input_row(s, task));

    // A new key stands where its query does. Only a tree reads memory for that, and only it may give a position of -1.
    const int token = token_of(s, task) - s.q_start;
    int position = rules::query_position(kFeatures, p, s, kFeatures.tree ? token : task.token);
    if (kFeatures.rope != rules::RopeStyle::kNone && !kFeatures.own_positions) {
      position = min(position, p.rope_positions - 1);
    }
    if (kFeatures.logn) position = min(position, p.inputs.logn_positions - 1);
    Loaded x{RowTransform::of(p, s, task.part, position, token), input, {}};

    if constexpr (kAppends) {
      const int place = min(rules::place_of(kFeatures, p, s, s.first_new_index() + task.token), p.kv_rows - 1);
      x.slot = rules::slot_of(kFeatures, p, s.index, 0, place, task.kv());
    }
    return x;
  }

  FOVEAL_INLINE bool store(const KvSplit& split, const Task& task, const Loaded& x, Shared& shared) const {
    const rules::Problem& p = block_.p;
    const rules::Sequence& s = split.sequence;
    const RowSlice slice = x.transform.apply(p, task.part, input_row(s, task), x.input, kNormTeam);
    const SlicePlace place = RowTransform::place_of(p, task.part);
    if (!task.is_q() && !(split.takes_new && task.token < block_.params.tokens)) return false;
    if (x.transform.bad_position && task.token < s.q_len) report(block_.p, rules::kBadPosition);
    const bool has_room = 8 * task.part.slice < (task.is_v() ? kValueDim : kPaddedDim);
    if (task.is_q()) {
      if (has_room) put_query(shared.q, task.row, place, task.in_row() ? slice : RowSlice{});
      return false;
    }
    const StoredSlice stored = as_stored(slice, task.is_v() ? block_.v_scale : block_.k_scale);

    // Like a stored key, a new one that is not live may hold anything. Values are laid out like Keys.
    const bool live = task.in_row() && rules::live_keys(kFeatures, p, s).contains(s.first_new_key() + task.token);
    Tile& tile = shared.new_tile(static_cast<u32>(task.token) / kTileKeys);
    Keys& matrix = task.is_v() ? reinterpret_cast<Keys&>(tile.v) : tile.k;
    if (has_room) put(matrix, static_cast<u32>(task.token) % kTileKeys, place, live ? stored : StoredSlice{});

    if (!task.in_row() || task.token >= s.q_len || !rules::is_stored(kFeatures, p, s, task.token)) return false;
    if (!rules::exists(kFeatures, p, x.slot)) {
      report(block_.p, rules::kBadPage);
      return true;
    }
    if (block_.leads()) {
      stored.store(block_.stored_row(x.slot, task.kv()), Keys::kChannelBytes, place,
                   RowTransform::channels_of(p, task.part));
    }
    return false;
  }

  template <class Wide>
  FOVEAL_INLINE static StoredSlice as_stored(const Wide& slice, float scale) {
    if constexpr (k8BitCache) {
      return slice.quantized(rules::exact_reciprocal<Math<kType>>(scale));
    } else {
      return slice;
    }
  }

  static void put_query(Queries& q, int row, SlicePlace place, const RowSlice& slice) {
    put_query_run(q, row, place.first, slice.first);
    put_query_run(q, row, place.second, slice.second);
  }

  static void put(Keys& matrix, int row, SlicePlace place, const StoredSlice& slice) {
    slice.first.store(matrix.channel(row, place.first));
    slice.second.store(matrix.channel(row, place.second));
  }

  const RowBlock& block_;
  int q_rows_;
  Loaded held_[max(kHeldRounds, 1)];
};

}  // namespace foveal::cuda::decoding
