// Rows of Q, K or V in shared memory.
//
// A tile is a row of panels, each 128 bytes wide. Chunk c (16 bytes) of a panel's row r lies at c XOR r mod 8, so that
// neither the copies, which write eight chunks of a row, nor ldmatrix, which reads a chunk of eight rows, have a bank
// conflict.
#pragma once

#include "cuda/device/channels.cuh"
#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/ptx/mma.cuh"
#include "cuda/device/ptx/thread.cuh"
#include "cuda/kernels/portable/traits.cuh"

namespace foveal::cuda::portable {

FOVEAL_INLINE int row_copier() { return u32(ptx::thread()) / 8; }
FOVEAL_INLINE int chunk_in_row() { return u32(ptx::thread()) % 8; }

// Where a thread starts in a row. The copy by elements, whose stride is unknown, finds its own places.
template <class T>
FOVEAL_INLINE int own_offset() {
  return T::kVariant.aligned_inputs ? 16 * chunk_in_row() : 0;
}

// Two ways to tell a thread where its first chunk of each pass lies. The first is for rows one stride apart.
template <class T>
class StridedRows {
 public:
  FOVEAL_INLINE StridedRows(const char* first, i64 stride)
      : next_(first + row_copier() * stride + own_offset<T>()), step_(T::kPassRows * stride) {}

  FOVEAL_INLINE const char* next() {
    const char* chunk = next_;
    next_ += step_;
    return chunk;
  }

 private:
  const char* next_;
  i64 step_;
};

// In the second each thread looks up one row, so that a whole tile costs one trip to the page table.
template <class T>
class ScatteredRows {
 public:
  FOVEAL_INLINE static int row_to_find() { return row_copier() + chunk_in_row() * T::kPassRows; }
  FOVEAL_INLINE explicit ScatteredRows(const char* found) : found_(reinterpret_cast<u64>(found)) {}

  FOVEAL_INLINE const char* next() {
    const u64 high = ptx::shfl(u32(found_ >> 32), finder_), low = ptx::shfl(u32(found_), finder_);
    ++finder_;
    return reinterpret_cast<const char*>(high << 32 | low) + own_offset<T>();
  }

 private:
  u64 found_;
  int finder_ = ptx::lane() / 8 * 8;
};

// Which of a thread's passes have a row, where the rows that ScatteredRows finds have gaps.
struct PresentPasses {
  u32 bits;

  FOVEAL_INLINE static PresentPasses vote(bool has_found) {
    return {ptx::vote_ballot(has_found) >> ptx::lane() / 8 * 8};
  }
};

template <class T>
FOVEAL_INLINE bool is_present(PresentPasses present, int pass) {
  return (present.bits >> pass & 1) != 0;
}
template <class T>
FOVEAL_INLINE bool is_present(Range rows, int pass) {
  return u32(row_copier() - rows.begin) + pass * T::kPassRows < u32(rows.size());
}

// kRowBytes of each row are filled: the tensor's channels, and then zeros.
template <class T, int kRows, int kRowBytes>
class alignas(kPanelBytes) SharedTile {
 public:
  // The whole CTA calls this. Rows that are not `present` are not read, and become zero.
  template <class Rows, class Present = Range>
  FOVEAL_INLINE void request(Rows rows, Present present, int channels, i64 channel_stride) {
    if constexpr (T::kVariant.aligned_inputs) {
      FOVEAL_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) copy_chunks(pass, rows.next(), is_present<T>(present, pass), channels);
    } else {
      FOVEAL_NO_UNROLL
      for (int pass = 0; pass < kPasses; ++pass)
        copy_elements(pass, rows.next(), is_present<T>(present, pass) ? channels : 0, channel_stride);
    }
  }

  // The same for the rows of an 8-bit cache. A thread puts 16 bytes where the first of their dequantised values will
  // lie, so that it can dequantise them with no barrier and no more memory.
  template <class Rows, class Present>
  FOVEAL_INLINE void request_8_bit(Rows rows, Present present, int channels, i64 channel_stride) {
    FOVEAL_UNROLL
    for (int row = row_copier(), pass = 0; pass < kPasses; ++pass, row += T::kPassRows) {
      const char* from = rows.next();
      const int count = is_present<T>(present, pass) ? channels : 0;
      for_own_bytes([&](int channel) {
        const u32 to = offset(row, channel * T::kElementBytes);
        if constexpr (T::kVariant.aligned_inputs) {
          ptx::cp_async(start() + to, from + (channel - own_offset<T>()), channel < count ? kOwnBytes : 0);
        } else {
          FOVEAL_NO_UNROLL
          for (int i = 0; i < kOwnBytes; ++i)
            bytes_[to + i] = channel + i < count ? from[(channel + i) * channel_stride] : 0;
        }
      });
    }
  }

  // Once this thread's bytes have arrived.
  FOVEAL_INLINE void dequantize(float scale) {
    FOVEAL_UNROLL
    for (int row = row_copier(), pass = 0; pass < kPasses; ++pass, row += T::kPassRows) {
      for_own_bytes([&](int channel) {
        float x[kOwnBytes];
        Cache<T>::decode(Channels<Cache<T>::kStored, kOwnBytes>::load(bytes_ + offset(row, channel * T::kElementBytes)),
                         scale, x);
        store_own(row, channel, x);
      });
    }
  }

  // Fills the tile from a cache with block scales, by plain loads. `found` is the slot of the row that this thread has
  // looked up, as for ScatteredRows.
  template <class Present>
  FOVEAL_INLINE void read_blocks(const rules::Problem& p, rules::Slot found, Present present, int kv_head, rules::Kv kv,
                                 Range channels) {
    static_assert(kOwnBytes == rules::kRunChannels);
    using Run = rules::Run<typename Cache<T>::Format>;
    const float scale = Cache<T>::scale(p, kv_head, kv);
    FOVEAL_NO_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto of_finder = [&](int own) { return int(ptx::shfl(u32(own), ptx::lane() / 8 * 8 + pass)); };
      const auto row = rules::BlockRow::of(p, {of_finder(found.page), of_finder(found.token)}, kv_head, kv);
      for_own_bytes([&](int channel) {
        const bool exists = is_present<T>(present, pass) && channel < channels.size();
        float x[kOwnBytes];
        Cache<T>::decode(exists ? Run::load(row, channels.begin + channel) : Run{}, scale, x);
        store_own(row_copier() + pass * T::kPassRows, channel, x);
      });
    }
  }

  // Requests rows that are all there. `chunk_at(row, byte)` is where 16 bytes lie.
  template <class ChunkAt>
  FOVEAL_INLINE void request_chunks(ChunkAt chunk_at) {
    FOVEAL_UNROLL
    for (int i = 0; i < kPasses * kPanels; ++i) {
      const int row = i / kPanels * T::kPassRows + row_copier(), byte = i % kPanels * kPanelBytes + 16 * chunk_in_row();
      if (byte < kRowBytes) ptx::cp_async(start() + offset(row, byte), chunk_at(row, byte), 16);
    }
  }

  // 16 rows by 32 bytes, from a multiple of each, as the A operand of an MMA.
  FOVEAL_INLINE uint4 rows_operand(int row, int byte) const {
    return ptx::ldmatrix(start() + offset(ptx::lane() % 16, ptx::lane() / 16 * 16, row, byte));
  }
  // The same, as the B operands of two MMAs, whose columns are 8 of these rows each.
  FOVEAL_INLINE uint4 columns_operands(int row, int byte) const {
    const int lane = ptx::lane();
    return ptx::ldmatrix(start() + offset(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16, row, byte));
  }
  // The same, as the B operands of two 16-bit MMAs along these rows, whose columns are 8 channels each.
  FOVEAL_INLINE uint4 transposed_operands(int row, int byte) const {
    return ptx::ldmatrix_trans(start() + offset(ptx::lane() % 16, ptx::lane() / 16 * 16, row, byte));
  }

  FOVEAL_INLINE u32 word(int lane_row, int lane_byte, int row, int byte) const {
    return *reinterpret_cast<const u32*>(bytes_ + offset(lane_row, lane_byte, row, byte));
  }

 private:
  static constexpr int kPanels = ceil_div(kRowBytes, kPanelBytes), kPasses = kRows / T::kPassRows;
  static_assert(kRows % T::kPassRows == 0);
  static constexpr int kOwnBytes = 16;

  // Calls `visit` with the first channel of each run of 8-bit values that this thread has in a row.
  template <class Visit>
  FOVEAL_INLINE static void for_own_bytes(Visit visit) {
    FOVEAL_UNROLL
    for (int first = 0; first * T::kElementBytes < kRowBytes; first += 8 * kOwnBytes) {
      const int channel = first + kOwnBytes * chunk_in_row();
      if (channel * T::kElementBytes < kRowBytes) visit(channel);
    }
  }

  FOVEAL_INLINE void store_own(int row, int channel, const float (&x)[kOwnBytes]) {
    constexpr int kChunkChannels = 16 / T::kElementBytes;
    FOVEAL_UNROLL
    for (int i = 0; i < kOwnBytes; i += kChunkChannels) {
      Channels<T::kType, kChunkChannels>::pack(x + i).store(bytes_ + offset(row, (channel + i) * T::kElementBytes));
    }
  }

  FOVEAL_INLINE static u32 offset(u32 row, u32 byte) {
    return (byte / kPanelBytes * kRows + row) * kPanelBytes + (byte % kPanelBytes ^ row % 8 * 16);
  }

  // A lane's place, from a corner at multiples of 8 rows and 32 bytes. Spelled as two terms, so that a loop over
  // corners needs four registers and the rest are immediates.
  FOVEAL_INLINE static u32 offset(u32 lane_row, u32 lane_byte, u32 row, u32 byte) {
    const u32 in_panel = byte % kPanelBytes;
    return (offset(lane_row, lane_byte) ^ in_panel) + ((byte - in_panel) * kRows + row * kPanelBytes);
  }

  FOVEAL_INLINE u32 start() const { return ptx::shared_address(bytes_); }

  FOVEAL_INLINE void copy_chunks(int pass, const char* from, bool present, int channels) {
    const int row = pass * T::kPassRows, own_byte = 16 * chunk_in_row();
    const u32 to = start() + offset(row_copier() + row % 8, own_byte, row / 8 * 8, 0);
    FOVEAL_UNROLL
    for (int byte = 0; byte < kRowBytes; byte += kPanelBytes) {
      if (byte + own_byte < kRowBytes) {
        ptx::cp_async(to + byte * kRows, from + byte,
                      present && byte + own_byte < channels * T::kElementBytes ? 16 : 0);
      }
    }
  }

  FOVEAL_INLINE void copy_elements(int pass, const char* from, int channels, i64 stride) {
    const auto word_at = [&](int byte) -> u32 {
      const int channel = byte / T::kElementBytes;
      const char* element = from + channel * stride;
      if constexpr (T::kElementBytes == 4) {
        return channel < channels ? *reinterpret_cast<const u32*>(element) : 0;
      } else {
        const u32 low = channel < channels ? *reinterpret_cast<const u16*>(element) : 0;
        const u32 high = channel + 1 < channels ? *reinterpret_cast<const u16*>(element + stride) : 0;
        return low | high << 16;
      }
    };
    FOVEAL_NO_UNROLL
    for (int byte = 16 * chunk_in_row(); byte < kRowBytes; byte += kPanelBytes) {
      const uint4 chunk{word_at(byte), word_at(byte + 4), word_at(byte + 8), word_at(byte + 12)};
      *reinterpret_cast<uint4*>(bytes_ + offset(row_copier() + pass * T::kPassRows, byte)) = chunk;
    }
  }

  char bytes_[kPanels * kRows * kPanelBytes];
};

}  // namespace foveal::cuda::portable
