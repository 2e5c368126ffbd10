#include "gpt/ulysses.h"

#include "core/tensor_checks.h"
#include "gpt/for_each.h"

namespace foveal::trt::gpt {
namespace {

Size piece_bytes(const Tensor& pieces) { return pieces.strides[0] * core::bytes_of(pieces.dtype); }

// [rows, heads, D] as [groups, 1, rows, the channels of a group's heads].
Tensor by_group(const Tensor& rows, Size groups) {
  const Size channels = rows.shape[1] / groups * rows.shape[2];
  return {
      rows.data, rows.dtype, rows.device, 4, {groups, 1, rows.shape[0], channels}, {channels, 0, rows.strides[0], 1}};
}

// [ranks, rows, heads, D] as [groups, the ranks of a group, rows, channels].
Tensor pieces_by_group(const Tensor& pieces, Size groups) {
  const Size ranks = pieces.shape[0] / groups, piece = pieces.strides[0];
  return {pieces.data,
          pieces.dtype,
          pieces.device,
          4,
          {groups, ranks, pieces.shape[1], pieces.shape[2] * pieces.shape[3]},
          {ranks * piece, piece, pieces.strides[1], 1}};
}

}  // namespace

Ulysses::Ulysses(const Batch& batch, const Part& phase, Run& run)
    : batch_(batch), s_(batch.settings), phase_(phase), fused_heads_(s_.own_heads() + 2 * s_.own_kv_heads()) {
  const auto bytes = static_cast<Size>(bytes_of(s_.type, s_.cp_size * phase.share * fused_heads_ * s_.head_size));
  front_ = run.scratch(DType::kInt8, {bytes});
  back_ = run.scratch(DType::kInt8, {bytes});
  share_offsets_ = run.scratch(DType::kInt32, {phase.count + 1});
  prompt_offsets_ = run.scratch(DType::kInt32, {phase.count + 1});
}

Tensor Ulysses::pieces(const Tensor& memory, Type type, Size heads) const {
  return contiguous(memory.data, dtype_of(type), {s_.cp_size, phase_.share, heads, s_.head_size}, memory.device);
}

Tensors Ulysses::tokens() const {
  const Size rows = s_.cp_size * phase_.share, heads = s_.own_heads(), kv_heads = s_.own_kv_heads();
  const Tensor fused = contiguous(front_.data, dtype_of(s_.type), {rows, fused_heads_, s_.head_size}, front_.device);
  return {.q = slice(fused, 1, 0, heads),
          .k = slice(fused, 1, heads, kv_heads),
          .v = slice(fused, 1, heads + kv_heads, kv_heads),
          .out = contiguous(back_.data, dtype_of(s_.output_type()), {rows, heads, s_.head_size}, back_.device)};
}

// A rank holds a run of every prompt, whereas in decode its rows are a run of the whole phase and need no reordering.
void Ulysses::reorder(const Tensor& shares, const Tensor& prompts, bool to_shares, Run& run) const {
  const Size row_bytes = shares.strides[1] * core::bytes_of(shares.dtype);
  const bool wide = row_bytes % sizeof(Shares::Wide) == 0;
  const Size units = wide ? row_bytes / Size{sizeof(Shares::Wide)} : row_bytes;
  for_each(run, s_.cp_size * phase_.share * units,
           Shares{.shares = data_of<char>(shares),
                  .prompts = data_of<char>(prompts),
                  .share_rows = {data_of<int>(share_offsets_), nullptr, int(phase_.count), 0},
                  .prompt_offsets = data_of<int>(prompt_offsets_),
                  .rows_per_rank = phase_.share,
                  .prompt_tokens = phase_.tokens,
                  .units_per_row = units,
                  .wide = wide,
                  .to_shares = to_shares});
}

void Ulysses::gather(const Tensors& given, const Exchange& exchange, Run& run) const {
  const Tensor sent = pieces(phase_.prefill ? front_ : back_, s_.type, fused_heads_);
  const Tensor received = pieces(phase_.prefill ? back_ : front_, s_.type, fused_heads_);
  Size first_head = 0;
  for (const Tensor& rows : {given.q, given.k, given.v}) {
    const Size groups = min<Size>(rows.shape[1], s_.cp_size), heads = rows.shape[1] / groups;  // ranks may share a head
    run.copy(pieces_by_group(slice(sent, 2, first_head, heads), groups),
             by_group(slice(rows, 0, phase_.first_token, phase_.share), groups));
    first_head += heads;
  }
  exchange.all_to_all(sent.data, received.data, piece_bytes(sent), run.stream());
  if (!phase_.prefill) return;
  const Tensor lengths = batch_.per_sequence(kContextLengths, phase_);
  run.running_sums(prompt_offsets_, lengths);
  for_each(run, phase_.count + 1, RoundedSums{data_of<int>(share_offsets_), data_of<int>(lengths), s_.cp_size, 1});
  reorder(received, front_, /*to_shares=*/false, run);
}

void Ulysses::scatter(const Tensors& given, const Exchange& exchange, Run& run) const {
  const Tensor sent = pieces(phase_.prefill ? front_ : back_, s_.output_type(), s_.own_heads());
  const Tensor received = pieces(phase_.prefill ? back_ : front_, s_.output_type(), s_.own_heads());
  if (phase_.prefill) {
    reorder(sent, back_, /*to_shares=*/true, run);
  } else {
    run.fill(slice(tokens().out, 0, phase_.tokens, s_.cp_size * phase_.share - phase_.tokens), 0);
  }
  exchange.all_to_all(sent.data, received.data, piece_bytes(sent), run.stream());
  run.copy(by_group(slice(given.out, 0, phase_.first_token, phase_.share), s_.cp_size),
           pieces_by_group(received, s_.cp_size));
}

}  // namespace foveal::trt::gpt
