// What comes before a prefill: transforms q into the workspace, and transforms k and v and appends them to the cache.
// With no cache they too go to the workspace. An 8-bit cache gets quantised values, and its staged copy dequantised
// ones. write_cache is the append alone.
//
// Where the prefill kernels cannot read the cache as it lies, the live keys are staged in the workspace. One launch
// gathers the stored ones. The next adds the new ones as it appends them, so a ring loses nothing that the call needs.
#pragma once

#include "cuda/kernels/prepare/blocks.cuh"
#include "rules/address.h"
#include "rules/visibility.h"

namespace foveal::cuda::prepare {

// A token's slot in the cache, or none if its key or its value has none. `slot_of` takes a rules::Kv.
template <class T, class SlotOf>
FOVEAL_INLINE Heads in_cache(const Params& params, Operand operand, SlotOf slot_of) {
  const rules::Problem& p = params.problem;
  const rules::Slot key = slot_of(rules::Kv::kKey), value = T::kFeatures.two_tables ? slot_of(rules::Kv::kValue) : key;
  if (!rules::exists(T::kFeatures, p, key) || !rules::exists(T::kFeatures, p, value)) {
    if (ptx::lane() == 0) report(params.problem, rules::fault_of(T::kFeatures, key));
    return {};
  }
  const rules::View& view = operand == kV ? p.v : p.k;
  const rules::Slot slot = operand == kV ? value : key;
  return {rules::stored_row(T::kFeatures, p, slot, 0, kv_of(operand)), view.head, view.channel, slot};
}

// A key's place in the staged copy, or none if no query sees it.
template <class T>
FOVEAL_INLINE Heads in_staged_copy(const Params& params, const rules::Sequence& s, Operand operand, int key) {
  const rules::Problem& p = params.problem;
  const Range live = rules::live_keys(T::kFeatures, p, s);
  if (s.q_len == 0 || !live.contains(key)) return {};
  return Heads::of(operand == kV ? params.copies.v : params.copies.k, s.index,
                   rules::first_staged_token(p, s) + key - live.begin);
}

// -1 for the tokens that lie between the sink tokens and the window.
template <class T>
FOVEAL_INLINE int key_of(const rules::Sequence& s, int index) {
  if (!T::kFeatures.sink_tokens || index < s.sink_end) return index;
  return index - s.skipped >= s.sink_end ? index - s.skipped : -1;
}

template <class T>
FOVEAL_INLINE Move query_move(const Params& params, const rules::Sequence& s, int token) {
  const rules::Problem& p = params.problem;
  return {.operand = kQ,
          .position = rules::query_position(T::kFeatures, p, s, token),
          .token = token,
          .from = Heads::of(p.q, s.index, s.q_start + token),
          .to = Heads::of(params.copies.q, s.index, s.q_start + token)};
}

template <class T>
FOVEAL_INLINE Move append_move(const Params& params, const rules::Sequence& s, Operand operand, int token) {
  const rules::Problem& p = params.problem;
  const int key = key_of<T>(s, s.first_new_index() + token);
  Move move{.operand = operand,
            .position = T::kFeatures.shift ? rules::key_position(T::kFeatures, p, s, key)
                                           : rules::new_key_position(T::kFeatures, p, s, token),
            .token = token,
            .from = Heads::of(operand == kV ? p.new_v : p.new_k, s.index, s.new_start + token)};
  if (rules::is_stored(T::kFeatures, p, s, token)) {
    move.to = in_cache<T>(params, operand, [&](auto kv) { return rules::new_slot_of(T::kFeatures, p, s, token, kv); });
    move.lost = !move.to.data;
  }
  if (T::kVariant.staging) move.staged = in_staged_copy<T>(params, s, operand, key);
  return move;
}

template <class T>
FOVEAL_INLINE Move uncached_move(const Params& params, const rules::Sequence& s, Operand operand, int token) {
  const rules::Problem& p = params.problem;
  const int key = key_of<T>(s, token);
  Move move{.operand = operand,
            .position = rules::key_position(T::kFeatures, p, s, key),
            .token = token,
            .from = Heads::of(operand == kV ? p.v : p.k, s.index, s.kv_start + token)};
  if (T::kVariant.staging) {
    move.staged = in_staged_copy<T>(params, s, operand, key);
  } else {
    move.to = Heads::of(operand == kV ? params.copies.v : params.copies.k, s.index, s.kv_start + token);
  }
  return move;
}

// The sequence whose offsets enclose a packed row, or -1. Bisection would let one bad offset hide sound sequences.
FOVEAL_INLINE int owner_of(const rules::Problem& p, TokenRows packed, int row) {
  for (int first = 0; first < p.batch; first += 32) {
    const int index = min(first + ptx::lane(), p.batch - 1);
    int fault = 0;
    const Range tokens = rules::packed_tokens(packed.offsets, index, packed.rows, fault);
    if (const u32 owners = ptx::vote_ballot(!fault && tokens.contains(row))) return first + ptx::lowest_bit(owners);
  }
  return -1;
}

// A warp takes one row of the call's q, k or v.
template <class T>
FOVEAL_INLINE void move_given_token(const Params& params, Operand operand) {
  const rules::Problem& p = params.problem;
  const TokenRows tensor = TokenRows::of(T::kFeatures, p, operand);
  const i64 number = i64{ptx::cta()} * kPrepareWarps + ptx::thread() / 32;
  if (number >= tensor.in_batch(p.batch)) return;
  const int row = static_cast<int>(number % tensor.rows);
  const int index = tensor.offsets ? owner_of(p, tensor, row) : static_cast<int>(number / tensor.rows);
  if (index < 0) return;
  const rules::Sequence s = rules::sequence_of(T::kFeatures, p, index);
  if (!params.q_lens.contains(s.q_len)) return;

  const bool cached = T::kFeatures.by_slots || (T::kFeatures.ragged && p.cache_lengths);
  Move move{};
  if (operand == kQ) {
    if (row - s.q_start < s.q_len) move = query_move<T>(params, s, row - s.q_start);
  } else if (cached) {
    if (row - s.new_start < s.new_len) move = append_move<T>(params, s, operand, row - s.new_start);
  } else {
    if (row - s.kv_start < s.keys.end + s.skipped) move = uncached_move<T>(params, s, operand, row - s.kv_start);
  }
  if (move.to.data || move.staged.data) move_token<T>(params, s, move);
}

// The warps of a sequence's CTAs take its stored keys in turn.
template <class T>
FOVEAL_INLINE void gather_stored_tokens(const Params& params, Operand operand) {
  const rules::Problem& p = params.problem;
  const int ctas = quotient(ptx::ctas(), p.batch), index = quotient(ptx::cta(), ctas);
  const rules::Sequence s = rules::sequence_of(T::kFeatures, p, index);
  if (s.q_len == 0 || !params.q_lens.contains(s.q_len)) return;

  const Range live = rules::live_keys(T::kFeatures, p, s);
  const int warp = (ptx::cta() - index * ctas) * kPrepareWarps + ptx::thread() / 32;
  FOVEAL_NO_UNROLL
  for (int key = live.begin + warp; key < live.end; key += ctas * kPrepareWarps) {
    if (p.new_k.data && s.index_of(T::kFeatures, key) >= s.first_new_index()) break;
    const Heads stored =
        in_cache<T>(params, operand, [&](auto kv) { return rules::slot_of(T::kFeatures, p, s, key, kv); });
    move_token<T>(params, s,
                  {.operand = operand,
                   .position = rules::key_position(T::kFeatures, p, s, key),
                   .token = 0,
                   .from = stored,
                   .staged = in_staged_copy<T>(params, s, operand, key),
                   .lost = !stored.data});
  }
}

template <class T>
FOVEAL_INLINE void kernel(const Params& params) {
  const auto operand = static_cast<Operand>(params.first_operand + ptx::cta(1));
  if constexpr (T::kVariant.gathers) {
    gather_stored_tokens<T>(params, operand);
  } else {
    move_given_token<T>(params, operand);
  }
  // No attention kernel follows a write, to report its scales.
  if (T::kFeatures.by_slots && ptx::cta() == 0) {
    for (int head = ptx::thread(); head < params.problem.kv_heads; head += T::kThreads) {
      if (!Cache<T>::is_valid(Cache<T>::scale(params.problem, head, kv_of(operand))))
        report(params.problem, rules::kBadScale);
    }
  }
}

}  // namespace foveal::cuda::prepare
