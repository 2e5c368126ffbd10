// A sequence's new q, k and v: transformed, put in shared memory, and appended to the cache.
#pragma once

#include "cuda/device/fill_rows.cuh"
#include "cuda/kernels/decode/gemm.cuh"
#include "cuda/kernels/decode/scheduler.cuh"

namespace foveal::cuda::decode {

// The work is a list of rows (the column's of q, then a k and a v for each token), each cut into slices. In every round
// a thread takes one slice. The first rounds are prefetched into registers while the CTA finishes the sequence before.
template <class T>
class NewTokens {
 public:
  explicit NewTokens(const RowBlock<T>& block) : block_(block), q_rows_(block.rows_of(block.params.tokens)) {}

  // No sequence ever writes these rows of V, and they must not be NaN.
  void clear_unused(Shared<T>& shared) const {
    constexpr int kChunks = Values<T>::kPanels * 8;
    FOVEAL_UNROLL
    for (int first = 0; first < T::kNewTiles * kTileKeys * kChunks; first += T::kThreads) {
      const u32 token = (first + ptx::thread()) / kChunks, byte = (first + ptx::thread()) % kChunks * 16;
      if (Range{block_.params.tokens, T::kNewTiles * kTileKeys}.contains(token)) {
        char* values = shared.new_tile(token / kTileKeys).v.bytes;
        *reinterpret_cast<uint4*>(values + Values<T>::offset(token % kTileKeys, byte)) = uint4{};
      }
    }
  }

  FOVEAL_INLINE void fetch(const KvSplit& split) {
    FOVEAL_UNROLL
    for (int round = 0; round < kHeldRounds; ++round) {
      if (warp_has_job(split, round)) held_[round] = load(split.sequence, job_of(round));
    }
  }

  // Returns whether this thread met a page that does not exist.
  FOVEAL_INLINE bool store(const KvSplit& split, Shared<T>& shared) const {
    bool missing = false;
    FOVEAL_UNROLL
    for (int round = 0; round < kHeldRounds; ++round) {
      if (warp_has_job(split, round)) missing |= store(split, job_of(round), held_[round], shared);
    }
    FOVEAL_NO_UNROLL
    for (int first = kHeldRounds; first * T::kThreads < jobs(split); first += kRoundsInFlight) {
      Loaded loaded[kRoundsInFlight];
      FOVEAL_UNROLL
      for (int i = 0; i < kRoundsInFlight; ++i) loaded[i] = load(split.sequence, job_of(first + i));
      FOVEAL_UNROLL
      for (int i = 0; i < kRoundsInFlight; ++i) missing |= store(split, job_of(first + i), loaded[i], shared);
    }
    return missing;
  }

  // A block's scale needs channels that lie on several lanes, so this comes after `store` and a barrier.
  FOVEAL_INLINE void encode_nvfp4(const rules::Sequence& s, Shared<T>& shared) const {
    using Codes = typename Tile<T>::Codes;
    constexpr int kUnitRuns = kNvfp4UnitChannels / rules::kRunChannels, kRuns = Tile<T>::kUnits * kUnitRuns;
    const rules::Problem& p = block_.p;
    FOVEAL_NO_UNROLL
    for (u32 i = ptx::thread(); i < T::kNewTiles * kTileKeys * kRuns; i += T::kThreads) {
      const int token = i / kRuns, run = i % kRuns, first = run * rules::kRunChannels;
      rules::Run<rules::Nvfp4Format> encoded{};
      if (token < s.q_len) {
        const rules::Kv kv = first < T::kDim ? rules::Kv::kKey : rules::Kv::kValue;
        const int channel = first < T::kDim ? first : first - T::kDim;
        const rules::Slot slot = slot_of(s, token, kv);
        encoded = Cache<T>::encode_run(reinterpret_cast<char*>(&shared.new_rows[token][first]), channel,
                                       first < T::kDim ? block_.k_scale : block_.v_scale);
        if (block_.leads() && rules::is_stored(T::kFeatures, p, s, token) && rules::exists(T::kFeatures, p, slot))
          encoded.store(rules::BlockRow::of(p, slot, block_.kv_head, kv), channel);
      }
      if (!is_live(s, token)) encoded = {};
      Tile<T>& tile = shared.new_tile(token / kTileKeys);
      *reinterpret_cast<u64*>(tile.codes.bytes + Codes::offset(token % kTileKeys, first / 2)) = encoded.words[0];
      reinterpret_cast<u8*>(&tile.scales[run / kUnitRuns][token % kTileKeys])[run % kUnitRuns] = encoded.scale;
    }
    ptx::syncthreads();
  }

 private:
  static constexpr int kPaddedDim =
      16 * T::kGroupWarps * T::kKeyBlocks;  // the tensor cores read this many channels of q and k
  static constexpr int kWidestNorm = T::kFeatures.value_norm ? max(T::kDim, T::kValueDim) : T::kDim;
  static constexpr int kNormLanes = T::kFeatures.norm ? norm_lanes(kWidestNorm / 8) : 1;
  static constexpr int kSlices = round_up(max(kPaddedDim, T::kValueDim) / 8, kNormLanes);
  static constexpr int kRowsPerToken = !T::kAppends ? 0 : T::kFeatures.latent ? 1 : 2;
  static constexpr int kUsualRounds = ceil_div((T::kRows + kRowsPerToken) * kSlices, T::kThreads);
  static constexpr bool kHasSpareRegisters = T::kRowTiles <= 2 && T::kRowTiles * T::kValueBlocks <= 16;
  // Held rounds are a sixth of the time to compile, which is longest under position shift.
  static constexpr bool kFetchesAhead = kHasSpareRegisters && !T::kShiftsKeys;
  static constexpr int kHeldRounds = kFetchesAhead ? min(kUsualRounds, T::kFeatures.norm ? 1 : 2) : 0;
  static constexpr int kRoundsInFlight = T::kGroupWarps > 1 || T::kNewTiles > 1 ? 3 : 1;

  using StoredSlice = Slice<T, Cache<T>::kStored>;

  struct Job {
    Part part;
    int row;  // of q in shared memory
    int token, head;

    bool is_q() const { return part.operand == kQ; }
    bool is_v() const { return kRowsPerToken == 2 && part.operand == kV; }
    rules::Kv kv() const { return is_v() ? rules::Kv::kValue : rules::Kv::kKey; }
    bool in_row() const { return 8 * part.slice < (is_v() ? T::kValueDim : T::kDim); }  // and not in its padding
    bool has_room() const { return 8 * part.slice < (is_v() ? T::kValueDim : kPaddedDim); }
  };

  struct Loaded {
    Transform<T> transform;
    typename Transform<T>::Input input;
    rules::Slot slot;
  };

  int jobs(const KvSplit& split) const {
    return (q_rows_ + (split.takes_new ? kRowsPerToken * block_.params.tokens : 0)) * kSlices;
  }
  // Most warps have none, and so get to their first tiles sooner.
  bool warp_has_job(const KvSplit& split, int round) const { return round * T::kThreads + 32 * warp() < jobs(split); }

  FOVEAL_INLINE Job job_of(int round) const {
    const u32 index = round * T::kThreads + ptx::thread();
    const int row = index / kSlices, slice = index % kSlices, after_q = row - q_rows_;
    const bool is_q = after_q < 0, is_v = kRowsPerToken == 2 && (after_q & 1);
    const Query of_q = block_.query(row), of_kv{kRowsPerToken == 2 ? after_q >> 1 : after_q, block_.kv_head};
    const Query query = is_q ? of_q : of_kv;
    return {{is_q ? kQ : is_v ? kV : kK, slice}, row, query.token, query.head};
  }

  // The job's token, or the last that the tensors have.
  int token_of(const rules::Sequence& s, const Job& job) const {
    return min(s.q_start + job.token, block_.p.q_rows - 1);
  }

  FOVEAL_INLINE InputRow input_row(const rules::Sequence& s, const Job& job) const {
    const rules::Problem& p = block_.p;
    const rules::View input =
        rules::View::either(job.is_q() || !T::kAppends, p.q, rules::View::either(job.is_v(), p.new_v, p.new_k));
    return {row_of(input, s.index, token_of(s, job), job.head), rules::bytes_of(T::kType), job.head, input.head};
  }

  // Every thread loads something that exists, so that no branch keeps the loads waiting for the length.
  FOVEAL_INLINE Loaded load(const rules::Sequence& s, const Job& job) const {
    const rules::Problem& p = block_.p;
    const typename Transform<T>::Input input = Transform<T>::load(p, job.part, input_row(s, job));

    // A new key stands where its query does. Only a tree reads memory for that, and only it may give a position of -1.
    const int token = token_of(s, job) - s.q_start;
    int position = rules::query_position(T::kFeatures, p, s, T::kFeatures.tree ? token : job.token);
    if (T::kFeatures.rope != rules::RopeStyle::kNone && !T::kFeatures.own_positions) {
      position = min(position, p.rope_positions - 1);
    }
    if (T::kFeatures.logn) position = min(position, p.inputs.logn_positions - 1);
    Loaded x{Transform<T>::of(p, s, job.part, position, token), input, {}};

    if constexpr (T::kAppends) x.slot = slot_of(s, job.token, job.kv());
    return x;
  }

  FOVEAL_INLINE rules::Slot slot_of(const rules::Sequence& s, int token, rules::Kv kv) const {
    const rules::Problem& p = block_.p;
    const int place = min(rules::place_of(T::kFeatures, p, s, s.first_new_index() + token), p.kv_rows - 1);
    return rules::slot_of(T::kFeatures, p, s.index, 0, place, kv);
  }

  // Like a stored key, a new one that is not live may hold anything.
  FOVEAL_INLINE bool is_live(const rules::Sequence& s, int token) const {
    return rules::live_keys(T::kFeatures, block_.p, s).contains(s.first_new_key() + token);
  }

  FOVEAL_INLINE Slice<T> transformed(const rules::Sequence& s, const Job& job, const Loaded& x) const {
    const rules::Problem& p = block_.p;
    const InputRow row = input_row(s, job);
    if constexpr (T::kFeatures.across_heads) {
      return x.transform.measured(p, job.part, row, kNormLanes).apply(p, job.part, row, x.input, kNormLanes);
    } else {
      return x.transform.apply(p, job.part, row, x.input, kNormLanes);
    }
  }

  FOVEAL_INLINE bool store(const KvSplit& split, const Job& job, const Loaded& x, Shared<T>& shared) const {
    const rules::Problem& p = block_.p;
    const rules::Sequence& s = split.sequence;
    const Slice<T> slice = transformed(s, job, x);
    const SlicePlace place = Transform<T>::place_of(p, job.part);
    if (!job.is_q() && !(split.takes_new && job.token < block_.params.tokens)) return false;
    if (x.transform.bad_position && job.token < s.q_len) report(block_.p, rules::kBadPosition);
    if (job.is_q()) {
      if (job.has_room()) put_query(shared.q, job.row, place, job.in_row() ? slice : Slice<T>{});
      return false;
    }
    if constexpr (T::kAppends) return append(s, job, x, slice, place, shared);
    return false;
  }

  FOVEAL_INLINE bool append(const rules::Sequence& s, const Job& job, const Loaded& x, const Slice<T>& slice,
                            SlicePlace place, Shared<T>& shared) const {
    const rules::Problem& p = block_.p;
    const StoredSlice stored = Cache<T>::encode(slice, job.is_v() ? block_.v_scale : block_.k_scale);

    const int channels = Transform<T>::channels_of(p, job.part);
    if constexpr (T::kNvfp4Cache) {
      slice.store(reinterpret_cast<char*>(&shared.new_rows[job.token][job.is_v() ? T::kDim : 0]), 2, place, channels);
    } else {
      const bool live = job.in_row() && is_live(s, job.token);
      Tile<T>& tile = shared.new_tile(static_cast<u32>(job.token) / kTileKeys);
      Keys<T>& matrix = job.is_v() ? reinterpret_cast<Keys<T>&>(tile.v) : tile.k;  // Values are laid out like Keys
      if (job.has_room()) put(matrix, static_cast<u32>(job.token) % kTileKeys, place, live ? stored : StoredSlice{});
    }

    if (!job.in_row() || job.token >= s.q_len || !rules::is_stored(T::kFeatures, p, s, job.token)) return false;
    if (!rules::exists(T::kFeatures, p, x.slot)) {
      report(block_.p, rules::kBadPage);
      return true;
    }
    if (block_.leads() && !T::kNvfp4Cache)
      stored.store(block_.stored_row(x.slot, job.kv()), rules::bytes_of(Cache<T>::kStored), place, channels);
    return false;
  }

  static void put_query(Queries<T>& q, int row, SlicePlace place, const Slice<T>& slice) {
    put_query_run<T>(q, row, place.first, slice.first);
    put_query_run<T>(q, row, place.second, slice.second);
  }

  static void put(Keys<T>& matrix, int row, SlicePlace place, const StoredSlice& slice) {
    slice.first.store(matrix.channel(row, place.first));
    slice.second.store(matrix.channel(row, place.second));
  }

  const RowBlock<T>& block_;
  int q_rows_;
  Loaded held_[max(kHeldRounds, 1)];
};

}  // namespace foveal::cuda::decode
