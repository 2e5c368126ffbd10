"""The emulator finds the faults of kernels/faults.cuh, whatever its seed."""

import re

import pytest
import torch

from emulator.library import HERE, emulated_gpu, run_kernel

pytestmark = pytest.mark.emulated

SOURCE = (HERE / "kernels" / "faults.cuh").read_text()
SEEDS = range(10)
LAYOUT = {"offset": 0, "sizes": (64, 32, 1, 1), "strides": (128, 0, 0), "box": (64, 16, 1, 1)}
KERNELS = {
    "StrayAccess": ("stray_access", {}),
    "Hang": ("hang", {"threads": 256}),
    "Ring": ("copy_ring", {"threads": 64}),
    "Pipeline": ("pipeline", {"threads": 160, "layout": LAYOUT}),
    "Store": ("store", {"layout": LAYOUT | {"stores": True, "sizes": (64, 8, 1, 1), "box": (64, 4, 1, 1)}}),
    "Bulk": ("bulk", {"threads": 128}),
    "Fp8": ("fp8", {"arch": 86}),
    "Inbox": ("inbox", {"grid": (2, 1, 1), "cluster": 2}),
}


def run(kernel, *, choice=0, seed=0, arch=90, **launch):
    input = torch.ones(16384, dtype=torch.float16).view(torch.int32)
    input[0] = choice
    output = torch.zeros(300, dtype=torch.int32)
    run_kernel(emulated_gpu(arch, 2, seed), "faults.cuh", kernel, input, output, **{"shared_bytes": 32768} | launch)
    return output


def run_with(fault, **changes):
    enum, name = fault.split("::")
    names = re.findall(r"\w+", re.search(rf"enum class {enum} {{(.*?)}}", SOURCE, re.DOTALL)[1])
    kernel, launch = KERNELS[enum]
    return run(kernel, choice=names.index(name), **launch | changes)


def line_of(code):
    return rf"faults\.cuh:{SOURCE[: SOURCE.index(code)].count(chr(10)) + 1}\b"


FAULTS = {
    "StrayAccess::kPastInput": r"thread 5 .* reads 4 stray bytes .* offset 32768 of input.*" + line_of("input[8192]"),
    "StrayAccess::kBeforeOutput": "writes 4 stray bytes .* offset -4 of output",
    "StrayAccess::kWriteInput": "writes 4 stray bytes .* offset 4 of input, which has 32768 read-only bytes",
    "StrayAccess::kPastShared": "writes 4 stray bytes .* offset 32768 of shared memory",
    "StrayAccess::kMisaligned": "not aligned to its type",
    "StrayAccess::kPastArray": "indexes an array out of its bounds, with 4",
    "StrayAccess::kCopy": "reads 1 stray bytes .* offset 32768 of input",
    "StrayAccess::kZero": "divides an integer by zero",
    "StrayAccess::kBeforeWait": "waits for earlier kernels after it has touched global memory",
    "Hang::kMissingLane": "threads 32-34, 36-63 wait for lanes 0x00000008 of the warp to join a shuffle",
    "Hang::kMixedCalls": "calls .* while lanes of its warp are in",
    "Hang::kNamedBarrier": "threads 0-31 wait for named barrier 1, which 1 of 8 warps have reached.*"
    "threads 32-255 wait for named barrier 2, which 7 of 8",
    "Hang::kPolling": "deadlock.*threads 32-63 wait for the global word.*" + line_of("while (warp() == 1"),
    "Hang::kRegisters": "deadlock.* wait for 16 more registers each",
    "Ring::kNoWait": "reads shared address .* while a copy to it is in flight",
    "Ring::kNoBarrierAfterWait": "reads shared address .* while a copy to it is in flight",
    "Ring::kNoBarrierAfterReads": "reads shared address .* while a copy to it is in flight",
    "Pipeline::kNoWaitForFull": "uses the result of a wgmma that read shared address|ends its CTA while a copy",
    "Pipeline::kNoWaitForEmpty": "arrives at the mbarrier .* whose last phase nobody has waited for",
    "Pipeline::kEarlyRelease": "uses the result of a wgmma .* released before the product was waited for",
    "Pipeline::kTooManyBytes": "threads 0-127 wait for phase 0 of the mbarrier .* lacks 0 of 1 arrivals and 16 bytes",
    "Pipeline::kEarlyRead": "reads the accumulator of a wgmma that it has not waited for.*" + line_of("= d[3]"),
    "Pipeline::kEarlyWrite": "accumulator was written meanwhile",
    "Pipeline::kEarlyWriteOfA": "A registers were written meanwhile",
    "Pipeline::kNoProxyFence": "after a thread wrote it, with no proxy fence between",
    "Pipeline::kExitInFlight": "ends its CTA while a copy to shared address 0x400 is in flight",
    "Pipeline::kIdleWarp": "warpgroup 0 started unequal numbers of wgmmas",
    "Store::kNoProxyFence": "stores shared address 0x400 after a thread wrote it, with no proxy fence between",
    "Store::kOneLaneFences": "stores shared address 0x410 after a thread wrote it, with no proxy fence between",
    "Store::kEarlyWrite": "writes shared address 0x400 while a TMA store reads it",
    "Store::kExitInFlight": "ends its CTA while a TMA store of warp 0 reads shared address 0x400",
    "Store::kNegativeCorner": "stores a box at a negative coordinate",
    "Bulk::kNoWait": "uses the result of a wgmma that read shared address .* while a copy to it was in flight",
    "Bulk::kOddSize": "bulk copy of 1000 bytes",
    "Bulk::kPastInput": "reads 1024 stray bytes .* offset 32000 of input",
    "Bulk::kEarlyRead": "reads the accumulator of a wgmma that it has not waited for",
    "Fp8::kPack": "uses a conversion to E4M3, which sm_86 lacks",
    "Fp8::kWiden": "uses a conversion from E4M3, which sm_86 lacks",
    "Fp8::kProduct": "uses an E4M3 product, which sm_86 lacks",
    "Inbox::kNoClusterBarrier": "uses the mbarrier .* before it is initialised",
    "Inbox::kNoWait": "which has exited|ends its CTA while a copy",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_reported(fault):
    for seed in SEEDS:
        with pytest.raises(RuntimeError, match="(?s)" + FAULTS[fault]):
            run_with(fault, seed=seed)


@pytest.mark.parametrize(
    "fault", ["Ring::kNone", "Pipeline::kNone", "Pipeline::kDroppedRace", "Store::kNone", "Bulk::kNone", "Inbox::kNone"]
)
def test_sound_kernel_passes_and_ignores_the_seed(fault):
    first, *others = (run_with(fault, seed=seed) for seed in SEEDS)
    assert all(torch.equal(first, other) for other in others)


def test_endless_loop_is_reported():
    with pytest.raises(RuntimeError, match="seems to loop forever"):
        run_with("Hang::kSpinning")


def test_only_the_ctas_that_fit_are_resident():
    assert run_with("Hang::kLaterCta", grid=(4, 1, 1))[0] == 4
    with pytest.raises(RuntimeError, match="deadlock"):
        run_with("Hang::kLaterCta", grid=(5, 1, 1))
    with pytest.raises(RuntimeError, match="deadlock"):
        run_with("Hang::kLaterCta", grid=(3, 1, 1), shared_bytes=120 << 10)


def test_shared_memory_starts_as_nan():
    words = run("fresh_shared_memory")[:32]
    assert all(words.view(dtype).isnan().all() for dtype in (torch.float16, torch.bfloat16, torch.float32))


def test_seed_decides_the_order_of_ctas_warps_and_lanes():
    def order(seed):
        return run("order", seed=seed, grid=(2, 1, 1), threads=64)[1:129].tolist()

    assert order(1) == order(1)
    firsts = [order(seed)[0] for seed in range(40)]
    assert {thread // 32 for thread in firsts} == {0, 1, 2, 3}
    assert len({thread % 32 for thread in firsts}) > 8


def test_older_gpu_refuses_hopper_instructions():
    with pytest.raises(RuntimeError, match="uses an mbarrier, which sm_86 lacks"):
        run_with("Pipeline::kNone", arch=86, layout=None)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"threads": 96}, "number of threads is 96"),
        ({"threads": 48}, "number of threads is 48"),
        ({"shared_bytes": 228 << 10}, "size of shared memory is 233472"),
        ({"shared_bytes": 100 << 10, "arch": 86}, "size of shared memory is 102400"),
        ({"grid": (0, 1, 1)}, "axis 0 of the grid is 0"),
        ({"grid": (1, 65536, 1)}, "axis 1 of the grid is 65536"),
        ({"grid": (3, 1, 1), "cluster": 2}, "axis 0 of the grid is 3"),
        ({"grid": (2, 1, 1), "cluster": 2, "arch": 86}, "size of a cluster is 2"),
        ({"layout": LAYOUT, "arch": 86}, "sm_86 has no tensor maps"),
        ({"layout": LAYOUT | {"offset": 8}}, "address of axis 0"),
        ({"layout": LAYOUT | {"sizes": (64, 0, 1, 1)}}, "size of axis 1 is 0"),
        ({"layout": LAYOUT | {"strides": (136, 0, 0)}}, "stride of axis 1 is 136"),
        ({"layout": LAYOUT | {"strides": (128, -16, 0)}}, "stride of axis 2"),
        ({"layout": LAYOUT | {"box": (128, 16, 1, 1)}}, "box of axis 0 is 128"),
        ({"layout": LAYOUT | {"box": (64, 257, 1, 1)}}, "box of axis 1 is 257"),
    ],
)
def test_limits_of_the_hardware_hold(launch, message):
    with pytest.raises(RuntimeError, match=message):
        run("order", **launch)
