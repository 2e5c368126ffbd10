"""Checks the emulator itself: each wrapper gives what its definition says, and the same as on a real GPU."""

import math
import re
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from torch import Tensor

from emulator.library import HERE, emulated_gpu, run_kernel
from foveal import _core
from foveal._runtime._backend import available

PORTABLE, HOPPER = "portable_wrappers.cuh", "hopper_wrappers.cuh"
E4M3 = torch.float8_e4m3fn
SPECIAL = [0.0, -0.0, 1.0, math.inf, -math.inf, math.nan]


@dataclass
class Case:
    kernel: str
    input: Tensor
    expected: Tensor
    launch: dict = field(default_factory=dict)
    rtol: float = 0
    atol: float = 0
    arch: int = 86  # the oldest that is emulated and runs it, if it is portable

    def run(self, gpu: int, file: str, device: str = "cpu") -> Tensor:
        input = self.input.contiguous().to(device)
        output = torch.zeros(self.expected.shape, dtype=self.expected.dtype, device=device)
        run_kernel(gpu, file, self.kernel, input, output, **self.launch)
        return output.cpu()

    def assert_same(self, actual: Tensor, expected: Tensor) -> None:
        torch.testing.assert_close(actual, expected, rtol=self.rtol, atol=self.atol, equal_nan=True)


def integers(*shape, low=1, high=2**20, dtype=torch.int32):
    return torch.randint(low, high, shape).to(dtype)


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def identity():
    rows = [[t % 32, x, y, 4] for _ in range(4) for y in range(3) for x in range(2) for t in range(64)]
    return Case("identity", integers(1), torch.tensor(rows).int(), {"grid": (2, 3, 4), "threads": 64})


def exchanges():
    x, lane = integers(32), torch.arange(32)
    votes = ((x % 2).long() << lane).sum().expand(32)
    rows = [x[(7 * lane + 40) % 32], x[lane ^ 5], votes, torch.ones(32), x[3].expand(32)]
    rows += [x.sum().expand(32), (-x).max().expand(32)]
    return Case("exchanges", x, torch.stack([row.int() for row in rows]))


def meetings():
    x = integers(96)
    first = x.flip(0)[:32] + 1
    return Case("meetings", x, torch.cat([first, first, first[0].expand(32)]), {"threads": 96, "shared_bytes": 516})


def atomics():
    x = integers(6, 4)
    head = torch.tensor([6, sum(range(6)), 0x555, 0, 6, x[:, 3].sum(), sum(range(6)), x[0, 1]]).int()
    return Case("atomics", x, torch.cat([head, x.flatten()]), {"grid": (6, 1, 1)})


def exact_arithmetic():
    x = torch.randn(256, 4)
    x[:8, 0] = x[4:12, 3] = math.nan
    a, b, c, d = x.unbind(1)
    expected = torch.stack([(a.double() * b + c).float(), a * b + c, torch.fmax(a, d), a.abs()], 1)
    return Case("exact_arithmetic", x, expected, {"threads": 256})


def bits():
    x = integers(32, 4, high=2**31)
    x[:, 3] = (x[:, 3] | 1) << torch.arange(32)
    x[0, 3] = 0
    selectors = (x[:, 2:3].long() >> torch.tensor([0, 4, 8, 12])) & 7
    permuted = x.view(torch.uint8).gather(1, selectors).view(torch.int32)[:, 0]
    counts = (x[:, ::3, None] >> torch.arange(32) & 1).sum(-1).int()
    return Case("bits", x, torch.stack([permuted, torch.tensor([-1, *range(1, 32)]).int(), *counts.T], 1))


def and_xor():
    x = integers(32, 4, high=2**31)
    return Case("and_xor", x, (x[:, 0] & x[:, 1]) ^ x[:, 2])


def special_functions():
    x = torch.cat([torch.tensor([*SPECIAL, 1e-40, -130, 130, 2e38]), 8 * torch.randn(246)])
    x[(x > 0.5) & (x < 2) & (x != 1)] += 2  # near 1, the error of log2 is only absolute

    def flush(values):
        return torch.where(values.abs() < 2**-126, 0, values)

    expected = torch.stack([flush(x.exp2()), flush(x).log2(), flush(1 / torch.where(x == 0, x, flush(x))), x.tanh()], 1)
    return Case("special_functions", x, expected, {"threads": 256}, rtol=2**-20)


def inverse_root():
    x = torch.exp2(20 * torch.randn(256).clamp(-4, 4))
    return Case("inverse_root", x, x.rsqrt(), {"threads": 256}, rtol=2**-20)


def tanh_approx():
    x = 3 * torch.randn(256)
    return Case("tanh_approx", x, x.tanh(), {"threads": 256}, rtol=2**-11)


def rounding(dtype):
    """Every value, every midpoint between two, and the floats on each side of those."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype).double()
    middles = ((values + values.roll(1)) / 2).float()
    middles[:3] = torch.tensor([65520, -65520, torch.finfo(torch.float32).max])
    x = torch.cat([values.float(), middles, *(middles.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf))])
    return Case(f"round_{name_of(dtype)}", x, x.to(dtype).float(), {"grid": (512, 1, 1), "threads": 256})


def fma_x2(dtype):
    x = torch.randint(-200, 200, (3, 512)).float()
    x[:, :2] = torch.tensor([[torch.finfo(dtype).tiny / 8, math.nan], [256, 1], [0, 0]])
    return Case(f"fma_{name_of(dtype)}", x.to(dtype), (x[0] * x[1] + x[2]).to(dtype), {"threads": 256})


def round_positive():
    x = torch.cat([torch.tensor(SPECIAL), (torch.arange(506) - 100) * 2**-26])
    return Case("round_positive", x, x.relu().half(), {"threads": 256})


def round_int8():
    x = torch.cat([torch.tensor([*SPECIAL, 1e10, -1e10]), (torch.arange(1016) - 508) / 4 * 1.5])
    return Case("round_int8", x, x.nan_to_num().round().clamp(-128, 127).to(torch.int8), {"threads": 256})


def round_e4m3():
    values = torch.arange(256).byte().view(E4M3).float()
    middles = (values + values.roll(1)) / 2
    values[:4] = torch.tensor([465, -1e10, math.inf, -math.inf])
    x = torch.cat([values, middles, *(middles.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf))])
    return Case("round_float8_e4m3fn", x, x.clamp(-448, 448).to(E4M3).half(), {"threads": 256}, arch=89)


def copies():
    x = integers(2, 32, 16, high=127, dtype=torch.uint8)
    expected = x * (torch.arange(16) < torch.arange(32)[:, None] % 17)
    expected[0, ::2] = expected[1, :, 4:] = 0
    return Case("copies", x, expected, {"shared_bytes": 1024})


def word_copies():
    x = integers(32, high=2**30, dtype=torch.int32)
    return Case("word_copies", x, x * (torch.arange(32) % 3 != 0), {"shared_bytes": 128})


def fragments():
    x = integers(4, 8, 8, high=2**15, dtype=torch.int16)
    by_lane = [m.reshape(4, 32, 2).transpose(0, 1) for m in (x, x.mT, x.mT)]
    return Case("fragments", x, torch.stack(by_lane), {"shared_bytes": 512})


def warp_product(a, b, c, expected, **fields):
    input = torch.cat([each.flatten().view(torch.int32) for each in (a, b, c)])
    return Case(f"mma_{name_of(a.dtype)}", input, expected.float(), **fields)


def mma(dtype):
    a, b, c = (
        torch.randn(rows, 32 // each.itemsize).to(each) for rows, each in [(16, dtype), (8, dtype), (16, torch.float)]
    )
    used_a, used_b = ((x.view(torch.int32) & ~0x1FFF).view(dtype) if dtype == torch.float else x for x in (a, b))
    return warp_product(a, b, c, c + used_a.double() @ used_b.double().T, atol=1e-5)


def exact_bytes(*shape, dtype):
    """Every sum of their products is exact."""
    low, high = {torch.int8: (-128, 128), torch.uint8: (0, 256), E4M3: (-7, 8)}[dtype]
    return integers(*shape, low=low, high=high, dtype=dtype)


def mma_bytes(dtype):
    a, b, c = exact_bytes(16, 32, dtype=dtype), exact_bytes(8, 32, dtype=dtype), integers(16, 8, high=99).float()
    return warp_product(a, b, c, c + a.float() @ b.float().T, arch=89 if dtype == E4M3 else 86)


def mma_rounds_towards_zero():
    a, b, c = torch.zeros(16, 8), torch.zeros(8, 8), torch.ones(16, 8)
    a[:, 0], b[:, 0] = 0.75 * 2**-11, 2**-12
    return warp_product(a, b, c, c)


def boxes():
    """As in the Hopper kernel, the last two axes reach any address, and the second box's lies before the map's."""
    x = integers(80 * 144, high=2**15, dtype=torch.int16)
    sizes, strides = (72, 16, 2**30, 2**30), (288, 16, 2**34)
    expected = torch.zeros(3, 16, 64, dtype=torch.int16)
    for box, (first_channel, first_row, shift) in enumerate([(0, -3, 729), (64, 9, -153), (-8, 0, 18)]):
        for r in range(16):
            for c in range(64):
                if 0 <= first_channel + c < 72 and 0 <= first_row + r < 16:
                    expected[box, r, c ^ (r % 8 * 8)] = x[first_channel + c + 144 * (first_row + r) + 8 * shift]
    layout = {"offset": 0, "sizes": sizes, "strides": strides, "box": (64, 16, 1, 1)}
    return Case("boxes", x, expected, {"threads": 128, "shared_bytes": 7 << 10, "layout": layout})


def wgmma(dtype):
    x = integers(3, 64, 128, low=-1, high=2, dtype=dtype)  # so small that every sum is exact
    q, k, v = x.float()
    layout = {"offset": 0, "sizes": (128, 64, 3, 1), "strides": (256, 64 * 256, 0), "box": (64, 64, 1, 1)}
    launch = {"threads": 256, "shared_bytes": 49 << 10, "layout": layout}
    return Case(f"wgmma_{name_of(dtype)}", x, q @ k.T @ v[:, :72], launch)


def byte_product(kernel, a, b, expected):
    rows = torch.cat([a.view(torch.uint8), b.view(torch.uint8)])
    swizzled = rows.gather(1, torch.arange(128) ^ (torch.arange(len(rows))[:, None] % 8 * 16))
    return Case(kernel, swizzled, expected, {"threads": 128, "shared_bytes": 26 << 10})


def wgmma_bytes(dtype):
    a, b = exact_bytes(64, 128, dtype=dtype), exact_bytes(136, 128, dtype=dtype)
    product = a.float() @ (b[:8].repeat(16, 1) if dtype == torch.uint8 else b[:128]).float().T
    return byte_product(f"wgmma_{name_of(dtype)}", a, b, product if dtype == E4M3 else product.int())


def wgmma_e4m3_registers():
    a, b = exact_bytes(64, 128, dtype=E4M3).float(), exact_bytes(136, 128, dtype=E4M3).float()
    a[3, 5] = b[130, 9] = math.nan
    return byte_product("wgmma_e4m3_registers", a.to(E4M3), b.to(E4M3), a[:, :32] @ b[:, :32].T)


def wgmma_e4m3_drops_small_terms():
    """Beside a term of 2^16, those of 32 count, and those of 1 or -1 do not."""
    a, b = torch.tensor([32.0, 1, -1, 0]).repeat(16)[:, None].repeat(1, 128), torch.ones(136, 128)
    a[:, 0] = b[:, 0] = 256
    expected = (2.0**16 + 31 * 32 * (a[:, 1:2] == 32)).expand(64, 136)
    return byte_product("wgmma_e4m3_registers", a.to(E4M3), b.to(E4M3), expected)


def stored_boxes():
    x = integers(16, 64, high=2**15, dtype=torch.int16)
    by_lane = x.view(2, 8, 4, 2, 4, 2).permute(2, 1, 4, 3, 0, 5)
    expected = torch.zeros(32, 80, dtype=torch.int16)
    expected[:16, :64], expected[9:20, 64:72] = x, x[:11, :8]
    layout = {"stores": True, "offset": 0, "sizes": (72, 20, 1, 1), "strides": (160, 0, 0), "box": (64, 16, 1, 1)}
    return Case("stored_boxes", by_lane, expected, {"shared_bytes": 2048, "layout": layout})


def registers():
    x = integers(256)
    return Case("registers", x, x, {"threads": 384})


def inboxes():
    x = integers(3, 4, 4, 4)
    return Case("inboxes", x, x.transpose(1, 2), {"grid": (12, 1, 1), "cluster": 4, "shared_bytes": 80})


def dependent_launch():
    x = integers(32)
    return Case("dependent_launch", x, x)


def each(file, *makers, dtypes=None):
    if dtypes is None:
        return [pytest.param(file, make, id=make.__name__) for make in makers]
    return [
        pytest.param(file, partial(make, dtype), id=f"{make.__name__}-{name_of(dtype)}")
        for make in makers
        for dtype in dtypes
    ]


HALVES = (torch.float16, torch.bfloat16)
every_case = pytest.mark.parametrize(
    ("file", "make"),
    [
        *each(PORTABLE, identity, exchanges, meetings, atomics, copies, word_copies, fragments),
        *each(
            PORTABLE,
            exact_arithmetic,
            bits,
            and_xor,
            special_functions,
            inverse_root,
            tanh_approx,
            mma_rounds_towards_zero,
        ),
        *each(PORTABLE, rounding, dtypes=HALVES),
        *each(PORTABLE, fma_x2, dtypes=HALVES),
        *each(PORTABLE, mma, dtypes=(*HALVES, torch.float32)),
        *each(PORTABLE, round_positive, round_int8, round_e4m3),
        *each(PORTABLE, mma_bytes, dtypes=(torch.int8, E4M3)),
        *each(HOPPER, boxes, stored_boxes, registers, inboxes, wgmma_e4m3_registers, wgmma_e4m3_drops_small_terms),
        *each(HOPPER, dependent_launch),
        *each(HOPPER, wgmma_bytes, dtypes=(torch.int8, torch.uint8, E4M3)),
        *each(HOPPER, wgmma, dtypes=HALVES),
    ],
)


@pytest.fixture
def case(make):
    torch.manual_seed(0)
    return make()


def test_every_wrapper_is_run():
    headers = "".join(path.read_text() for path in (HERE.parents[1] / "src/cuda/device/ptx").iterdir())
    wrappers = set(re.findall(r"^\w[\w &*]* (\w+)\(.*[{,]", headers, re.MULTILINE))
    kernels = "".join((HERE / "kernels" / file).read_text() for file in ("common.cuh", PORTABLE, HOPPER))
    assert {"thread", "mma", "tma_load"} <= wrappers
    assert wrappers - set(re.findall(r"ptx::(\w+)", kernels)) == set()


@pytest.mark.emulated
@every_case
def test_emulator_follows_the_definition(file, case):
    for seed in range(3):
        gpu = emulated_gpu(90 if file == HOPPER else case.arch, 4, seed)
        case.assert_same(case.run(gpu, file), case.expected)


@pytest.mark.gpu
@every_case
def test_emulator_agrees_with_the_gpu(file, case):
    if ("cuda-hopper" if file == HOPPER else "cuda-portable", "cuda") not in available():
        pytest.skip(f"no GPU here runs {file}")
    if case.arch == 89 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    case.assert_same(case.run(emulated_gpu(90, 4, 0), file), case.run(_core.open_gpu(0), file, "cuda"))
