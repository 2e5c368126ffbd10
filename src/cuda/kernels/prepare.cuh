// What comes before a cached prefill: rotates q into the workspace, rotates k, and appends k and v to the cache.
//
// It only moves bytes. A warp takes all heads of one token of one operand, so a lane loads its cosines and sines once,
// and has several heads in flight.
#pragma once

#include "cuda/kernels/blank_rows.cuh"
#include "cuda/kernels/prepare.h"
#include "cuda/kernels/slice.cuh"
#include "rules/address.h"

namespace foveal::cuda::preparing {

constexpr rules::Features kFeatures = kVariant.features;
constexpr int kPairs = kVariant.pairs;
constexpr int kHeadsInFlight = 4;

using RowSlice = Slice<kFeatures, kPairs>;

// One token of a tensor.
struct Heads {
  char* data;
  i64 head, channel;

  Heads(const rules::View& view, int batch, int token)
      : data(view.row(batch, token, 0)), head(view.head), channel(view.channel) {}
  char* at(int h, int c) const { return data + h * head + c * channel; }
};

inline void move_token(const PrepareParams& params, const rules::Sequence& s, int token, int operand) {
  const rules::Problem& p = params.problem;
  rules::Slot slot{s.index, s.q_start + token};
  if (operand != kQueries) {
    slot = rules::slot_of(kFeatures, p, s, s.first_new_key() + token);
    if (!rules::exists(kFeatures, p, slot)) {
      if (ptx::lane() == 0) report(params.state, rules::kBadPage);
      return;
    }
  }
  const Heads from(operand == kQueries ? p.q : operand == kKeys ? p.new_k : p.new_v, s.index, s.q_start + token);
  const Heads to(operand == kQueries ? params.rotated_q : operand == kKeys ? p.k : p.v, slot.page, slot.token);
  const int heads = operand == kQueries ? p.heads : p.kv_heads, channels = operand == kValues ? p.v_dim : p.dim;

  // The warp splits into teams that each span a row.
  const int slices = ceil_div(channels, 2 * kPairs);
  const int team_size = min(slices, 32), teams = 32 / team_size, team = ptx::lane() / team_size;
  if (team >= teams) return;
  FOVEAL_NO_UNROLL
  for (int slice = ptx::lane() % team_size; slice < slices; slice += team_size) {
    const RowSlice::Place place = RowSlice::place_of(p, slice, operand != kValues);
    const bool whole = kPairs > 1 || place.second < channels;  // a row of odd size ends in half a slice
    const RowSlice::Turns turns =
        place.rotates ? RowSlice::turns_at(p, rules::rope_position(s, token), slice) : RowSlice::Turns{};
    FOVEAL_NO_UNROLL
    for (int first = team; first < heads; first += teams * kHeadsInFlight) {
      RowSlice held[kHeadsInFlight] = {};
      FOVEAL_UNROLL
      for (int i = 0; i < kHeadsInFlight; ++i) {
        const int head = first + i * teams;
        if (head < heads) held[i].first = RowSlice::Run::load(from.at(head, place.first));
        if (head < heads && whole) held[i].second = RowSlice::Run::load(from.at(head, place.second));
      }
      FOVEAL_UNROLL
      for (int i = 0; i < kHeadsInFlight; ++i) {
        const int head = first + i * teams;
        if (place.rotates) held[i].rotate(turns);
        if (head < heads) held[i].first.store(to.at(head, place.first));
        if (head < heads && whole) held[i].second.store(to.at(head, place.second));
      }
    }
  }
}

// The sequence whose offsets enclose a packed row, or -1. Bisection would let one bad offset hide sound sequences.
inline int owner_of(const rules::Problem& p, int row) {
  for (int first = 0; first < p.batch; first += 32) {
    const int index = min(first + ptx::lane(), p.batch - 1);
    int fault = 0;
    const Range tokens = rules::packed_tokens(p.q_offsets, index, p.q_rows, fault);
    if (const u32 owners = ptx::ballot(!fault && tokens.contains(row))) return first + ptx::lowest_bit(owners);
  }
  return -1;
}

FOVEAL_KERNEL(foveal_prepare, PrepareParams, 32 * kPrepareWarps, 6) {
  const rules::Problem& p = params.problem;
  const i64 row = i64{ptx::cta()} * kPrepareWarps + ptx::thread() / 32;
  if (row >= i64{p.q_rows} * (p.q_offsets ? 1 : p.batch)) return;
  const int q_row = static_cast<int>(row % p.q_rows);
  const int index = p.q_offsets ? owner_of(p, q_row) : static_cast<int>(row / p.q_rows);
  if (index < 0) return;

  const rules::Sequence s = rules::sequence_of(kFeatures, p, index);
  const int token = q_row - s.q_start;
  if (token < s.q_len && params.q_lens.contains(s.q_len)) {
    move_token(params, s, token, params.first_operand + ptx::cta(1));
  }
}

}  // namespace foveal::cuda::preparing
