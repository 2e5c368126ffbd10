// Rows of Q, K or V in shared memory.
//
// A tile is a row of panels, each 128 bytes wide. Chunk c (16 bytes) of a panel's row r lies at c XOR r mod 8, so that
// neither the copies, which write eight chunks of a row, nor ldmatrix, which reads a chunk of eight rows, meet a bank
// twice.
#pragma once

#include "cuda/kernels/portable.h"
#include "cuda/kernels/ptx/copy.cuh"
#include "cuda/kernels/ptx/mma.cuh"
#include "cuda/kernels/ptx/thread.cuh"

namespace foveal::cuda {

constexpr rules::Features kFeatures = kVariant.features;
constexpr rules::Element kElement = kFeatures.element;
constexpr int kElementBytes = rules::bytes_of(kElement), kThreads = kVariant.tiling.threads();
constexpr int kPanelBytes = PortableVariant::kPanelBytes;

// Copies that any thread of the CTA has started become visible to all.
FOVEAL_INLINE void await_copies() {
  ptx::commit_copies();
  ptx::wait_copies<0>();
  ptx::sync_cta();
}

// kRowBytes of each row are filled: the tensor's channels, and then zeros.
template <int kRows, int kRowBytes>
class alignas(kPanelBytes) SharedTile {
 public:
  // The whole CTA calls it. `row_at` gives the address of a row, and is asked only for those that are `present`, of
  // which there is at least one. The others become zero.
  template <class RowAt>
  FOVEAL_INLINE void request(Range present, int channels, i64 channel_stride, RowAt row_at) {
    if constexpr (kVariant.aligned_inputs) {
      const char* from[kRows / kRowsAtOnce];  // first, so that reads of a page table overlap
      FOVEAL_UNROLL
      for (int row = 0; row < kRows; row += kRowsAtOnce) {
        from[row / kRowsAtOnce] = row_at(clamp(own_row() + row, present.begin, present.end - 1)) + own_byte();
      }
      FOVEAL_UNROLL
      for (int row = 0; row < kRows; row += kRowsAtOnce) {
        copy_chunks(row, from[row / kRowsAtOnce], present.contains(own_row() + row) ? channels : 0);
      }
    } else {
      copy_elements(present, channels, channel_stride, row_at);
    }
  }

  // The same in a third of the instructions, for aligned rows that are all present and one stride apart.
  FOVEAL_INLINE void request_run(const char* first, i64 stride, int channels) {
    const char* from = first + own_row() * stride + own_byte();
    FOVEAL_UNROLL
    for (int row = 0; row < kRows; row += kRowsAtOnce, from += kRowsAtOnce * stride) copy_chunks(row, from, channels);
  }

  // 16 rows by 32 bytes, from a multiple of each, as the first operand of a product.
  FOVEAL_INLINE uint4 rows_operand(int row, int byte) const {
    return ptx::load_matrices(start() + offset(ptx::lane() % 16, ptx::lane() / 16 * 16, row, byte));
  }
  // The same, as the second operands of two products, whose columns are 8 of these rows each.
  FOVEAL_INLINE uint4 columns_operands(int row, int byte) const {
    const int lane = ptx::lane();
    return ptx::load_matrices(start() + offset(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16, row, byte));
  }
  // The same, as the second operands of two 16-bit products along these rows, whose columns are 8 channels each.
  FOVEAL_INLINE uint4 transposed_operands(int row, int byte) const {
    return ptx::load_matrices_transposed(start() + offset(ptx::lane() % 16, ptx::lane() / 16 * 16, row, byte));
  }

  FOVEAL_INLINE u32 word(int lane_row, int lane_byte, int row, int byte) const {
    return *reinterpret_cast<const u32*>(bytes_ + offset(lane_row, lane_byte, row, byte));
  }

 private:
  static constexpr int kPanels = ceil_div(kRowBytes, kPanelBytes);
  static constexpr int kRowsAtOnce = kThreads / 8;  // eight threads copy a row
  static_assert(kRows % kRowsAtOnce == 0);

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

  // The first chunk that this thread copies.
  FOVEAL_INLINE static int own_row() { return u32(ptx::thread()) / 8; }
  FOVEAL_INLINE static int own_byte() { return u32(ptx::thread()) % 8 * 16; }

  // This thread's chunks of the row that lies `row` past its first.
  FOVEAL_INLINE void copy_chunks(int row, const char* from, int channels) {
    const u32 to = start() + offset(own_row() + row % 8, own_byte(), row / 8 * 8, 0);
    FOVEAL_UNROLL
    for (int byte = 0; byte < kRowBytes; byte += kPanelBytes) {
      if (byte + own_byte() < kRowBytes) {
        ptx::copy_async(to + byte * kRows, from + byte, byte + own_byte() < channels * kElementBytes ? 16 : 0);
      }
    }
  }

  template <class RowAt>
  FOVEAL_INLINE void copy_elements(Range present, int channels, i64 stride, RowAt row_at) {
    FOVEAL_NO_UNROLL
    for (int row = own_row(); row < kRows; row += kRowsAtOnce) {
      const char* from = row_at(clamp(row, present.begin, present.end - 1));
      const int end = present.contains(row) ? channels : 0;
      const auto word_at = [&](int byte) -> u32 {
        const int channel = byte / kElementBytes;
        const char* element = from + channel * stride;
        if constexpr (kElementBytes == 4) return channel < end ? *reinterpret_cast<const u32*>(element) : 0;
        const u32 low = channel < end ? *reinterpret_cast<const u16*>(element) : 0;
        const u32 high = channel + 1 < end ? *reinterpret_cast<const u16*>(element + stride) : 0;
        return low | high << 16;
      };
      FOVEAL_NO_UNROLL
      for (int byte = own_byte(); byte < kRowBytes; byte += kPanelBytes) {
        *reinterpret_cast<uint4*>(bytes_ + offset(row, byte)) = {word_at(byte), word_at(byte + 4), word_at(byte + 8),
                                                                 word_at(byte + 12)};
      }
    }
  }

  char bytes_[kPanels * kRows * kPanelBytes];
};

}  // namespace foveal::cuda
