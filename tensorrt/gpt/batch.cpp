#include "gpt/batch.h"

#include <algorithm>
#include <numeric>

#include "plugin/errors.h"

namespace foveal::trt::gpt {
namespace {

Size sum_of(std::span<const int> lengths) { return std::accumulate(lengths.begin(), lengths.end(), Size{0}); }

// The first axes are those of qkv.
void expect_tokens(const Batch& batch, const Buffer& buffer, Size width) {
  const Shape& qkv = batch[kQkv].shape;
  return batch.settings.packed ? buffer.expect({qkv[0], width}) : buffer.expect({qkv[0], qkv[1], width});
}

void expect_width(const Settings& s, const Buffer& buffer, Size width) {
  return s.packed ? buffer.expect({kAny, width}) : buffer.expect({kAny, kAny, width});
}

void check_tokens(const Batch& batch) {
  const Settings& s = batch.settings;
  expect_tokens(batch, batch[kK], Size{s.kv_heads} * s.head_size);
  expect_tokens(batch, batch[kV], Size{s.kv_heads} * s.head_size);
  expect_tokens(batch, batch.buffers.output(kOutput), Size{s.heads} * s.head_size);
  if (!s.packed) batch[kContextLengths].expect({batch[kQkv].shape[0]});
  if (const Buffer& past = batch[kPastCache]) {
    batch.buffers.output(kPresentCache).expect({past.shape[0], 2, past.shape[2], past.shape[3], past.shape[4]});
  }
}

// A table for other heads would be read without a fault, and give wrong results.
void check_weights(const Batch& batch) {
  const Settings& s = batch.settings;
  const auto expect_values = [&](std::string_view name, Size count) {
    const Buffer& input = batch[name];
    if (input && input.elements() != count) refuse(name, " has ", input.elements(), " values; it must have ", count);
  };
  expect_values(kBias, (s.heads + Size{2} * s.kv_heads) * s.head_size);
  expect_values(kSlopes, s.heads);
}

void read_window(Batch& batch) {
  const Settings& s = batch.settings;
  if (s.cross) return;
  batch.window = host_values<int>(batch[kWindows], Size{s.layer} + 1).back();
  batch.sink_tokens = host_values<int>(batch[kSinkTokens], 1)[0];
  if (batch.window < 1) refuse(kWindows, "[", s.layer, "] is ", batch.window, "; it must be at least 1");
  if (batch.sink_tokens < 0 || batch.sink_tokens >= batch.window) {
    refuse(kSinkTokens, " is ", batch.sink_tokens, "; it must be from 0 to ", batch.window - 1,
           ", since sink tokens count toward the window of ", batch.window);
  }
}

Pool pool_of(const Batch& batch) {
  const Settings& s = batch.settings;
  const std::span<const int> entry = host_values<int>(batch[kPoolMapping], 2 * (Size{s.layer} + 1)).last(2);
  const Size pool = entry[0], layer = entry[1], pools = batch[kBlockOffsets].shape[0];
  if (pool < 0 || pool >= pools || layer < 0) {
    refuse(kPoolMapping, "[", s.layer, "] is (", pool, ", ", layer, "); it must name one of the ", pools, " pools of ",
           kBlockOffsets, ", and a layer in it");
  }
  const std::span<const Size> pointers = host_values<Size>(batch[kPoolPointers], 2 * (pool + 1)).last(2);
  if (pointers[0] == 0) refuse(kPoolPointers, "[", pool, ", 0] is null; it must be the address of the primary pool");
  const std::size_t block_bytes = bytes_of(s.cache_type(), s.own_kv_heads() * s.tokens_per_block * s.head_size);
  const auto blocks_in = [&](std::uintptr_t address) {
    return address == 0 ? nullptr : reinterpret_cast<void*>(address + 2 * layer * block_bytes);
  };
  return {pool, blocks_in(pointers[0]), blocks_in(pointers[1])};
}

Size count_prefills(const Batch& batch, Size sequences) {
  const std::span<const int> types = host_values<int>(batch[kRequestTypes], sequences);
  const Size prefills = std::ranges::count(types, 0);
  for (Size i = 0; i < sequences; ++i) {
    if (types[i] == (i < prefills ? 0 : 1)) continue;
    refuse(kRequestTypes, "[", i, "] is ", types[i],
           "; each must be 0 for prefill or 1 for decode, with prefill first");
  }
  const Settings& s = batch.settings;
  if (prefills < sequences && !s.cached) refuse(kRequestTypes, " asks for decode, which needs use_cache");
  if (0 < prefills && prefills < sequences && !(s.packed && s.paged)) {
    refuse(kRequestTypes, " mixes prefill and decode, which needs remove_input_padding and paged_kv_cache");
  }
  return prefills;
}

// Needs max_q_len.
void read_history(const Batch& batch, Part& phase) {
  const Settings& s = batch.settings;
  const auto own = [&](std::span<const int> values) { return values.subspan(phase.first, phase.count); };
  const Size prompt = s.packed ? std::ranges::max(own(batch.prompt_lengths)) : batch[kQkv].shape[1];
  phase.long_prompts = s.position == Position::kLongRope && prompt > s.original_max_positions;
  phase.longest = phase.max_kv_len = phase.max_q_len;
  if (s.cached) {
    const std::span<const int> past = own(host_values<int>(batch[kHostPastLengths], phase.first + phase.count));
    const Size most = std::max(std::ranges::max(past), 0);
    phase.max_kv_len += most;
    phase.longest = phase.prefill ? std::max(most, phase.max_q_len) : phase.max_kv_len;
    phase.later_chunks =
        phase.prefill && !(s.packed && std::ranges::equal(past, own(batch.prompt_lengths), std::less_equal()));
  }
  if (s.cross) phase.longest = phase.max_kv_len = batch[kLongestEncoder].shape[0];
}

Part prefill_of(const Batch& batch, Size count) {
  Part phase{.prefill = true, .count = count, .ragged = batch.settings.packed};
  if (phase.ragged) {
    const std::span<const int> lengths = batch.prompt_lengths.first(count);
    if (const int least = std::ranges::min(lengths); least < 0) {
      refuse(kHostContextLengths, " holds ", least, "; a length must be at least 0");
    }
    phase.tokens = sum_of(lengths);
    phase.max_q_len = std::ranges::max(lengths);
  } else {
    phase.max_q_len = batch[kQkv].shape[1];
    phase.tokens = count * phase.max_q_len;
  }
  return phase;
}

void check_decode(const Batch& batch, const Part& phase) {
  const Settings& s = batch.settings;
  const Size beams = batch.beam_width;
  if (beams < 1 || phase.count % beams != 0) {
    refuse(kIndirection, " has ", beams, " beams, which must divide the ", phase.count, " sequences in decode");
  }
  if (beams > 1 && (phase.drafts || s.cp_size > 1)) {
    refuse(kIndirection, " has ", beams, " beams; with ", phase.drafts ? kUsesDrafts : "cp_size", " it must have 1");
  }
  if (phase.drafts && s.cp_size > 1) refuse(kUsesDrafts, " is set; with a cp_size of ", s.cp_size, " it must be 0");
  if (!s.packed && batch[kQkv].shape[1] != phase.max_q_len) {
    refuse(kQkv, " has ", batch[kQkv].shape[1], " tokens for each sequence in decode; it must have ", phase.max_q_len,
           phase.drafts ? ", as spec_decoding_position_offsets does" : ", unless speculative decoding is in use");
  }
}

Part decode_of(const Batch& batch, Size first, Size count, Size first_token, Size rows_left) {
  const Settings& s = batch.settings;
  Part phase{.first = first, .count = count, .first_of_phase = first, .first_token = first_token, .max_q_len = 1};
  if (s.speculative && host_values<int>(batch[kUsesDrafts], 1)[0] != 0) {
    batch[kDraftDepths].expect({kAny, kAny});
    phase.max_q_len = batch[kDraftDepths].shape[1];
    phase.drafts = phase.max_q_len != 1;
    phase.ragged = phase.drafts && s.packed && s.variable_drafts;
  }
  phase.tokens = phase.ragged ? std::clamp<Size>(rows_left, 0, count * phase.max_q_len) : count * phase.max_q_len;
  check_decode(batch, phase);
  return phase;
}

Size shard_rows(const Batch& batch, const Part& phase) {
  const Size ranks = batch.settings.cp_size;
  if (ranks == 1 || !phase.prefill) return ceil_div(phase.tokens, ranks);
  Size rows = 0;
  for (const int length : batch.prompt_lengths.first(phase.count)) rows += ceil_div<Size>(length, ranks);
  return rows;
}

void read_phases(Batch& batch) {
  const Settings& s = batch.settings;
  const Shape& qkv = batch[kQkv].shape;
  const Size sequences = batch[kContextLengths].shape[0], prefills = count_prefills(batch, sequences);
  const Size rows = s.packed ? qkv[0] : qkv[0] * qkv[1];
  if (s.packed) batch.prompt_lengths = host_values<int>(batch[kHostContextLengths], sequences);

  Size taken = 0;
  const auto add = [&](Part phase) {
    read_history(batch, phase);
    phase.shard = shard_rows(batch, phase);
    taken += phase.shard;
    batch.phases.push_back(phase);
  };
  if (prefills > 0) add(prefill_of(batch, prefills));
  if (prefills < sequences) add(decode_of(batch, prefills, sequences - prefills, taken, rows - taken));
  if (taken != rows) {
    refuse(kQkv, " has ", rows, " tokens; by ", kRequestTypes, " and ", kHostContextLengths, " it must have ", taken);
  }
}

}  // namespace

template <class T>
std::span<const T> host_values(const Buffer& input, Size count) {
  if (input.elements() < count || (count > 0 && input.data == nullptr)) {
    refuse(input.name, " has ", input.data ? input.elements() : 0, " values; it must have at least ", count);
  }
  return {static_cast<const T*>(input.data), std::size_t(count)};
}
template std::span<const char> host_values(const Buffer&, Size);
template std::span<const Size> host_values(const Buffer&, Size);

Batch measure_batch(const Settings& s, const Buffers& buffers) {
  Batch batch{s, buffers};
  const Size width = Size{s.heads} * s.head_size, kv_width = Size{2} * s.kv_heads * s.head_size;
  expect_width(s, batch[kQkv], s.unfused ? width : width + kv_width);
  batch[kContextLengths].expect({kAny});
  batch[kLongestEncoder].expect({kAny});
  batch[kBlockOffsets].expect({kAny, kAny, 2, kAny});
  batch[kPastCache].expect({kAny, 2, s.own_kv_heads(), kAny, s.head_size});
  if (s.has_pages()) batch.capacity = batch[kBlockOffsets].shape[3] * s.tokens_per_block;
  if (s.has_linear_cache()) batch.capacity = batch[kPastCache].shape[3];
  if (s.cached && !s.cross) {
    batch[kIndirection].expect({kAny, kAny, kAny});
    batch.beam_width = batch[kIndirection].shape[1];
  }
  return batch;
}

Batch read_batch(const Settings& s, const Buffers& buffers) {
  Batch batch = measure_batch(s, buffers);
  check_tokens(batch);
  check_weights(batch);
  read_window(batch);
  read_phases(batch);
  if (s.cross && !batch.phases.empty() && batch.phases[0].prefill) {
    expect_width(s, batch[kCrossKv], Size{2} * s.kv_heads * s.head_size);
  }
  if (s.has_pages()) batch.pool = pool_of(batch);
  return batch;
}

bool can_halve(const Batch& batch, const Part& part) {
  return part.prefill ? part.count > 1 : !part.ragged && part.count > batch.beam_width;
}

std::pair<Part, Part> halve(const Batch& batch, const Part& part) {
  const auto slice = [&](Size first, Size count, Size first_token) {
    Part half = part;
    half.first = first;
    half.count = count;
    half.first_token = first_token;
    half.tokens = count * part.max_q_len;
    if (part.ragged) {
      const std::span<const int> lengths = batch.prompt_lengths.subspan(first, count);
      half.tokens = sum_of(lengths);
      half.max_q_len = std::ranges::max(lengths);
    }
    return half;
  };
  const Size unit = part.prefill ? 1 : batch.beam_width;
  const Part front = slice(part.first, part.count / unit / 2 * unit, part.first_token);
  return {front, slice(front.first + front.count, part.count - front.count, front.first_token + front.tokens)};
}

}  // namespace foveal::trt::gpt
