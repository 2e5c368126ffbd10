#include "gpt/ulysses.h"

#include "gpt/kernels.h"

namespace foveal::trt::gpt {
namespace {

Size piece_bytes(const Tensor& pieces) { return pieces.strides[0] * bytes_of(pieces.dtype); }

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

Ulysses::Ulysses(const Batch& batch, const Part& phase, Launcher& launcher)
    : batch_(batch), s_(batch.settings), phase_(phase), fused_heads_(s_.own_heads() + 2 * s_.own_kv_heads()) {
  const auto bytes = static_cast<Size>(bytes_of(s_.type, s_.cp_size * phase.shard * fused_heads_ * s_.head_size));
  front_ = launcher.scratch(DType::kInt8, {bytes});
  back_ = launcher.scratch(DType::kInt8, {bytes});
  shard_rowsfsets_ = launcher.scratch(DType::kInt32, {phase.count + 1});
  prompt_offsets_ = launcher.scratch(DType::kInt32, {phase.count + 1});
}

Tensor Ulysses::pieces(const Tensor& memory, Type type, Size heads) const {
  return contiguous(memory.data, dtype_of(type), {s_.cp_size, phase_.shard, heads, s_.head_size}, memory.device);
}

Tensors Ulysses::tokens() const {
  const Size rows = s_.cp_size * phase_.shard, heads = s_.own_heads(), kv_heads = s_.own_kv_heads();
  const Tensor fused = contiguous(front_.data, dtype_of(s_.type), {rows, fused_heads_, s_.head_size}, front_.device);
  return {.q = slice(fused, 1, 0, heads),
          .k = slice(fused, 1, heads, kv_heads),
          .v = slice(fused, 1, heads + kv_heads, kv_heads),
          .out = contiguous(back_.data, dtype_of(s_.output_type()), {rows, heads, s_.head_size}, back_.device)};
}

// A rank holds a slice of every prompt. In decode its rows are one slice of the whole phase, and need no reordering.
void Ulysses::reorder(const Tensor& shards, const Tensor& prompts, bool to_shards, Launcher& launcher) const {
  const Size row_bytes = shards.strides[1] * bytes_of(shards.dtype);
  const bool wide = row_bytes % sizeof(Bytes<16>) == 0;
  const Size units = wide ? row_bytes / Size{sizeof(Bytes<16>)} : row_bytes;
  launcher.for_each(s_.cp_size * phase_.shard * units,
                    ReorderShards{.shards = data_of<char>(shards),
                                  .prompts = data_of<char>(prompts),
                                  .shard_rows = {data_of<int>(shard_rowsfsets_), nullptr, int(phase_.count), 0},
                                  .prompt_offsets = data_of<int>(prompt_offsets_),
                                  .rows_per_rank = phase_.shard,
                                  .prompt_tokens = phase_.tokens,
                                  .units_per_row = units,
                                  .wide = wide,
                                  .to_shards = to_shards});
}

void Ulysses::gather(const Tensors& given, const Communicator& communicator, Launcher& launcher) const {
  const Tensor sent = pieces(phase_.prefill ? front_ : back_, s_.type, fused_heads_);
  const Tensor received = pieces(phase_.prefill ? back_ : front_, s_.type, fused_heads_);
  Size first_head = 0;
  for (const Tensor& rows : {given.q, given.k, given.v}) {
    const Size groups = min<Size>(rows.shape[1], s_.cp_size), heads = rows.shape[1] / groups;  // ranks may share a head
    launcher.copy(pieces_by_group(slice(sent, 2, first_head, heads), groups),
                  by_group(slice(rows, 0, phase_.first_token, phase_.shard), groups));
    first_head += heads;
  }
  communicator.all_to_all(sent.data, received.data, piece_bytes(sent), launcher.stream());
  if (!phase_.prefill) return;
  const Tensor lengths = batch_.per_sequence(kContextLengths, phase_);
  launcher.for_each(phase_.count + 1, PrefixSums{data_of<int>(prompt_offsets_), data_of<int>(lengths)});
  launcher.for_each(phase_.count + 1, PrefixSums{data_of<int>(shard_rowsfsets_), data_of<int>(lengths), s_.cp_size, 1});
  reorder(received, front_, /*to_shards=*/false, launcher);
}

void Ulysses::scatter(const Tensors& given, const Communicator& communicator, Launcher& launcher) const {
  const Tensor sent = pieces(phase_.prefill ? front_ : back_, s_.output_type(), s_.own_heads());
  const Tensor received = pieces(phase_.prefill ? back_ : front_, s_.output_type(), s_.own_heads());
  if (phase_.prefill) {
    reorder(sent, back_, /*to_shards=*/true, launcher);
  } else {
    launcher.zero(slice(tokens().out, 0, phase_.tokens, s_.cp_size * phase_.shard - phase_.tokens));
  }
  communicator.all_to_all(sent.data, received.data, piece_bytes(sent), launcher.stream());
  launcher.copy(by_group(slice(given.out, 0, phase_.first_token, phase_.shard), s_.cp_size),
                pieces_by_group(received, s_.cp_size));
}

}  // namespace foveal::trt::gpt
