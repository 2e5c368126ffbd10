// The host twin of src/cuda/kernels/ptx/thread.cuh. The emulator defines what a twin only declares.
#pragma once

#include "builtins.h"

#define FOVEAL_KERNEL(name, Params, threads, ctas_per_sm)                                                        \
  static void name##_body(const Params& params);                                                                 \
  extern "C" __attribute__((visibility("default"))) const ::foveal::emulator::EntryPoint name{                   \
      [](const void* p) { name##_body(*static_cast<const Params*>(p)); }, sizeof(Params), threads, ctas_per_sm}; \
  static void name##_body([[maybe_unused]] const Params& params)

#define FOVEAL_UNROLL
#define FOVEAL_NO_UNROLL

namespace foveal::emulator {

[[gnu::const]] char* shared_memory();
u32 shuffle(u32 x, int from_lane);
void shrink_registers(int count);
void grow_registers(int count);

}  // namespace foveal::emulator

namespace foveal::ptx {

[[gnu::const]] int thread();
inline int lane() { return thread() & 31; }
[[gnu::const]] int cta(int axis = 0);
[[gnu::const]] int ctas(int axis = 0);

template <class Layout>
Layout& shared_memory() {
  return *reinterpret_cast<Layout*>(emulator::shared_memory());
}
[[gnu::const]] u32 shared_address(const void* pointer);

void assume(bool fact);

void sync_warp();
template <class T>
T shuffle(T x, int from_lane) {
  return __builtin_bit_cast(T, emulator::shuffle(__builtin_bit_cast(u32, x), from_lane));
}
template <class T>
T shuffle_xor(T x, int lane_bits) {
  return shuffle(x, lane() ^ lane_bits);
}
u32 ballot(bool x);
inline bool any(bool x) { return ballot(x) != 0; }
inline int uniform(int x) { return shuffle(x, 0); }
bool elect();

bool sync_cta_any(bool x);
inline void sync_cta() { sync_cta_any(false); }
void sync_named(int id, int threads);
void arrive_named(int id, int threads);

template <int kCount>
void shrink_registers() {
  emulator::shrink_registers(kCount);
}
template <int kCount>
void grow_registers() {
  emulator::grow_registers(kCount);
}

void await_earlier_kernels();
void outlast_earlier_kernels();
void admit_next_kernel();

u32 atomic_add(u32* word, u32 x);
void atomic_or(u32* word, u32 bits);
u32 count_arrival(u32* counter, u32 last);
u32 arrivals(const u32* counter);

inline float4 load_through_l2(const float4* from) { return *from; }
inline uint4 load_through_l2(const uint4* from) { return *from; }
inline void store_through_l2(float4* to, float4 x) { *to = x; }
inline uint4 load_for_last_time(const uint4* from) { return *from; }

}  // namespace foveal::ptx
