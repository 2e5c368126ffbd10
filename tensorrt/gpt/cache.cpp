#include "gpt/cache.h"

#include <limits>

#include "gpt/kernels.h"

namespace foveal::trt::gpt {
namespace {

KVCache linear_cache(const Batch& batch, const Part& part) {
  const Size heads = batch.settings.own_kv_heads(), dim = batch.settings.head_size;
  const Size head = batch.capacity * dim, half = heads * head;
  const auto from = [&](Size first) {
    return batch.buffers.output(kPresentCache)
        .view({part.count, batch.capacity, heads, dim}, {2 * half, dim, head, 1}, 2 * half * part.first + first);
  };
  return {.k = from(0), .v = from(half)};
}

// A block holds either keys or values, so both halves of the cache are one tensor with two page tables. No input gives
// the size of a pool.
KVCache paged_cache(const Batch& batch, const Part& part, Device device) {
  const Settings& s = batch.settings;
  const auto blocks_at = [&](void* address) {
    constexpr Size kAnyNumber = std::numeric_limits<int>::max();
    return permute(contiguous(address, dtype_of(s.cache_type()),
                              {kAnyNumber, s.own_kv_heads(), s.tokens_per_block, s.head_size}, device),
                   {0, 2, 1, 3});
  };
  const Buffer& offsets = batch[kBlockOffsets];
  const Size sequences = offsets.shape[1], width = offsets.shape[3];
  if (offsets.data && sequences < part.first + part.count) offsets.expect({kAny, part.first + part.count, 2, kAny});
  const auto table = [&](int half) {
    return offsets.view({part.count, width}, {2 * width, 1},
                        (2 * (batch.pool.index * sequences + part.first) + half) * width);
  };
  KVCache cache{.page_table = table(0), .v_page_table = table(1)};
  cache.k = cache.v = blocks_at(batch.pool.primary);
  if (batch.pool.secondary) cache.second_k = cache.second_v = blocks_at(batch.pool.secondary);
  return cache;
}

// TensorRT-LLM's indirection is a ring of its own: past the sink tokens it wraps around at its last axis.
Beams beams_of(const Batch& batch, const Part& part, const KVCache& cache, Launcher& launcher) {
  const Size beams = batch.beam_width, slots = batch[kIndirection].shape[2], sinks = batch.sink_tokens;
  const Tensor given =
      batch[kIndirection].view({part.count / beams, beams, slots}, (part.first - part.first_of_phase) * slots);
  const Tensor prompt_lengths = batch.per_sequence(kContextLengths, part);
  const Size start = cache.ring ? cache.ring->start.value_or(sinks) : sinks;
  const bool agrees = cache.ring ? start == sinks && slots == batch.capacity : part.longest <= slots;
  if (agrees || batch.window > slots) return {given, prompt_lengths};  // the engine refuses one that is too short

  const Tensor by_slot = launcher.scratch(DType::kInt32, {part.count / beams, beams, batch.capacity});
  launcher.for_each(part.count * batch.capacity, BeamsBySlot{.by_slot = data_of<int>(by_slot),
                                                             .given = data_of<int>(given),
                                                             .lengths = data_of<int>(cache.lengths),
                                                             .slots = batch.capacity,
                                                             .given_slots = slots,
                                                             .sinks = sinks,
                                                             .ring_start = start});
  return {by_slot, prompt_lengths};
}

}  // namespace

// The ring takes every slot that it can, so that no token has to move when a sequence first outgrows the cache. In a
// paged cache it leaves the sink tokens their last block, if the window fits even so.
std::optional<Size> ring_start(const Batch& batch, const Part& part) {
  const Settings& s = batch.settings;
  if (!s.cached || s.cross || batch.window > batch.capacity) return std::nullopt;
  const Size gap = s.paged ? round_up<Size>(batch.sink_tokens, s.tokens_per_block) - batch.sink_tokens : 0;
  if (gap > 0 && batch.window + gap <= batch.capacity) return batch.sink_tokens + gap;
  return part.longest > batch.capacity ? std::optional(batch.sink_tokens) : std::nullopt;
}

bool has_window(const Batch& batch, const Part& part) {
  const Settings& s = batch.settings;
  const bool slides = s.mask == MaskType::kCausal || s.mask == MaskType::kSlidingWindow;
  if (s.cross || (part.prefill && (s.dense_prefill || !slides))) return false;
  return batch.window < (s.cached ? batch.capacity : part.max_kv_len) || ring_start(batch, part);
}

KVCache cache_of(const Batch& batch, const Part& part, Launcher& launcher) {
  const Settings& s = batch.settings;
  KVCache cache = s.paged ? paged_cache(batch, part, launcher.device()) : linear_cache(batch, part);
  cache.lengths = batch.per_sequence(s.cross ? kEncoderLengths : kLengths, part);
  cache.lengths_include_new = true;
  cache.k_scale = cache.v_scale = batch[kDequantScale].view({1});
  cache.position_shift = s.position_shift;
  if (const std::optional<Size> start = ring_start(batch, part)) cache.ring = Ring{.start = start};
  if (!part.prefill && batch.beam_width > 1) cache.beams = beams_of(batch, part, cache, launcher);
  return cache;
}

}  // namespace foveal::trt::gpt
