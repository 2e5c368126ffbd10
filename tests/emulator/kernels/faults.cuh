// Kernels with a fault, which test_faults.py expects the emulator to find. The first word of the input chooses it.

enum class StrayAccess {
  kPastInput,
  kBeforeOutput,
  kWriteInput,
  kPastShared,
  kMisaligned,
  kPastArray,
  kCopy,
  kZero,
  kBeforeWait
};

FOVEAL_KERNEL(stray_access, Params, 32, 1) {
  if (ptx::lane() != 5) return;
  u32* shared = &ptx::shared_memory<u32>();
  u32 array[4] = {};
  const u32 zero = params.output[0];
  switch (StrayAccess(params.input[0])) {
    case StrayAccess::kPastInput:
      params.output[0] = params.input[8192];
      break;
    case StrayAccess::kBeforeOutput:
      params.output[-1] = 0;
      break;
    case StrayAccess::kWriteInput:
      const_cast<u32*>(params.input)[1] = 0;
      break;
    case StrayAccess::kPastShared:
      shared[8192] = 0;
      break;
    case StrayAccess::kMisaligned:
      params.output[0] = reinterpret_cast<const uint4*>(params.input + 2)->x;
      break;
    case StrayAccess::kPastArray:
      params.output[0] = array[zero + 4];
      break;
    case StrayAccess::kCopy:
      ptx::cp_async(ptx::shared_address(shared), params.input + 8192, 1);
      break;
    case StrayAccess::kZero:
      params.output[0] = 7 / zero;
      break;
    case StrayAccess::kBeforeWait:
      ptx::griddep_wait();
      break;
  }
}

enum class Hang { kMissingLane, kMixedCalls, kNamedBarrier, kPolling, kSpinning, kRegisters, kLaterCta };

FOVEAL_KERNEL(hang, Params, 256, 2) {
  switch (Hang(params.input[0])) {
    case Hang::kMissingLane:
      if (ptx::thread() != 35) ptx::shfl(1, 0);
      break;
    case Hang::kMixedCalls:
      ptx::lane() < 16 ? ptx::syncwarp() : void(ptx::vote_any(true));
      break;
    case Hang::kNamedBarrier:
      ptx::bar_sync(warp() == 0 ? 1 : 2, 256);
      break;
    case Hang::kPolling:
      while (warp() == 1 && ptx::vote_any(ptx::ld_acquire(params.output) == 0)) continue;
      break;
    case Hang::kSpinning:
      while (*static_cast<volatile u32*>(params.output) == 0) continue;
      break;
    case Hang::kRegisters:
      warp() < 4 ? ptx::setmaxnreg_dec<120>() : ptx::setmaxnreg_inc<144>();
      break;
    case Hang::kLaterCta:
      if (ptx::thread() != 0) return;
      ptx::atom_add(params.output, 1);
      while (ptx::ld_acquire(params.output) < ptx::ctas()) continue;
      break;
  }
}

enum class Ring { kNone, kNoWait, kNoBarrierAfterWait, kNoBarrierAfterReads };

// Each thread adds up words that another warp has copied.
FOVEAL_KERNEL(copy_ring, Params, 64, 1) {
  const auto fault = Ring(params.input[0]);
  auto& tile = ptx::shared_memory<uint4[64]>();
  for (int step = 0; step < 4; ++step) {
    ptx::cp_async(ptx::shared_address(&tile[ptx::thread()]), params.inputs<uint4>() + 64 * step + ptx::thread(), 16);
    ptx::cp_async_commit();
    if (fault != Ring::kNoWait) ptx::cp_async_wait<0>();
    if (fault != Ring::kNoBarrierAfterWait) ptx::syncthreads();
    params.output[ptx::thread()] += tile[63 - ptx::thread()].y;
    if (fault != Ring::kNoBarrierAfterReads) ptx::syncthreads();
  }
}

enum class Pipeline {
  kNone,
  kDroppedRace,
  kNoWaitForFull,
  kNoWaitForEmpty,
  kEarlyRelease,
  kTooManyBytes,
  kEarlyRead,
  kEarlyWrite,
  kEarlyWriteOfA,
  kNoProxyFence,
  kExitInFlight,
  kIdleWarp,
};

// Warp 4 streams boxes through two stages, and a warpgroup multiplies them.
FOVEAL_KERNEL(pipeline, Params, 160, 1) {
  struct Shared {
    alignas(1024) char stage[2][16 * 128];
    ptx::Mbarrier full[2], empty[2];
  };
  const auto fault = Pipeline(params.input[0]);
  auto& shared = ptx::shared_memory<Shared>();
  if (ptx::thread() < 2) {
    ptx::mbarrier_init(shared.full[ptx::thread()], 1), ptx::mbarrier_init(shared.empty[ptx::thread()], 4);
  }
  ptx::syncthreads();

  const int steps = 6;
  if (warp() == 4) {
    for (int step = 0; ptx::lane() == 0 && step < steps + (fault == Pipeline::kExitInFlight); ++step) {
      const int stage = step % 2;
      if (fault != Pipeline::kNoWaitForEmpty) ptx::mbarrier_wait(shared.empty[stage], step / 2 % 2 ^ 1);
      ptx::mbarrier_arrive_expect_tx(shared.full[stage], 2048 + 16 * (fault == Pipeline::kTooManyBytes));
      ptx::tma_load(ptx::shared_address(shared.stage[stage]), params.map, {0, 16, 0, 0}, shared.full[stage]);
    }
    return;
  }

  float d[32] = {};
  uint4 ones{0x3c003c00, 0x3c003c00, 0x3c003c00, 0x3c003c00};
  for (int step = 0; step < steps; ++step) {
    const int stage = step % 2;
    const bool releases_early = fault == Pipeline::kEarlyRelease || fault == Pipeline::kDroppedRace;
    if (fault != Pipeline::kNoWaitForFull || step != steps - 1) ptx::mbarrier_wait(shared.full[stage], step / 2 % 2);
    if (fault == Pipeline::kNoProxyFence) shared.stage[stage][0] = 0;
    ptx::wgmma_fence();
    if (fault != Pipeline::kIdleWarp || warp() != 2) {
      ptx::wgmma_rs<Element::kFloat16>(d, ones, descriptor(shared.stage[stage], 0), fault != Pipeline::kDroppedRace);
    }
    ptx::wgmma_commit();
    if (releases_early) ptx::mbarrier_arrive_elected(shared.empty[stage]);
    if (fault == Pipeline::kEarlyRead) params.outputs<float>()[0] = d[3];
    if (fault == Pipeline::kEarlyWrite) d[3] = 0;
    if (fault == Pipeline::kEarlyWriteOfA) ones.z = 0;
    ptx::wgmma_wait<0>();
    if (!releases_early) ptx::mbarrier_arrive_elected(shared.empty[stage]);
  }
  params.outputs<float>()[ptx::thread()] = d[0];
}

enum class Store { kNone, kNoProxyFence, kOneLaneFences, kEarlyWrite, kExitInFlight, kNegativeCorner };

// A warp stages a box of 4 rows and stores it, twice.
FOVEAL_KERNEL(store, Params, 32, 1) {
  const auto fault = Store(params.input[0]);
  const u32 box = ptx::shared_address(&ptx::shared_memory<char>());
  for (int step = 0; step < 2; ++step) {
    if (fault != Store::kEarlyWrite) ptx::tma_store_wait_read();
    ptx::stmatrix(box + 16 * ptx::lane(), {1, 2, 3, 4});
    if (fault == Store::kOneLaneFences ? ptx::lane() == 0 : fault != Store::kNoProxyFence) ptx::fence_proxy_async();
    ptx::syncwarp();
    ptx::tma_store_elected(true, params.map, {0, 4 * step - (fault == Store::kNegativeCorner), 0, 0}, box);
  }
  if (fault != Store::kExitInFlight) ptx::tma_store_wait_read();
}

enum class Bulk { kNone, kNoWait, kOddSize, kPastInput, kEarlyRead };

// A warpgroup multiplies bytes that a bulk copy has brought.
FOVEAL_KERNEL(bulk, Params, 128, 1) {
  struct Shared {
    alignas(1024) char rows[8 * 128];
    ptx::Mbarrier full;
  };
  const auto fault = Bulk(params.input[0]);
  auto& shared = ptx::shared_memory<Shared>();
  if (ptx::thread() == 0) {
    ptx::mbarrier_init(shared.full, 1), ptx::mbarrier_arrive_expect_tx(shared.full, 1024);
    ptx::cp_async_bulk(ptx::shared_address(shared.rows), params.input + (fault == Bulk::kPastInput ? 8000 : 0),
                       fault == Bulk::kOddSize ? 1000 : 1024, shared.full);
  }
  ptx::syncthreads();
  if (fault != Bulk::kNoWait) ptx::mbarrier_wait(shared.full, 0);
  u32 d[64];
  ptx::wgmma_fence();
  ptx::wgmma_ss_8_bit<ptx::Bytes::kSigned>(d, descriptor(shared.rows, 0, 0), descriptor(shared.rows, 0, 0), false);
  ptx::wgmma_commit();
  if (fault != Bulk::kEarlyRead) ptx::wgmma_wait<0>();
  params.output[ptx::thread()] = d[0];
}

enum class Fp8 { kPack, kWiden, kProduct };

FOVEAL_KERNEL(fp8, Params, 32, 1) {
  const auto use = Fp8(params.input[0]);
  float c[4] = {};
  if (use == Fp8::kPack) ptx::pack_e4m3(0, 0, 0, 0);
  if (use == Fp8::kWiden) ptx::unpack_e4m3(0);
  if (use == Fp8::kProduct) ptx::mma<Element::kE4M3>(c, {}, {});
}

enum class Inbox { kNone, kNoClusterBarrier, kNoWait };

FOVEAL_KERNEL(inbox, Params, 32, 1) {
  struct Shared {
    uint4 inbox;
    ptx::Mbarrier full;
  };
  const auto fault = Inbox(params.input[0]);
  auto& shared = ptx::shared_memory<Shared>();
  if (ptx::lane() == 0) ptx::mbarrier_init_expect_tx(shared.full, 16);
  if (fault != Inbox::kNoClusterBarrier) ptx::cluster_arrive(), ptx::cluster_wait();
  if (ptx::lane() != 0) return;
  ptx::st_async(ptx::cta() ^ 1, shared.inbox, shared.full, {});
  if (fault != Inbox::kNoWait) ptx::mbarrier_wait_cluster(shared.full);
}

FOVEAL_KERNEL(fresh_shared_memory, Params, 32, 1) {
  params.output[ptx::lane()] = ptx::shared_memory<u32[32]>()[ptx::lane()];
}

// Writes down in which order the threads of the grid come by.
FOVEAL_KERNEL(order, Params, 64, 1) { params.output[1 + params.output[0]++] = 64 * ptx::cta() + ptx::thread(); }
