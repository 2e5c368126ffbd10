#include "gpt/rope.h"

#include "gpt/cache.h"
#include "gpt/kernels.h"

namespace foveal::trt::gpt {
namespace {

bool shifts(const Settings& s) { return s.cached && s.position_shift; }

// How many positions a sequence of `length` tokens has. Under a shift they are only the ranks of the keys that it sees.
Size positions_of(const Batch& batch, const Part& part, Size length) {
  return shifts(batch.settings) && has_window(batch, part) ? min(length, batch.window - 1 + part.max_q_len) : length;
}

Tensor prompt_tables(const Batch& batch, const Part& part) {
  const Buffer& tables = batch[kMRopeTables];
  const Size dim = batch.settings.rope_dim;
  const Size values =
      tables.elements() > 0 && tables.rank() > 1 ? tables.elements() / tables.shape[0] : tables.elements();
  return tables.view({part.count, values / dim, dim / 2, 2}, {values, dim, 2, 1}, part.first * values);
}

RopeTable table_kernel_of(const Batch& batch, const Part& part, const Tensor& table, const Tensor& deltas) {
  const Settings& s = batch.settings;
  const bool lone_token = !part.prefill && !part.drafts;  // TensorRT-LLM then scales by the tokens before it
  return {
      .table = nullptr,
      .rows = {},
      .pairs = s.rope_dim / 2,
      .by_rank = shifts(s),
      .lengths = data_of<int>(batch.per_sequence(kLengths, part)),
      .depths = nullptr,
      .deltas = data_of<int>(deltas),
      .beams = int(batch.beam_width),
      .vision_start = s.vision_start,
      .vision_length = s.vision_length,
      .frequencies = data_of<float>(batch[part.long_prompts ? kLongFrequencies : kFrequencies].view({s.rope_dim / 2})),
      .given_table = data_of<float>(table),
      .dynamic = {.on = s.scaling == Scaling::kDynamic,
                  .theta = s.rope_base,
                  .factor = s.rope_scale,
                  .trained_length = s.max_positions,
                  .uncounted = lone_token ? 1 : 0,
                  .longest = int(positions_of(batch, part, kMostTokens)) - (lone_token ? 1 : 0)}};
}

// Under a position shift every key is rotated as it is read, so the table needs each rank.
void make_table_of_ranks(const Batch& batch, const Part& part, RopeTable kernel, Rope& rope, Launcher& launcher) {
  const Size tables = kernel.dynamic.on || batch[kMRopeDeltas] ? part.count : 1;
  const Size ranks = positions_of(batch, part, part.max_kv_len);
  rope.table = launcher.scratch(DType::kFloat32, {tables, ranks, kernel.pairs, 2});
  kernel.table = data_of<float>(rope.table);
  kernel.rows = {nullptr, nullptr, int(tables), int(ranks)};
  launcher.for_each(tables * ranks * kernel.pairs, kernel);
}

void make_table_of_tokens(const Part& part, RopeTable kernel, Rope& rope, Launcher& launcher) {
  rope.table = launcher.scratch(DType::kFloat32, {part.tokens, kernel.pairs, 2});
  kernel.table = data_of<float>(rope.table);
  launcher.for_each(part.tokens * kernel.pairs, kernel);
  const Tensor own_row = launcher.scratch(DType::kInt32, {part.tokens});
  launcher.copy(own_row, {}, 0, /*step=*/1);
  rope.positions =
      part.ragged ? own_row : contiguous(own_row.data, own_row.dtype, {part.count, part.max_q_len}, own_row.device);
}

}  // namespace

Rope rope_of(const Batch& batch, const Part& part, const Rows& rows, const Tensor& depths, Launcher& launcher) {
  const Settings& s = batch.settings;
  Rope rope{.style = s.position == Position::kGptj ? Rope::Style::kGptj : Rope::Style::kNeox};
  if (s.position == Position::kMRope && part.prefill) {
    rope.table = prompt_tables(batch, part);
    return rope;
  }
  const Buffer& given = batch[part.long_prompts ? kLongRopeTable : kRopeTable];
  const Tensor table = given.view({max<Size>(given.elements() / s.rope_dim, 1), s.rope_dim / 2, 2});
  const Size beams = part.prefill ? 1 : batch.beam_width;
  const Tensor deltas = batch[kMRopeDeltas].view({part.count / beams}, (part.first - part.first_of_phase) / beams);

  const bool fits = positions_of(batch, part, part.longest) <= table.shape[0];
  if (fits && s.scaling != Scaling::kDynamic && !s.has_vision() && !(deltas && beams > 1)) {
    rope.table = table;
    rope.position_offsets = deltas;
    return rope;
  }
  RopeTable kernel = table_kernel_of(batch, part, table, deltas);
  kernel.rows = rows;
  kernel.depths = data_of<int>(depths);
  if (kernel.by_rank) {
    make_table_of_ranks(batch, part, kernel, rope, launcher);
  } else {
    make_table_of_tokens(part, kernel, rope, launcher);
  }
  return rope;
}

}  // namespace foveal::trt::gpt
