// A thread's indices, and the synchronisation of a warp, a CTA and a grid. Wrappers are named after their instructions.
//
// This folder is the only place with assembly or a CUDA built-in. tests/emulator/ has a host version of each file.
#pragma once

#include "rules/basics.h"

// Opens a kernel's body, in which `params` is its one argument.
#define FOVEAL_KERNEL(name, Params, threads, ctas_per_sm) \
  extern "C" __global__ void __launch_bounds__(threads, ctas_per_sm) name(const __grid_constant__ Params params)

#define FOVEAL_UNROLL _Pragma("unroll")
#define FOVEAL_NO_UNROLL _Pragma("unroll 1")

namespace foveal::ptx {

inline int thread() { return threadIdx.x; }
inline int lane() { return threadIdx.x % 32; }
inline int cta(int axis = 0) { return axis == 0 ? blockIdx.x : axis == 1 ? blockIdx.y : blockIdx.z; }
inline int ctas(int axis = 0) { return axis == 0 ? gridDim.x : axis == 1 ? gridDim.y : gridDim.z; }

// The CTA's shared memory, which starts with unknown contents.
template <class Layout>
Layout& shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Layout*>(memory);
}
inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Lets the compiler rely on something that the host has made sure of.
FOVEAL_INLINE void assume(bool fact) { __builtin_assume(fact); }

// ---- A warp. All 32 lanes must call these together; values are 4 bytes wide. ----

inline void syncwarp() { __syncwarp(); }
template <class T>
T shfl(T x, int from_lane) {
  return __shfl_sync(~0U, x, from_lane);  // modulo 32
}
template <class T>
T shfl_xor(T x, int lane_bits) {
  return __shfl_xor_sync(~0U, x, lane_bits);
}
inline u32 vote_ballot(bool x) { return __ballot_sync(~0U, x); }
inline bool vote_any(bool x) { return __any_sync(~0U, x); }
inline int redux_add(int x) { return __reduce_add_sync(~0U, x); }
inline int redux_max(int x) { return __reduce_max_sync(~0U, x); }

// Tells the compiler that the lanes agree, so that counters and descriptors stay in uniform registers.
inline int warp_uniform(int x) { return __shfl_sync(~0U, x, 0); }

// True in one lane, the same every time. Needs sm_90.
inline bool elect_sync() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// ---- A CTA ----

inline void syncthreads() { __syncthreads(); }
inline bool syncthreads_or(bool x) { return __syncthreads_or(x); }

// Barriers 1 to 15, for `threads` threads in whole warps.
inline void bar_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
inline void bar_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Moves registers between warpgroups. Needs sm_90a.
template <int kCount>
void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// ---- Programmatic dependent launch (PDL). Needs sm_90. ----

// Returns once the kernels before this one have ended and their writes can be seen. With Launch::pdl, nothing that
// they use may be touched until then.
inline void griddep_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// A kernel that needs nothing from the one before may skip that wait. One of its threads must then call this before
// exiting, since later kernels wait only for the kernel directly before them.
inline void griddep_wait_at_exit() { griddep_wait(); }

// Once every CTA has called it or ended, a next kernel with Launch::pdl may start.
inline void griddep_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// ---- A grid ----

inline u32 atom_add(u32* word, u32 x) { return atomicAdd(word, x); }
inline void atom_or(u32* word, u32 bits) { atomicOr(word, bits); }

// Counts 0, 1, ..., last, 0, ... and returns the old value. It releases earlier writes and acquires those of others.
inline u32 atom_inc_acq_rel(u32* counter, u32 last) {
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %0;" : "+r"(last) : "l"(counter) : "memory");
  return last;
}

// Releases earlier writes.
inline void red_add_release(u32* counter, u32 x) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(x) : "memory");
}

// Reads such a counter, and acquires the writes of those who have arrived.
inline u32 ld_acquire(const u32* counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Accesses that bypass L1, for data that passes between CTAs.
inline float2 ld_cg(const float2* from) { return __ldcg(from); }
inline float4 ld_cg(const float4* from) { return __ldcg(from); }
inline uint4 ld_cg(const uint4* from) { return __ldcg(from); }
inline void st_cg(float4* to, float4 x) { __stcg(to, x); }

inline void prefetch_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// For data that is read for the last time: caches evict its line first.
inline uint4 ld_cs(const uint4* from) { return __ldcs(from); }

}  // namespace foveal::ptx
