// Caches with a scale for each block of a token's channels. Each format is a struct in formats/, with:
//
//   kCode, kBlock                 the element of its codes, and the channels that share a scale
//   kCodedChannels, kTailOffset   later channels, the *tail*, are bfloat16 from this byte of the row on
//   Scale, scale_for, value_of    a stored scale, the one for a block's largest magnitude, and what it stands for
//
// Rows are aligned to 8 bytes, and are read and written in *runs* of 16 channels.
#pragma once

#include "rules/formats/deepseek.h"
#include "rules/formats/nvfp4.h"

namespace foveal::rules {

constexpr int kRunChannels = 16, kBlockRowAlignment = 8;

// Calls `visit` with the format of Features::stored.
template <class Visit>
FOVEAL_INLINE constexpr auto visit_block_format(Element stored, Visit visit) {
  if (stored == Element::kRecord656) return visit(Record656Format{});
  if (stored == Element::kRecord584) return visit(Record584Format{});
  return visit(Nvfp4Format{});
}

// One head of one token.
struct BlockRow {
  char *codes, *scales;
  i64 scale_stride;

  FOVEAL_INLINE static BlockRow of(const Problem& p, Slot slot, int kv_head, Kv kv) {
    const bool is_key = kv == Kv::kKey;
    const View codes = View::either(is_key, p.k, p.v), scales = View::either(is_key, p.k_blocks, p.v_blocks);
    return {codes.row(slot.page, slot.token, kv_head), scales.row(slot.page, slot.token, kv_head), scales.channel};
  }

  template <class Format>
  FOVEAL_INLINE typename Format::Scale& scale_of(int channel) const {
    return *reinterpret_cast<typename Format::Scale*>(scales + quotient(channel, Format::kBlock) * scale_stride);
  }

  template <class Format>
  FOVEAL_INLINE char* address_of(int channel) const {
    if (channel >= Format::kCodedChannels) return codes + Format::kTailOffset + 2 * (channel - Format::kCodedChannels);
    return codes + (Format::kCode == Element::kNvfp4 ? quotient(channel, 2) : channel);
  }
};

// The stored bits of a run.
template <class Format>
struct Run {
  static constexpr int kCodeWords = Format::kCode == Element::kNvfp4 ? 1 : 2, kTailWords = 4;

  bool is_tail;
  typename Format::Scale scale;
  u64 words[kTailWords];

  // `y` is the run's channels, already divided by the head's scale. `largest` is the larger_magnitude of its block.
  FOVEAL_INLINE static Run encode(int channel, const float* y, float largest) {
    Run run{.is_tail = channel >= Format::kCodedChannels, .scale = Format::scale_for(largest), .words = {}};
    const float scale = Format::value_of(run.scale);
    if (run.is_tail) {
      run.fill<16>([&](int i) { return to_bfloat16(y[i]); });
    } else if constexpr (Format::kCode == Element::kNvfp4) {
      run.fill<4>([&](int i) { return to_e2m1(y[i], scale); });
    } else {
      const float reciprocal = float_of(2 * bits_of(1) - bits_of(scale));  // of a power of two
      run.fill<8>([&](int i) { return to_e4m3(y[i] * reciprocal); });
    }
    return run;
  }

  FOVEAL_INLINE static Run load(BlockRow row, int channel) {
    Run run{.is_tail = channel >= Format::kCodedChannels, .scale = {}, .words = {}};
    const auto* from = reinterpret_cast<const u64*>(row.address_of<Format>(channel));
    for (int i = 0; i < kTailWords; ++i) run.words[i] = i < kCodeWords || run.is_tail ? from[i] : 0;
    if (!run.is_tail) run.scale = row.scale_of<Format>(channel);
    return run;
  }

  FOVEAL_INLINE void store(BlockRow row, int channel) const {
    auto* to = reinterpret_cast<u64*>(row.address_of<Format>(channel));
    for (int i = 0; i < kTailWords; ++i) {
      if (i < kCodeWords || is_tail) to[i] = words[i];
    }
    if (!is_tail && channel % Format::kBlock == 0) row.scale_of<Format>(channel) = scale;
  }

 private:
  template <int kBits, class BitsAt>
  FOVEAL_INLINE void fill(BitsAt bits_at) {
    for (int i = 0; i < kRunChannels; ++i) words[i * kBits / 64] |= u64{bits_at(i)} << i * kBits % 64;
  }
};

}  // namespace foveal::rules
