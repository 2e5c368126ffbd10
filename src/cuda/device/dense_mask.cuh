// A dense mask in a prefill kernel: how a partial tile of the mask reaches the scores.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/device/mask_summary.h"
#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/ptx/mma.cuh"

namespace foveal::cuda {

// The part of a mask that a warp's 16 rows read.
struct MaskRows {
  int sequence, head, first_row;
  int q_len, end_key;             // nothing is read from these on
  int sink_end = 0, skipped = 0;  // as in rules::Sequence

  FOVEAL_INLINE static MaskRows of(const rules::Features& f, const rules::Sequence& s, int head, int first_row,
                                   int end_key) {
    return {s.index, head, first_row, s.q_len, end_key, s.sink_end, f.sink_tokens ? s.skipped : 0};
  }
};

// The tiles of some MaskRows that are aligned and lie wholly inside the mask. All 32 lanes call `of`.
struct WholeTiles {
  const char* start;
  int end_key;

  FOVEAL_INLINE static WholeTiles of(const rules::Problem& p, const MaskRows& rows, bool aligned) {
    const bool whole = aligned && rows.skipped == 0 && rows.first_row + MmaLayout::kRows <= rows.q_len;
    const u64 start = u64(rules::mask_entry(p, rows.sequence, rows.head, whole ? rows.first_row : 0, 0));
    const u32 low = ptx::warp_uniform(int(start)), high = ptx::warp_uniform(int(start >> 32));
    return {reinterpret_cast<const char*>(u64(high) << 32 | low), ptx::warp_uniform(whole ? rows.end_key : 0)};
  }
  FOVEAL_INLINE bool include(Range keys) const { return keys.begin % 16 == 0 && keys.end <= end_key; }
};

// A tile of the mask, in shared memory that one warp owns.
template <Element kMask, int kTileKeys>
struct alignas(16) StagedMask {
  static constexpr int kEntryBytes = rules::bytes_of(kMask), kPitch = staged_mask_pitch(kMask, kTileKeys);

  char bytes[MmaLayout::kRows][kPitch];

  // As `request`, for one of the WholeTiles, in a fifth of the instructions.
  FOVEAL_INLINE void request(const rules::Problem& p, const WholeTiles& tiles, int first_key) {
    constexpr int kRowBytes = kTileKeys * kEntryBytes, kLanes = kRowBytes % 128 == 0 ? 8 : kRowBytes % 64 == 0 ? 4 : 2;
    ptx::syncwarp();
    const int own_row = ptx::lane() / kLanes, own_byte = ptx::lane() % kLanes * 16;
    const u32 to = ptx::shared_address(bytes[own_row] + own_byte);
    const char* from = tiles.start + (first_key * kEntryBytes + own_byte) + own_row * p.mask.token;
    FOVEAL_UNROLL
    for (int row = 0; row < MmaLayout::kRows; row += 32 / kLanes) {
      FOVEAL_UNROLL
      for (int byte = 0; byte < kRowBytes; byte += 16 * kLanes) {
        ptx::cp_async(to + row * kPitch + byte, from + row * p.mask.token + byte, 16);
      }
    }
  }

  // Starts the copy. Before `apply` the caller commits it, waits for it, and syncs the warp.
  FOVEAL_INLINE void request(const rules::Problem& p, const MaskRows& rows, int first_key, bool aligned) {
    ptx::syncwarp();  // every lane has read the last tile
    if (aligned && first_key % 16 == 0 && rows.skipped == 0) {
      copy_chunks(p, rows, first_key);
    } else {
      copy_entries(p, rows, first_key);
    }
  }

  FOVEAL_INLINE void apply(float (&scores)[kTileKeys / 2]) const {
    if constexpr (kEntryBytes == 2) {
      const u32 from = ptx::shared_address(&bytes[ptx::lane() % 16][ptx::lane() / 16 * 16]);
      FOVEAL_UNROLL
      for (int i = 0; i < kTileKeys / 2; i += 8) {
        const uint4 pairs = ptx::ldmatrix(from + 2 * MmaLayout::column_of(i));
        add(scores + i, ptx::unpack<kMask>(pairs.x));
        add(scores + i + 2, ptx::unpack<kMask>(pairs.y));
        add(scores + i + 4, ptx::unpack<kMask>(pairs.z));
        add(scores + i + 6, ptx::unpack<kMask>(pairs.w));
      }
    } else {
      FOVEAL_UNROLL
      for (int i = 0; i < kTileKeys / 2; i += 2) {
        const char* pair = &bytes[MmaLayout::row(MmaLayout::row_of(i))]
                                 [(MmaLayout::first_column() + MmaLayout::column_of(i)) * kEntryBytes];
        if constexpr (kMask == Element::kFloat32) {
          add(scores + i, *reinterpret_cast<const float2*>(pair));
        } else {
          const u32 flags = *reinterpret_cast<const u16*>(pair);
          scores[i] = flags & 0x00ff ? scores[i] : -kInfinity;
          scores[i + 1] = flags & 0xff00 ? scores[i + 1] : -kInfinity;
        }
      }
    }
  }

 private:
  FOVEAL_INLINE static void add(float* scores, float2 bias) {
    scores[0] += bias.x;
    scores[1] += bias.y;
  }

  FOVEAL_INLINE static const char* row_start(const rules::Problem& p, const MaskRows& rows, int row) {
    return rules::mask_entry(p, rows.sequence, rows.head, min(rows.first_row + row, rows.q_len - 1), 0);
  }

  // Four lanes share a row, as they do in the accumulators.
  FOVEAL_INLINE void copy_chunks(const rules::Problem& p, const MaskRows& rows, int first_key) {
    constexpr int kChunks = kTileKeys * kEntryBytes / 16;
    const int skipped = ptx::lane() % 4 * 16, left = (rows.end_key - first_key) * kEntryBytes - skipped;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = MmaLayout::row(half);
      const char* from = row_start(p, rows, row) + first_key * kEntryBytes + skipped;
      const u32 to = ptx::shared_address(bytes[row] + skipped);
      FOVEAL_UNROLL
      for (int chunk = 0; chunk < kChunks; chunk += 4) {
        if (chunk + 4 <= kChunks || chunk + ptx::lane() % 4 < kChunks) {
          ptx::cp_async(to + 16 * chunk, from + 16 * chunk, clamp(left - 16 * chunk, 0, 16));
        }
      }
    }
  }

  template <class Entry>
  FOVEAL_INLINE void copy_entries_as(const rules::Problem& p, const MaskRows& rows, int first_key) {
    FOVEAL_NO_UNROLL
    for (int first = 0; first < kTileKeys; first += 32) {
      const int column = min(first + ptx::lane(), kTileKeys - 1), key = min(first_key + column, rows.end_key - 1);
      const char* from = row_start(p, rows, 0) + (key < rows.sink_end ? key : key + rows.skipped) * p.mask.channel;
      FOVEAL_NO_UNROLL
      for (int half = 0; half < MmaLayout::kRows; half += 8) {
        Entry entries[8];
        FOVEAL_UNROLL
        for (int i = 0; i < 8; ++i) {
          entries[i] = *reinterpret_cast<const Entry*>(from);
          if (rows.first_row + half + i + 1 < rows.q_len) from += p.mask.token;
        }
        FOVEAL_UNROLL
        for (int i = 0; i < 8; ++i) reinterpret_cast<Entry*>(bytes[half + i])[column] = entries[i];
      }
    }
  }

  FOVEAL_INLINE void copy_entries(const rules::Problem& p, const MaskRows& rows, int first_key) {
    if constexpr (kEntryBytes == 1) copy_entries_as<u8>(p, rows, first_key);
    if constexpr (kEntryBytes == 2) copy_entries_as<u16>(p, rows, first_key);
    if constexpr (kEntryBytes == 4) copy_entries_as<u32>(p, rows, first_key);
  }
};

template <int kTileKeys>
struct StagedMask<Element::kNone, kTileKeys> {
  FOVEAL_INLINE void request(const rules::Problem&, const WholeTiles&, int) {}
  FOVEAL_INLINE void request(const rules::Problem&, const MaskRows&, int, bool) {}
  FOVEAL_INLINE void apply(float (&)[kTileKeys / 2]) const {}
};

}  // namespace foveal::cuda
