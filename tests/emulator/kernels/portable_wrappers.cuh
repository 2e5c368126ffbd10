// Each wrapper that sm_80 or sm_89 has, in use. test_wrappers.py says what comes out.

FOVEAL_KERNEL(identity, Params, 64, 1) {
  const int cta = (ptx::cta(2) * ptx::ctas(1) + ptx::cta(1)) * ptx::ctas() + ptx::cta();
  params.outputs<uint4>()[cta * 64 + ptx::thread()] = {u32(ptx::lane()), u32(ptx::cta()), u32(ptx::cta(1)),
                                                       u32(ptx::ctas(2))};
}

FOVEAL_KERNEL(exchanges, Params, 32, 1) {
  const u32 x = params.input[ptx::lane()];
  u32* out = params.output + ptx::lane();
  out[0] = ptx::shfl(x, 7 * ptx::lane() + 40);
  out[32] = ptx::as_bits(ptx::shfl_xor(ptx::as_float(x), 5));
  out[64] = ptx::vote_ballot(x % 2);
  out[96] = ptx::vote_any(ptx::lane() == 9) + 2 * ptx::vote_any(false);
  ptx::syncwarp();
  out[128] = ptx::warp_uniform(int(params.input[3]));
  out[160] = ptx::redux_add(int(x));
  out[192] = ptx::redux_max(-int(x));
}

// The input goes round: reversed by all, from warp 0 to warp 1 by a named barrier, and to warp 2 by the CTA's.
FOVEAL_KERNEL(meetings, Params, 96, 1) {
  struct Shared {
    u32 words[96], handed[32];
    int posted;
  };
  auto& shared = ptx::shared_memory<Shared>();
  shared.words[ptx::thread()] = params.input[ptx::thread()];
  ptx::syncthreads();
  u32 x = shared.words[95 - ptx::thread()];
  x += ptx::syncthreads_or(ptx::thread() == 70);
  x += 2 * ptx::syncthreads_or(false);
  if (warp() == 0) {
    shared.handed[ptx::lane()] = x;
    ptx::bar_arrive(3, 64);
  } else if (warp() == 1) {
    ptx::bar_sync(3, 64);
    x = shared.handed[ptx::lane()];
    if (ptx::lane() == 0) shared.posted = int(x);
  }
  ptx::syncthreads();
  if (warp() == 2) x = shared.posted;
  params.output[ptx::thread()] = x;
}

// The last of 6 CTAs to arrive adds up what all have stored.
FOVEAL_KERNEL(atomics, Params, 32, 1) {
  if (ptx::lane() != 0) return;
  u32* out = params.output;
  ptx::prefetch_l1(params.input);
  ptx::st_cg(params.outputs<float4>() + 2 + ptx::cta(), ptx::ld_cg(params.inputs<float4>() + ptx::cta()));
  ptx::atom_add(out + 1, ptx::atom_add(out, 1));
  ptx::red_add_release(out + 6, ptx::cta());
  ptx::atom_or(out + 2, 1U << 2 * ptx::cta());
  if (ptx::atom_inc_acq_rel(out + 3, 5) != 5) return;
  out[4] = ptx::ld_acquire(out);
  for (int cta = 0; cta < 6; ++cta) out[5] += ptx::ld_cg(params.outputs<uint4>() + 2 + cta).w;
  out[7] = ptx::as_bits(ptx::ld_cg(params.inputs<float2>()).y);
}

FOVEAL_KERNEL(exact_arithmetic, Params, 256, 1) {
  const auto [a, b, c, d] = params.inputs<float4>()[ptx::thread()];
  float* out = params.outputs<float>() + 4 * ptx::thread();
  out[0] = ptx::fma(a, b, c);
  out[1] = ptx::mul_rn(a, b) + c;
  out[2] = ptx::fmax(a, d);
  out[3] = ptx::abs(a);
}

FOVEAL_KERNEL(bits, Params, 32, 1) {
  const char* from = params.inputs<char>() + 16 * ptx::lane();
  ptx::fence_operand(from);
  const uint4 x = ptx::ld_cs(reinterpret_cast<const uint4*>(from));
  ptx::assume(x.x > 0);
  params.outputs<uint4>()[ptx::lane()] = {ptx::prmt(x.x, x.y, x.z & 0x7777), u32(ptx::lowest_bit(x.w)),
                                          u32(ptx::popc(x.x)), u32(ptx::popc(x.w))};
}

FOVEAL_KERNEL(and_xor, Params, 32, 1) {
  const uint4 x = params.inputs<uint4>()[ptx::lane()];
  params.output[ptx::lane()] = ptx::lop3_and_xor(x.x, x.y, x.z);
}

FOVEAL_KERNEL(inverse_root, Params, 256, 1) {
  params.outputs<float>()[ptx::thread()] = ptx::rsqrt(params.inputs<float>()[ptx::thread()]);
}

FOVEAL_KERNEL(special_functions, Params, 256, 1) {
  const float x = params.inputs<float>()[ptx::thread()];
  params.outputs<float4>()[ptx::thread()] = {ptx::ex2(x), ptx::lg2(x), ptx::rcp(x), ptx::tanh(x)};
}

FOVEAL_KERNEL(tanh_approx, Params, 256, 1) {
  params.outputs<float>()[ptx::thread()] = ptx::tanh_approx(params.inputs<float>()[ptx::thread()]);
}

template <Element kType>
void round_trip(const Params& params) {
  const int i = ptx::cta() * 256 + ptx::thread();
  const float2 x = params.inputs<float2>()[i];
  params.outputs<float2>()[i] = ptx::unpack<kType>(ptx::pack<kType>(x.x, x.y));
}
FOVEAL_KERNEL(round_float16, Params, 256, 1) { round_trip<Element::kFloat16>(params); }
FOVEAL_KERNEL(round_bfloat16, Params, 256, 1) { round_trip<Element::kBFloat16>(params); }

template <Element kType>
void multiply_add_pairs(const Params& params) {
  const u32* x = params.input + ptx::thread();
  params.output[ptx::thread()] = ptx::fma_x2<kType>(x[0], x[256], x[512]);
}
FOVEAL_KERNEL(fma_float16, Params, 256, 1) { multiply_add_pairs<Element::kFloat16>(params); }
FOVEAL_KERNEL(fma_bfloat16, Params, 256, 1) { multiply_add_pairs<Element::kBFloat16>(params); }

FOVEAL_KERNEL(round_positive, Params, 256, 1) {
  const float2 x = params.inputs<float2>()[ptx::thread()];
  params.output[ptx::thread()] = ptx::pack_relu(x.x, x.y);
}

FOVEAL_KERNEL(round_int8, Params, 256, 1) {
  const auto [a, b, c, d] = params.inputs<float4>()[ptx::thread()];
  params.output[ptx::thread()] = ptx::pack_int8(a, b, c, d);
}

// Lane n copies n % 17 of 16 bytes, in each of two groups. Odd lanes store the first, and all one word of the second.
FOVEAL_KERNEL(copies, Params, 32, 1) {
  auto& shared = ptx::shared_memory<uint4[64]>();
  const int lane = ptx::lane();
  ptx::cp_async(ptx::shared_address(&shared[lane]), params.inputs<uint4>() + lane, lane % 17);
  ptx::cp_async_commit();
  ptx::cp_async_evict_first(ptx::shared_address(&shared[32 + lane]), params.inputs<uint4>() + 32 + lane, lane % 17);
  ptx::cp_async_commit();
  ptx::cp_async_wait<1>();
  ptx::st_global_if(lane % 2, params.outputs<uint4>() + lane, shared[lane]);
  ptx::cp_async_wait<0>();
  ptx::st_global_if(true, params.outputs<uint4>() + 32 + lane, ptx::as_float(shared[32 + lane].x));
}

// Two lanes in three copy their word, and the others get a zero.
FOVEAL_KERNEL(word_copies, Params, 32, 1) {
  auto& shared = ptx::shared_memory<u32[32]>();
  const int lane = ptx::lane();
  ptx::cp_async_word(ptx::shared_address(&shared[lane]), params.inputs<u32>() + lane, lane % 3 != 0);
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  ptx::syncwarp();
  params.outputs<u32>()[lane] = shared[lane];
}

FOVEAL_KERNEL(fragments, Params, 32, 1) {
  auto& rows = ptx::shared_memory<uint4[32]>();
  rows[31 - ptx::lane()] = params.inputs<uint4>()[ptx::lane()];
  ptx::syncwarp();
  const u32 row = ptx::shared_address(&rows[31 - ptx::lane()]);
  const uint4 m = ptx::ldmatrix(row);
  uint4* out = params.outputs<uint4>() + ptx::lane();
  out[0] = m;
  out[32] = ptx::ldmatrix_trans(row);
  out[64] = {ptx::movmatrix_trans(m.x), ptx::movmatrix_trans(m.y), ptx::movmatrix_trans(m.z),
             ptx::movmatrix_trans(m.w)};
}

// The input is 16 rows of a, then 8 of b, each of 32 bytes, and then c, [16, 8]. The output is c + a b^T.
template <Element kType>
void warp_product(const Params& params) {
  const int g = ptx::lane() / 4, t = ptx::lane() % 4;
  const u32 *a = params.input + 8 * g + t, *b = a + 128;
  const float* from = params.inputs<float>() + 192 + 8 * g + 2 * t;
  float c[4] = {from[0], from[1], from[64], from[65]};
  if constexpr (kType == Element::kInt8) {
    int sums[4] = {int(c[0]), int(c[1]), int(c[2]), int(c[3])};
    ptx::mma_s8(sums, {a[0], a[64], a[4], a[68]}, {b[0], b[4]});
    c[0] = float(sums[0]), c[1] = float(sums[1]), c[2] = float(sums[2]), c[3] = float(sums[3]);
  } else {
    ptx::mma<kType>(c, {a[0], a[64], a[4], a[68]}, {b[0], b[4]});
  }
  float* to = params.outputs<float>() + 8 * g + 2 * t;
  to[0] = c[0], to[1] = c[1], to[64] = c[2], to[65] = c[3];
}
FOVEAL_KERNEL(mma_float16, Params, 32, 1) { warp_product<Element::kFloat16>(params); }
FOVEAL_KERNEL(mma_bfloat16, Params, 32, 1) { warp_product<Element::kBFloat16>(params); }
FOVEAL_KERNEL(mma_float32, Params, 32, 1) { warp_product<Element::kFloat32>(params); }
FOVEAL_KERNEL(mma_int8, Params, 32, 1) { warp_product<Element::kInt8>(params); }

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890
FOVEAL_KERNEL(round_float8_e4m3fn, Params, 256, 1) {
  const auto [a, b, c, d] = params.inputs<float4>()[ptx::thread()];
  if (ptx::converts_e4m3()) params.outputs<uint2>()[ptx::thread()] = ptx::unpack_e4m3(ptx::pack_e4m3(a, b, c, d));
}

FOVEAL_KERNEL(mma_float8_e4m3fn, Params, 32, 1) { warp_product<Element::kE4M3>(params); }
#endif
