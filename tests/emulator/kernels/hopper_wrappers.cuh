// Each wrapper that needs sm_90a, in use. test_wrappers.py says what comes out.

// Writes out three boxes of 16 rows as they lie in shared memory. One barrier serves them all, a phase each.
FOVEAL_KERNEL(boxes, Params, 128, 1) {
  struct Shared {
    alignas(1024) uint4 box[3][128];
    ptx::Mbarrier full;
  };
  auto& shared = ptx::shared_memory<Shared>();
  if (ptx::thread() == 0)
    ptx::prefetch_tensormap(params.map), ptx::mbarrier_init(shared.full, 1), ptx::fence_mbarrier_init();
  ptx::syncthreads();
  ptx::mbarrier_wait(shared.full, 1);
  const int corners[3][4] = {{0, -3, 729, 0}, {64, 9, (1 << 30) - 153, (1 << 30) - 1}, {-8, 0, 18, 0}};
  FOVEAL_UNROLL
  for (int i = 0; i < 3; ++i) {
    ptx::syncthreads();
    if (warp() == 0 && ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(shared.full, sizeof shared.box[i]);
      ptx::tma_load(ptx::shared_address(shared.box[i]), params.map, corners[i], shared.full);
    }
    ptx::mbarrier_wait(shared.full, i % 2);
    params.outputs<uint4>()[128 * i + ptx::thread()] = shared.box[i][ptx::thread()];
  }
}

// The input is q, k and v, each [64, 128]. One warpgroup loads them, and another writes q k^T v[:, :72].
template <Element kType>
void two_products(const Params& params) {
  constexpr int kPanelBytes = 64 * 128;
  struct Shared {
    alignas(1024) char panel[3][2][kPanelBytes];
    ptx::Mbarrier full, empty;
  };
  auto& shared = ptx::shared_memory<Shared>();
  if (ptx::thread() == 0) {
    ptx::mbarrier_init(shared.full, 2), ptx::mbarrier_init(shared.empty, 4);
    ptx::fence_mbarrier_init();
  }
  ptx::syncthreads();
  if (ptx::warp_uniform(warp()) < 4) {
    if (ptx::thread() != 0) return;
    ptx::mbarrier_arrive_expect_tx(shared.full, sizeof shared.panel);
    for (int i = 0; i < 6; ++i) {
      const int corner[4] = {i % 2 * 64, 0, i / 2, 0};
      ptx::tma_load(ptx::shared_address(shared.panel[i / 2][i % 2]), params.map, corner, shared.full);
    }
    ptx::mbarrier_arrive(shared.full);
    return ptx::mbarrier_wait(shared.empty, 0);
  }

  ptx::mbarrier_wait(shared.full, 0);
  float s[32], o[36] = {};
  FOVEAL_UNROLL
  for (float& x : s) ptx::discard_operand(x);
  ptx::wgmma_fence();
  FOVEAL_UNROLL
  for (int step = 0; step < 8; ++step) {
    const auto operand = [&](int i) { return descriptor(shared.panel[i][step / 4] + step % 4 * 32, kPanelBytes); };
    ptx::wgmma_ss<kType>(s, operand(0), operand(1), step > 0);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  uint4 p[4];
  FOVEAL_UNROLL
  for (float& x : s) ptx::fence_operand(x);
  FOVEAL_UNROLL
  for (int step = 0; step < 4; ++step) {
    const auto pair = [&](int i) { return ptx::pack<kType>(s[8 * step + i], s[8 * step + i + 1]); };
    p[step] = {pair(0), pair(2), pair(4), pair(6)};
    ptx::fence_operand(p[step].x), ptx::fence_operand(p[step].y), ptx::fence_operand(p[step].z),
        ptx::fence_operand(p[step].w);
  }
  FOVEAL_UNROLL
  for (float& x : o) ptx::fence_operand(x);
  ptx::wgmma_fence();
  FOVEAL_UNROLL
  for (int step = 0; step < 4; ++step) {
    ptx::wgmma_rs<kType>(o, p[step], descriptor(shared.panel[2][0] + step * 16 * 128, kPanelBytes), true);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::mbarrier_arrive_elected(shared.empty, false);
  ptx::mbarrier_arrive_elected(shared.empty);
  FOVEAL_UNROLL
  for (int i = 0; i < 36; ++i) {
    const int row = warp() % 4 * 16 + ptx::lane() / 4 + i / 2 % 2 * 8;
    ptx::fence_operand(o[i]);
    params.outputs<float>()[row * 72 + i / 4 * 8 + ptx::lane() % 4 * 2 + i % 2] = o[i];
  }
}
FOVEAL_KERNEL(wgmma_float16, Params, 256, 1) { two_products<Element::kFloat16>(params); }
FOVEAL_KERNEL(wgmma_bfloat16, Params, 256, 1) { two_products<Element::kBFloat16>(params); }

// The input is a, [64, 128], and then b, [136, 128], in bytes and swizzled.
struct ByteOperands {
  alignas(1024) char a[64 * 128];
  char b[136 * 128];
  ptx::Mbarrier full;
};

inline ByteOperands& load_byte_operands(const Params& params) {
  auto& shared = ptx::shared_memory<ByteOperands>();
  if (ptx::thread() == 0) {
    ptx::mbarrier_init(shared.full, 1), ptx::fence_mbarrier_init();
    ptx::mbarrier_arrive_expect_tx(shared.full, sizeof shared.a + sizeof shared.b);
    ptx::cp_async_bulk(ptx::shared_address(shared.a), params.input, sizeof shared.a + sizeof shared.b, shared.full);
  }
  ptx::syncthreads();
  ptx::mbarrier_wait(shared.full, 0);
  return shared;
}

template <class T, int kCount>
FOVEAL_INLINE void write_product(const Params& params, T (&d)[kCount]) {
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int row = warp() * 16 + ptx::lane() / 4 + i / 2 % 2 * 8;
    ptx::fence_operand(d[i]);
    params.outputs<T>()[row * 2 * kCount + i / 4 * 8 + ptx::lane() % 4 * 2 + i % 2] = d[i];
  }
}

// Writes a b[:128]^T. Unsigned bytes take the first 8 rows of b again and again.
template <ptx::Bytes kType>
void byte_product(const Params& params) {
  const ByteOperands& shared = load_byte_operands(params);
  const int group_bytes = kType == ptx::Bytes::kUnsigned ? 0 : 1024;
  u32 d[64];
  FOVEAL_UNROLL
  for (u32& x : d) ptx::discard_operand(x);
  ptx::wgmma_fence();
  FOVEAL_UNROLL
  for (int at = 0; at < 128; at += 32) {
    ptx::wgmma_ss_8_bit<kType>(d, descriptor(shared.a + at, 0), descriptor(shared.b + at, 0, group_bytes), at > 0);
  }
  write_product(params, d);
}
FOVEAL_KERNEL(wgmma_int8, Params, 128, 1) { byte_product<ptx::Bytes::kSigned>(params); }
FOVEAL_KERNEL(wgmma_uint8, Params, 128, 1) { byte_product<ptx::Bytes::kUnsigned>(params); }
FOVEAL_KERNEL(wgmma_float8_e4m3fn, Params, 128, 1) { byte_product<ptx::Bytes::kE4M3>(params); }

// Writes a[:, :32] b[:, :32]^T.
FOVEAL_KERNEL(wgmma_e4m3_registers, Params, 128, 1) {
  const ByteOperands& shared = load_byte_operands(params);
  const int row = warp() * 16 + ptx::lane() % 16;
  uint4 a = ptx::ldmatrix(ptx::shared_address(shared.a + row * 128 + (ptx::lane() / 16 ^ row % 8) * 16));
  float d[68] = {};
  ptx::fence_operand(a.x), ptx::fence_operand(a.y), ptx::fence_operand(a.z), ptx::fence_operand(a.w);
  ptx::wgmma_fence();
  ptx::wgmma_rs_e4m3(d, a, descriptor(shared.b, 0), false);
  write_product(params, d);
}

// The input is the fragments of a box of 16 rows. Each of three turns stages it anew, and two of them store it.
FOVEAL_KERNEL(stored_boxes, Params, 32, 1) {
  const u32 box = ptx::shared_address(&ptx::shared_memory<char>());
  const int row = ptx::lane() % 16, corners[3][4] = {{0, 0, 0, 0}, {0, 4, 0, 0}, {64, 9, 0, 0}};
  FOVEAL_UNROLL
  for (int turn = 0; turn < 3; ++turn) {
    for (int i = 0; i < 4; ++i) {
      const int chunk = 2 * i + ptx::lane() / 16;
      ptx::stmatrix(box + row * 128 + (chunk ^ row % 8) * 16, params.inputs<uint4>()[32 * i + ptx::lane()]);
    }
    ptx::fence_proxy_async();
    ptx::syncwarp();
    ptx::tma_store_elected(turn != 1, params.map, corners[turn], box);
    ptx::tma_store_wait_read();
  }
}

// 384 threads start with 168 registers each.
FOVEAL_KERNEL(registers, Params, 384, 1) {
  if (ptx::warp_uniform(warp()) < 4) {
    ptx::setmaxnreg_dec<24>();
  } else {
    ptx::setmaxnreg_inc<240>();
    params.output[ptx::thread() - 128] = params.input[ptx::thread() - 128];
  }
}

// In each cluster of 4, CTA i sends its chunk j to be chunk i of CTA j.
FOVEAL_KERNEL(inboxes, Params, 32, 1) {
  struct Shared {
    uint4 inbox[4];
    ptx::Mbarrier full;
  };
  auto& shared = ptx::shared_memory<Shared>();
  const int lane = ptx::lane(), chunk = 4 * ptx::cta() + lane;
  if (lane == 0) ptx::mbarrier_init_expect_tx(shared.full, sizeof shared.inbox);
  ptx::syncwarp();
  ptx::cluster_arrive();
  ptx::cluster_wait();
  if (lane >= 4) return;
  ptx::st_async(lane, shared.inbox[ptx::cta() % 4], shared.full, params.inputs<uint4>()[chunk]);
  ptx::mbarrier_wait_cluster(shared.full);
  params.outputs<uint4>()[chunk] = shared.inbox[lane];
}

// Copies its input, which the kernel before it may have written.
FOVEAL_KERNEL(dependent_launch, Params, 32, 1) {
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();
  params.output[ptx::lane()] = params.input[ptx::lane()];
  ptx::griddep_wait_at_exit();
}
