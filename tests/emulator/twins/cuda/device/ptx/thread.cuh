// The host twin of src/cuda/device/ptx/thread.cuh. The emulator defines what a twin only declares.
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
void setmaxnreg_dec(int count);
void setmaxnreg_inc(int count);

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

void syncwarp();
template <class T>
T shfl(T x, int from_lane) {
  return __builtin_bit_cast(T, emulator::shuffle(__builtin_bit_cast(u32, x), from_lane));
}
template <class T>
T shfl_xor(T x, int lane_bits) {
  return shfl(x, lane() ^ lane_bits);
}
u32 vote_ballot(bool x);
inline bool vote_any(bool x) { return vote_ballot(x) != 0; }
int redux_add(int x);
int redux_max(int x);
inline int warp_uniform(int x) { return shfl(x, 0); }
bool elect_sync();

bool syncthreads_or(bool x);
inline void syncthreads() { syncthreads_or(false); }
void bar_sync(int id, int threads);
void bar_arrive(int id, int threads);

template <int kCount>
void setmaxnreg_dec() {
  emulator::setmaxnreg_dec(kCount);
}
template <int kCount>
void setmaxnreg_inc() {
  emulator::setmaxnreg_inc(kCount);
}

void griddep_wait();
void griddep_wait_at_exit();
void griddep_launch_dependents();

u32 atom_add(u32* word, u32 x);
void atom_or(u32* word, u32 bits);
u32 atom_inc_acq_rel(u32* counter, u32 last);
inline void red_add_release(u32* counter, u32 x) { atom_add(counter, x); }
u32 ld_acquire(const u32* counter);

inline float2 ld_cg(const float2* from) { return *from; }
inline float4 ld_cg(const float4* from) { return *from; }
inline uint4 ld_cg(const uint4* from) { return *from; }
inline void st_cg(float4* to, float4 x) { *to = x; }
inline void prefetch_l1(const void* /*address*/) {}
inline uint4 ld_cs(const uint4* from) { return *from; }

}  // namespace foveal::ptx
