// The main loop of a consumer warp, which computes attention for 16 rows of every work tile.
#pragma once

#include "cuda/kernels/hopper/attention_16_bit.cuh"
#include "cuda/kernels/hopper/attention_8_bit.cuh"

namespace foveal::cuda::hopper {

// The key tiles after the first. The softmax of tile j runs while the tensor cores compute P V of tile j - 1, and under
// the GEMMs of the other warpgroups (ping-pong).
template <class T>
FOVEAL_INLINE void mainloop(Attention16<T>& attention, Consumer<T>& consumer, Cursor<T>& cursor) {
  constexpr int kCount = T::kTileKeys / 2, kUnderPv = T::kVariant.overlap * T::kTileKeys / 64 * 4;
  while (!cursor.at_last_tile()) {
    Scores<T> s;
    const Stage<T> v = consumer.advance(cursor);
    consumer.ping_pong_sync();

    // S = Q K^T of tile j
    attention.issue_qk(s, consumer, cursor);
    consumer.read_key_tile_info(cursor);
    const LinearBiases biases = attention.linear_biases(cursor);
    const bool slow_path = attention.needs_slow_path(cursor, biases);

    // O += P V of tile j - 1
    consumer.wait_for_values(v);
    attention.issue_pv(v);

    // P = softmax(S), as soon as S has arrived
    ptx::wgmma_wait<1>();
    consumer.ping_pong_arrive();
    fence_operands(s);
    consumer.release_keys(cursor);
    const bool running_max = attention.needs_running_max(cursor);
    const Rescale<MmaLayout> rescale = attention.mask_and_update_row_max(s, cursor, biases, slow_path, running_max);
    attention.template exp2<0, kUnderPv>(s);
    attention.fence_softmax(s, kUnderPv);

    // The rest of P, and the rescale of O, once P V has released their registers
    consumer.wait_for_values(v);  // without a loop here, ptxas lifts the next wait above the exponentials
    ptx::wgmma_wait<0>();
    attention.finish_pv(v);
    attention.template exp2<kUnderPv, kCount>(s);
    attention.pack_p_and_rescale(s, rescale, running_max);
  }
}

// Waits for a work tile and computes its first S, with nothing to overlap. Returns false once there is no more work.
template <class Attention, class T>
FOVEAL_INLINE bool prologue(Consumer<T>& consumer, Cursor<T>& cursor, typename Attention::Dots& s) {
  int tiles = WorkTile::kPause;
  while (tiles == WorkTile::kPause) tiles = consumer.take_work(cursor);
  if (tiles == WorkTile::kExit) return false;
  // With packed rows the other warpgroups may have skipped this prologue, so its GEMM takes no turn.
  if (!T::kPacked) consumer.ping_pong_sync();
  Attention::issue_qk(s, consumer, cursor);
  if (!T::kPacked) consumer.ping_pong_arrive();
  ptx::wgmma_wait<0>();
  return true;
}

// The persistent loop over work tiles.
template <class Attention, class T>
FOVEAL_INLINE void consume(Consumer<T> consumer) {
  if (consumer.warpgroup() == T::kWarpgroups - 1) consumer.ping_pong_arrive();
  Cursor<T> cursor{};
  Carry<T::kValueDim / 2> carry;
  typename Attention::Dots first_s;
  while (prologue<Attention>(consumer, cursor, first_s)) {
    for (bool more = true; more;) {
      consumer.begin_work(cursor);
      Attention attention(consumer, cursor);
      if (!cursor.is_later_segment()) consumer.request_mask(cursor, cursor.info.tile);
      attention.first_softmax(cursor, first_s);
      if constexpr (T::kQuantized) {
        attention.mainloop(cursor);
      } else {
        mainloop(attention, consumer, cursor);
      }

      // O += P V of the last tile
      const Cursor<T> ended = cursor;
      consumer.wait_for_values(ended.stage);
      consumer.ping_pong_sync();
      attention.issue_pv(ended.stage);
      if constexpr (T::kQuerySlots > 1 && T::kVariant.overlap > 0) {
        // The next work tile's first Q K^T overlaps this epilogue. It is issued even if there is no more work: with a
        // branch around it, ptxas serialises every wgmma.
        more = consumer.take_work(cursor, /*holds_values=*/true) > 0;
        Attention::issue_qk(first_s, consumer, cursor);
        consumer.ping_pong_arrive();
        ptx::wgmma_wait<1>();
        consumer.epilogue(ended, attention.finish_pv(ended.stage), carry);
        ptx::wgmma_wait<0>();
      } else {
        more = false;
        consumer.ping_pong_arrive();
        ptx::wgmma_wait<0>();
        consumer.epilogue(ended, attention.finish_pv(ended.stage), carry);
      }
    }
  }
  if (T::kOutPanels > 0) ptx::tma_store_wait_read();
}

}  // namespace foveal::cuda::hopper
