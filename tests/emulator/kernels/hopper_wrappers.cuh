// Each wrapper that needs sm_90a, in use. test_wrappers.py says what comes out.

// Writes out three boxes of 16 rows as they lie in shared memory. One barrier serves them all, a phase each.
FOVEAL_KERNEL(boxes, Params, 128, 1) {
  struct Shared {
    alignas(1024) uint4 box[3][128];
    ptx::Barrier full;
  };
  auto& shared = ptx::shared_memory<Shared>();
  if (ptx::thread() == 0) ptx::prefetch(params.map), ptx::init_barrier(shared.full, 1), ptx::publish_barriers();
  ptx::sync_cta();
  ptx::wait(shared.full, 1);
  const int corners[3][4] = {{0, -3, 729, 0}, {64, 9, (1 << 30) - 153, (1 << 30) - 1}, {-8, 0, 18, 0}};
  FOVEAL_UNROLL
  for (int i = 0; i < 3; ++i) {
    ptx::sync_cta();
    if (warp() == 0 && ptx::elect()) {
      ptx::arrive_expecting(shared.full, sizeof shared.box[i]);
      ptx::load_box(ptx::shared_address(shared.box[i]), params.map, corners[i], shared.full);
    }
    ptx::wait(shared.full, i % 2);
    params.outputs<uint4>()[128 * i + ptx::thread()] = shared.box[i][ptx::thread()];
  }
}

// The input is q, k and v, each [64, 128]. One warpgroup loads them, and another writes q k^T v[:, :72].
template <Element kType>
void two_products(const Params& params) {
  constexpr int kPanelBytes = 64 * 128;
  struct Shared {
    alignas(1024) char panel[3][2][kPanelBytes];
    ptx::Barrier full, empty;
  };
  auto& shared = ptx::shared_memory<Shared>();
  if (ptx::thread() == 0) {
    ptx::init_barrier(shared.full, 2), ptx::init_barrier(shared.empty, 4);
    ptx::publish_barriers();
  }
  ptx::sync_cta();
  if (ptx::uniform(warp()) < 4) {
    if (ptx::thread() != 0) return;
    ptx::arrive_expecting(shared.full, sizeof shared.panel);
    for (int i = 0; i < 6; ++i) {
      const int corner[4] = {i % 2 * 64, 0, i / 2, 0};
      ptx::load_box(ptx::shared_address(shared.panel[i / 2][i % 2]), params.map, corner, shared.full);
    }
    ptx::arrive(shared.full);
    return ptx::wait(shared.empty, 0);
  }

  ptx::wait(shared.full, 0);
  float s[32], o[36] = {};
  FOVEAL_UNROLL
  for (float& x : s) ptx::forget(x);
  ptx::begin_products();
  FOVEAL_UNROLL
  for (int step = 0; step < 8; ++step) {
    const auto operand = [&](int i) { return descriptor(shared.panel[i][step / 4] + step % 4 * 32, kPanelBytes); };
    ptx::multiply_transposed<kType>(s, operand(0), operand(1), step > 0);
  }
  ptx::commit_products();
  ptx::wait_products<0>();
  uint4 p[4];
  FOVEAL_UNROLL
  for (float& x : s) ptx::pin(x);
  FOVEAL_UNROLL
  for (int step = 0; step < 4; ++step) {
    const auto pair = [&](int i) { return ptx::pack<kType>(s[8 * step + i], s[8 * step + i + 1]); };
    p[step] = {pair(0), pair(2), pair(4), pair(6)};
    ptx::pin(p[step].x), ptx::pin(p[step].y), ptx::pin(p[step].z), ptx::pin(p[step].w);
  }
  FOVEAL_UNROLL
  for (float& x : o) ptx::pin(x);
  ptx::begin_products();
  FOVEAL_UNROLL
  for (int step = 0; step < 4; ++step) {
    ptx::multiply<kType>(o, p[step], descriptor(shared.panel[2][0] + step * 16 * 128, kPanelBytes), true);
  }
  ptx::commit_products();
  ptx::wait_products<0>();
  ptx::arrive_once_per_warp(shared.empty, false);
  ptx::arrive_once_per_warp(shared.empty);
  FOVEAL_UNROLL
  for (int i = 0; i < 36; ++i) {
    const int row = warp() % 4 * 16 + ptx::lane() / 4 + i / 2 % 2 * 8;
    ptx::pin(o[i]);
    params.outputs<float>()[row * 72 + i / 4 * 8 + ptx::lane() % 4 * 2 + i % 2] = o[i];
  }
}
FOVEAL_KERNEL(wgmma_float16, Params, 256, 1) { two_products<Element::kFloat16>(params); }
FOVEAL_KERNEL(wgmma_bfloat16, Params, 256, 1) { two_products<Element::kBFloat16>(params); }

// The input is a, [64, 128], and then b, [136, 128], in bytes and swizzled.
struct ByteOperands {
  alignas(1024) char a[64 * 128];
  char b[136 * 128];
  ptx::Barrier full;
};

inline ByteOperands& load_byte_operands(const Params& params) {
  auto& shared = ptx::shared_memory<ByteOperands>();
  if (ptx::thread() == 0) {
    ptx::init_barrier(shared.full, 1), ptx::publish_barriers();
    ptx::arrive_expecting(shared.full, sizeof shared.a + sizeof shared.b);
    ptx::load_bytes(ptx::shared_address(shared.a), params.input, sizeof shared.a + sizeof shared.b, shared.full);
  }
  ptx::sync_cta();
  ptx::wait(shared.full, 0);
  return shared;
}

template <class T, int kCount>
FOVEAL_INLINE void write_product(const Params& params, T (&d)[kCount]) {
  ptx::commit_products();
  ptx::wait_products<0>();
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int row = warp() * 16 + ptx::lane() / 4 + i / 2 % 2 * 8;
    ptx::pin(d[i]);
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
  for (u32& x : d) ptx::forget(x);
  ptx::begin_products();
  FOVEAL_UNROLL
  for (int at = 0; at < 128; at += 32) {
    ptx::multiply_bytes<kType>(d, descriptor(shared.a + at, 0), descriptor(shared.b + at, 0, group_bytes), at > 0);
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
  uint4 a = ptx::load_matrices(ptx::shared_address(shared.a + row * 128 + (ptx::lane() / 16 ^ row % 8) * 16));
  float d[68] = {};
  ptx::pin(a.x), ptx::pin(a.y), ptx::pin(a.z), ptx::pin(a.w);
  ptx::begin_products();
  ptx::multiply_e4m3(d, a, descriptor(shared.b, 0), false);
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
      ptx::store_matrices(box + row * 128 + (chunk ^ row % 8) * 16, params.inputs<uint4>()[32 * i + ptx::lane()]);
    }
    ptx::publish_shared();
    ptx::sync_warp();
    ptx::store_box_once_per_warp(turn != 1, params.map, corners[turn], box);
    ptx::wait_until_boxes_are_read();
  }
}

// 384 threads start with 168 registers each.
FOVEAL_KERNEL(registers, Params, 384, 1) {
  if (ptx::uniform(warp()) < 4) {
    ptx::shrink_registers<24>();
  } else {
    ptx::grow_registers<240>();
    params.output[ptx::thread() - 128] = params.input[ptx::thread() - 128];
  }
}

// In each cluster of 4, CTA i sends its chunk j to be chunk i of CTA j.
FOVEAL_KERNEL(inboxes, Params, 32, 1) {
  struct Shared {
    uint4 inbox[4];
    ptx::Barrier full;
  };
  auto& shared = ptx::shared_memory<Shared>();
  const int lane = ptx::lane(), chunk = 4 * ptx::cta() + lane;
  if (lane == 0) ptx::open_inbox(shared.full, sizeof shared.inbox);
  ptx::sync_warp();
  ptx::cluster_arrive();
  ptx::cluster_wait();
  if (lane >= 4) return;
  ptx::send(lane, shared.inbox[ptx::cta() % 4], shared.full, params.inputs<uint4>()[chunk]);
  ptx::wait_for_inbox(shared.full);
  params.outputs<uint4>()[chunk] = shared.inbox[lane];
}

// Copies its input, which the kernel before it may have written.
FOVEAL_KERNEL(dependent_launch, Params, 32, 1) {
  ptx::await_earlier_kernels();
  ptx::admit_next_kernel();
  params.output[ptx::lane()] = params.input[ptx::lane()];
  ptx::outlast_earlier_kernels();
}
