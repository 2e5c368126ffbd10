// Asynchronous MMAs of a warpgroup: four warps, with 16 of the 64 rows each. Needs sm_90a.
#pragma once

#include "rules/problem.h"

namespace foveal::ptx {

using rules::Element;

// Must come between any other use of a wgmma's registers and that wgmma.
inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest kPending groups.
template <int kPending>
void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Assembly needs every accumulator spelled out: UP_TO_n lists those of an n-column product, but the first.
// clang-format off
#define UP_TO_16(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
#define UP_TO_32(X) UP_TO_16(X) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define UP_TO_40(X) UP_TO_32(X) X(16) X(17) X(18) X(19)
#define UP_TO_48(X) UP_TO_40(X) X(20) X(21) X(22) X(23)
#define UP_TO_64(X) UP_TO_48(X) X(24) X(25) X(26) X(27) X(28) X(29) X(30) X(31)
#define UP_TO_72(X) UP_TO_64(X) X(32) X(33) X(34) X(35)
#define UP_TO_80(X) UP_TO_72(X) X(36) X(37) X(38) X(39)
#define UP_TO_96(X) UP_TO_80(X) X(40) X(41) X(42) X(43) X(44) X(45) X(46) X(47)
#define UP_TO_112(X) UP_TO_96(X) X(48) X(49) X(50) X(51) X(52) X(53) X(54) X(55)
#define UP_TO_128(X) UP_TO_112(X) X(56) X(57) X(58) X(59) X(60) X(61) X(62) X(63)
#define UP_TO_136(X) UP_TO_128(X) X(64) X(65) X(66) X(67)
#define UP_TO_144(X) UP_TO_136(X) X(68) X(69) X(70) X(71)
#define UP_TO_160(X) UP_TO_144(X) X(72) X(73) X(74) X(75) X(76) X(77) X(78) X(79)
#define UP_TO_176(X) UP_TO_160(X) X(80) X(81) X(82) X(83) X(84) X(85) X(86) X(87)
#define UP_TO_192(X) UP_TO_176(X) X(88) X(89) X(90) X(91) X(92) X(93) X(94) X(95)
#define UP_TO_208(X) UP_TO_192(X) X(96) X(97) X(98) X(99) X(100) X(101) X(102) X(103)
#define UP_TO_224(X) UP_TO_208(X) X(104) X(105) X(106) X(107) X(108) X(109) X(110) X(111)
#define UP_TO_240(X) UP_TO_224(X) X(112) X(113) X(114) X(115) X(116) X(117) X(118) X(119)
#define UP_TO_256(X) UP_TO_240(X) X(120) X(121) X(122) X(123) X(124) X(125) X(126) X(127)

// Each width, and the numbers of the six operands that follow its accumulators.
#define EACH_WIDTH(X, type)                                                                   \
  X(type, 16, 8, 9, 10, 11, 12, 13)          X(type, 32, 16, 17, 18, 19, 20, 21)              \
  X(type, 40, 20, 21, 22, 23, 24, 25)        X(type, 48, 24, 25, 26, 27, 28, 29)              \
  X(type, 64, 32, 33, 34, 35, 36, 37)        X(type, 72, 36, 37, 38, 39, 40, 41)              \
  X(type, 80, 40, 41, 42, 43, 44, 45)        X(type, 96, 48, 49, 50, 51, 52, 53)              \
  X(type, 112, 56, 57, 58, 59, 60, 61)       X(type, 128, 64, 65, 66, 67, 68, 69)             \
  X(type, 136, 68, 69, 70, 71, 72, 73)                                                        \
  X(type, 160, 80, 81, 82, 83, 84, 85)       X(type, 192, 96, 97, 98, 99, 100, 101)           \
  X(type, 224, 112, 113, 114, 115, 116, 117) X(type, 256, 128, 129, 130, 131, 132, 133)       \
  static_assert(kCount < 0, "add this width to the lists");

#define NAME(i) ", %" #i
#define FLOAT(i) , "+f"(d[i])
#define WORD(i) , "+r"(d[i])
#define WGMMA(type, n, add_at, operands, first, ACCUMULATOR, ...)                                      \
  if constexpr (2 * kCount == n)                                                                       \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #add_at ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
                 type " {%0" UP_TO_##n(NAME) "}, " operands "; }"                                      \
                 : first(d[0]) UP_TO_##n(ACCUMULATOR) : "r"(u32(add)), "l"(b), __VA_ARGS__);           \
  else
#define A_SHARED(type, n, add_at, b_at, a0, a1, a2, a3) \
  WGMMA(type, n, add_at, "%" #a0 ", %" #b_at ", p" MODIFIERS, "+f", FLOAT, "l"(a))
#define A_REGISTERS(type, n, add_at, b_at, a0, a1, a2, a3)                                                   \
  WGMMA(type, n, add_at, "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_at ", p" MODIFIERS, "+f", FLOAT, \
        "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w))
// clang-format on

// d = a b^T (+ d), over 16 channels. a and b are the 64-bit descriptors of matrices in shared memory whose channels are
// contiguous. The accumulator's size gives the number of b's rows.
template <Element kType, int kCount>
void wgmma_ss(float (&d)[kCount], u64 a, u64 b, bool add) {
#define MODIFIERS ", 1, 1, 0, 0"
  if constexpr (kType == Element::kFloat16) {
    EACH_WIDTH(A_SHARED, "k16.f32.f16.f16")
  } else {
    EACH_WIDTH(A_SHARED, "k16.f32.bf16.bf16")
  }
#undef MODIFIERS
}

// d = a b (+ d), over 16 rows of b. The registers of `a` are read until the product has been waited for.
template <Element kType, int kCount>
void wgmma_rs(float (&d)[kCount], const uint4& a, u64 b, bool add) {
#define MODIFIERS ", 1, 1, 1"
  if constexpr (kType == Element::kFloat16) {
    EACH_WIDTH(A_REGISTERS, "k16.f32.f16.f16")
  } else {
    EACH_WIDTH(A_REGISTERS, "k16.f32.bf16.bf16")
  }
#undef MODIFIERS
}

enum class Bytes { kSigned, kUnsigned, kE4M3 };

// As wgmma_ss, over 32 channels and for 128 rows of b. d holds int32, or with kE4M3 the bits of floats.
template <Bytes kType, int kCount>
void wgmma_ss_8_bit(u32 (&d)[kCount], u64 a, u64 b, bool add) {
  static_assert(kCount == 64);
  if constexpr (kType == Bytes::kSigned) {
    WGMMA("k32.s32.s8.s8", 128, 64, "%66, %65, p", "+r", WORD, "l"(a));
  } else if constexpr (kType == Bytes::kUnsigned) {
    WGMMA("k32.s32.u8.u8", 128, 64, "%66, %65, p", "+r", WORD, "l"(a));
  } else {
    WGMMA("k32.f32.e4m3.e4m3", 128, 64, "%66, %65, p, 1, 1", "+r", WORD, "l"(a));
  }
}

// d = a b^T (+ d), over 32 channels of E4M3, with `a` in registers. Sums keep only about 13 bits, and are truncated.
template <int kCount>
void wgmma_rs_e4m3(float (&d)[kCount], const uint4& a, u64 b, bool add) {
#define MODIFIERS ", 1, 1"
  EACH_WIDTH(A_REGISTERS, "k32.f32.e4m3.e4m3")
#undef MODIFIERS
}

}  // namespace foveal::ptx
