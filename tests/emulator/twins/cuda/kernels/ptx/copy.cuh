// The host twin of src/cuda/kernels/ptx/copy.cuh.
#pragma once

#include "builtins.h"

namespace foveal::emulator {

void wait_copies(int pending);

}  // namespace foveal::emulator

namespace foveal::ptx {

void copy_async(u32 to, const void* from, int bytes);
inline void stream_async(u32 to, const void* from, int bytes) { copy_async(to, from, bytes); }
void commit_copies();

template <int kPending>
void wait_copies() {
  emulator::wait_copies(kPending);
}

inline void store_if(bool wanted, void* to, uint4 x) {
  if (wanted) *static_cast<uint4*>(to) = x;
}
inline void store_if(bool wanted, void* to, uint2 x) {
  if (wanted) *static_cast<uint2*>(to) = x;
}
inline void store_if(bool wanted, void* to, u32 x) {
  if (wanted) *static_cast<u32*>(to) = x;
}
inline void store_if(bool wanted, void* to, u8 x) {
  if (wanted) *static_cast<u8*>(to) = x;
}
inline void store_if(bool wanted, void* to, float x) {
  if (wanted) *static_cast<float*>(to) = x;
}

}  // namespace foveal::ptx
