// The host twin of src/cuda/device/ptx/copy.cuh.
#pragma once

#include "builtins.h"

namespace foveal::emulator {

void cp_async_wait(int pending);

}  // namespace foveal::emulator

namespace foveal::ptx {

void cp_async(u32 to, const void* from, int bytes);
inline void cp_async_evict_first(u32 to, const void* from, int bytes) { cp_async(to, from, bytes); }
void cp_async_word(u32 to, const void* from, bool exists);
void cp_async_commit();

template <int kPending>
void cp_async_wait() {
  emulator::cp_async_wait(kPending);
}

inline void st_global_if(bool wanted, void* to, uint4 x) {
  if (wanted) *static_cast<uint4*>(to) = x;
}
inline void st_global_if(bool wanted, void* to, uint2 x) {
  if (wanted) *static_cast<uint2*>(to) = x;
}
inline void st_global_if(bool wanted, void* to, u32 x) {
  if (wanted) *static_cast<u32*>(to) = x;
}
inline void st_global_if(bool wanted, void* to, u8 x) {
  if (wanted) *static_cast<u8*>(to) = x;
}
inline void st_global_if(bool wanted, void* to, float x) {
  if (wanted) *static_cast<float*>(to) = x;
}

}  // namespace foveal::ptx
