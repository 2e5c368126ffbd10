// Copies by single threads: asynchronous ones from global to shared memory, and stores to global memory.
#pragma once

#include "rules/basics.h"

namespace foveal::ptx {

// Fills 16 bytes: the first `bytes` from `from`, and the rest with zeros. Both addresses are multiples of 16, and
// nothing is read if `bytes` is 0.
inline void cp_async(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// The same, for bytes that will not be read again. The `and` keeps ptxas 13.0 from splitting a uniform register off the
// address, which it encodes as an illegal instruction when there is a cache hint.
inline void cp_async_evict_first(u32 to, const void* from, int bytes) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm("and.b32 %0, %0, 0x7fffffff;" : "+r"(to));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from), "r"(bytes),
               "l"(policy)
               : "memory");
}

// Copies one word, or else fills it with zeros and reads nothing.
inline void cp_async_word(u32 to, const void* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(exists ? 4 : 0) : "memory");
}

inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest kPending groups of this thread.
template <int kPending>
void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Predicated: a divergent branch among wgmma's warps costs them all their uniform registers.
inline void st_global_if(bool wanted, void* to, uint4 x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2,%3,%4,%5}; }" ::"r"(u32(wanted)),
               "l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
}
inline void st_global_if(bool wanted, void* to, uint2 x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.b32 [%1], {%2,%3}; }" ::"r"(u32(wanted)), "l"(to),
               "r"(x.x), "r"(x.y));
}
inline void st_global_if(bool wanted, void* to, u32 x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(u32(wanted)), "l"(to),
               "r"(x));
}
inline void st_global_if(bool wanted, void* to, u8 x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u8 [%1], %2; }" ::"r"(u32(wanted)), "l"(to),
               "r"(u32(x)));
}
inline void st_global_if(bool wanted, void* to, float x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(u32(wanted)), "l"(to),
               "f"(x));
}

}  // namespace foveal::ptx
